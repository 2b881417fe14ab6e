//! What the time of a window, and so its cost, went to.

use std::time::Duration;

use serde::Serialize;

use super::tally::{Tally, Work};
use crate::units::{dollars, ratio};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Parts {
    input: f64,
    cached: f64,
    output: f64,
    idle: f64,
}

/// In dollars.
#[derive(Debug, Serialize)]
pub struct Spend {
    per_hour: f64,
    /// The cost of the window by the wall clock, which `parts` add up to.
    total: f64,
    parts: Parts,
    per_million_tokens: Prices,
}

/// Without idle time, so that they do not change with the traffic's pauses.
#[derive(Debug, Serialize)]
struct Prices {
    input: Option<f64>,
    cached: Option<f64>,
    output: Option<f64>,
}

impl Parts {
    /// Shares that add up to 1. Until a step has ended, all busy time counts as input, which any work begins with.
    pub fn of_time(tally: &Tally, busy_share: f64) -> Self {
        let in_steps = (tally.input.time + tally.cached.time + tally.output.time).as_secs_f64();
        let share = |work: Work| ratio(work.time.as_secs_f64(), in_steps).map(|share| share * busy_share);
        Self {
            input: share(tally.input).unwrap_or(busy_share),
            cached: share(tally.cached).unwrap_or(0.0),
            output: share(tally.output).unwrap_or(0.0),
            idle: 1.0 - busy_share,
        }
    }
}

impl Spend {
    pub fn new(tally: &Tally, shares: Parts, span: Duration, per_hour: f64) -> Self {
        let total = dollars(span, per_hour);
        let [input, cached, output, idle] =
            [shares.input, shares.cached, shares.output, shares.idle].map(|share| share * total);
        let price = |work: Work| ratio(dollars(work.time, per_hour), work.tokens as f64 / 1e6);
        let prices = Prices { input: price(tally.input), cached: price(tally.cached), output: price(tally.output) };
        Self { per_hour, total, parts: Parts { input, cached, output, idle }, per_million_tokens: prices }
    }
}
