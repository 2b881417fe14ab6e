//! Figures from unfinished requests, so that `/stats` does not wait for a long prompt or reply to finish.

use std::time::Duration;

use paceline_scheduler::{Pace, Timeline, TokenTime};

use super::distribution::Distribution;
use super::totals::{SlowStarts, ttft_limit};
use crate::units::per_second;

#[derive(Default)]
pub struct LiveRequests {
    /// The tokens per second of each stream.
    pub user_rate: Distribution,
    /// Requests whose first token is overdue.
    pub slow_starts: SlowStarts,
    /// The longest prompt that is being read.
    pub longest_prompt: usize,
}

impl LiveRequests {
    /// Each of `requests` is a timeline and the token times of one of its unfinished choices.
    pub fn new<'a>(
        requests: impl Iterator<Item = (&'a Timeline, &'a [TokenTime])>,
        pace: &Pace,
        window: Duration,
        now: Duration,
    ) -> Self {
        let mut live = Self::default();
        for (timeline, tokens) in requests {
            let age = now.saturating_sub(timeline.arrived);
            if let Some(rate) = rate_since(tokens, now.saturating_sub(window), now) {
                live.user_rate.add(rate);
            } else if timeline.first_token.is_none() && age > ttft_limit(pace) {
                let prefill = timeline.started.map(|started| now.saturating_sub(started));
                live.slow_starts.add(timeline.queue_time().unwrap_or(age), prefill);
                live.longest_prompt = live.longest_prompt.max(prefill.map_or(0, |_| timeline.prompt_tokens));
            }
        }
        live
    }
}

fn rate_since(tokens: &[TokenTime], since: Duration, now: Duration) -> Option<f64> {
    let first = tokens.partition_point(|token| token.at < since).min(tokens.len().checked_sub(2)?);
    let gaps = tokens.len() - 1 - first;
    let from = tokens[first].at;
    let to = tokens.last()?.at;
    // A stream that has stalled is no faster than it would be if its next token came now.
    let at_best = per_second(gaps + 1, now.saturating_sub(from))?;
    Some(per_second(gaps, to - from)?.min(at_best))
}
