//! The series on what requests cost outside the steps.

use metrics::{Counter, Gauge, Histogram};

use super::registry::Registry;

pub struct ClientSeries {
    pub preparing: Gauge,
    pub preparing_time: Histogram,
    pub paused: Gauge,
    pub unsent_bytes: Gauge,
    pub late_masks: Counter,
}

impl ClientSeries {
    pub fn new(registry: &Registry) -> Self {
        Self {
            preparing: registry
                .gauge("requests_preparing", "Requests that are being read, tokenised or compiled, or wait for that."),
            preparing_time: registry.histogram("preparing_seconds", "From a request's arrival until it was prepared."),
            paused: registry.gauge("requests_paused", "Streams that stand still until their clients read on."),
            unsent_bytes: registry.gauge("unsent_bytes", "Memory of generated tokens that clients have not read."),
            late_masks: registry.counter("late_masks_total", "Times that a sequence sat a step out for its grammar."),
        }
    }
}
