//! What runs are judged by: targets, prices and the number of GPUs.

use paceline_core::ms;
use paceline_scheduler::Pace;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::record::{Outcome, Record};
use crate::text::short;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Targets {
    pub ttft_ms: Option<f64>,
    /// The decode speed that each user must get.
    pub tokens_per_second: Option<f64>,
    pub total_ms: Option<f64>,
}

impl Targets {
    /// The targets of a search for which the user has set none.
    pub const DEFAULT: Self = Self { ttft_ms: Some(2000.0), tokens_per_second: Some(10.0), total_ms: None };

    /// Reads the targets from a Paceline server's `/stats`.
    pub fn of_stats(stats: &Value) -> Self {
        Self::deserialize(&stats["targets"]).unwrap_or_default()
    }

    pub fn of_pace(pace: Pace) -> Self {
        Self { ttft_ms: pace.ttft.map(ms), tokens_per_second: pace.tokens_per_second, total_ms: None }
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_set() { self } else { other }
    }

    pub fn is_set(self) -> bool {
        self != Self::default()
    }

    pub fn are_met_by(self, record: &Record) -> bool {
        record.outcome == Outcome::Completed
            && self.ttft_ms.is_none_or(|most| record.ttft_ms().unwrap_or(record.total_ms) <= most)
            && self.total_ms.is_none_or(|most| record.total_ms <= most)
            && self.tokens_per_second.zip(record.tokens_per_second()).is_none_or(|(least, rate)| rate >= least)
    }

    pub fn describe(self) -> String {
        let parts = [
            self.ttft_ms.map(|ms| format!("a first token within {} ms", short(ms))),
            self.tokens_per_second.map(|rate| format!("{} tokens/s for each user", short(rate))),
            self.total_ms.map(|ms| format!("a whole reply within {} ms", short(ms))),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" and ")
    }
}

/// Prices in dollars per million tokens.
#[derive(Clone, Copy, Debug)]
pub struct TokenPrices {
    pub input: f64,
    pub cached: f64,
    pub output: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub targets: Targets,
    /// The share of requests that must be on target for a rate to count as met.
    pub attainment: Option<f64>,
    pub token_prices: Option<TokenPrices>,
    pub hourly_cost: Option<f64>,
    pub gpus: usize,
}

impl Goal {
    pub fn attainment(&self) -> f64 {
        self.attainment.unwrap_or(0.95)
    }
}

impl Default for Goal {
    fn default() -> Self {
        Self { targets: Targets::default(), attainment: None, token_prices: None, hourly_cost: None, gpus: 1 }
    }
}
