//! Splits a window's time and cost into input, cached input, output and idle.

use std::time::Duration;

use serde::Serialize;

use super::totals::{Totals, Usage};
use crate::units::{dollars, ratio};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Breakdown {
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
    parts: Breakdown,
    per_million_tokens: Prices,
}

/// Without idle time, so that they do not change with the traffic's pauses.
#[derive(Debug, Serialize)]
struct Prices {
    input: Option<f64>,
    cached: Option<f64>,
    output: Option<f64>,
}

impl Breakdown {
    /// Shares that add up to 1. Before the first step ends, all busy time counts as input, since prefill comes first.
    pub fn of_time(totals: &Totals, busy_share: f64) -> Self {
        let in_steps = (totals.input.time + totals.cached.time + totals.output.time).as_secs_f64();
        let share = |work: Usage| ratio(work.time.as_secs_f64(), in_steps).map(|share| share * busy_share);
        Self {
            input: share(totals.input).unwrap_or(busy_share),
            cached: share(totals.cached).unwrap_or(0.0),
            output: share(totals.output).unwrap_or(0.0),
            idle: 1.0 - busy_share,
        }
    }
}

impl Spend {
    pub fn new(totals: &Totals, shares: Breakdown, span: Duration, per_hour: f64) -> Self {
        let total = dollars(span, per_hour);
        let [input, cached, output, idle] =
            [shares.input, shares.cached, shares.output, shares.idle].map(|share| share * total);
        let price = |work: Usage| ratio(dollars(work.time, per_hour), work.tokens as f64 / 1e6);
        let prices = Prices { input: price(totals.input), cached: price(totals.cached), output: price(totals.output) };
        Self { per_hour, total, parts: Breakdown { input, cached, output, idle }, per_million_tokens: prices }
    }
}
