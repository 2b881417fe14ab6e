//! The operator's targets, and how much work a step may hold under them.

use std::time::Duration;

use paceline_core::LayerGroups;
use serde::{Deserialize, Serialize};

use crate::budget::share_out;
use crate::{CostModel, Timeline, Work};

/// Steps aim at this share of the target's gap, which leaves room for errors of prediction.
const STEP_SHARE: f64 = 0.9;
/// A stream's mean gap is kept within this share, so that it is on target by its client's clock too.
const STREAM_SHARE: f64 = 0.97;
/// Decoding alone may take this share, so that some is left for prompts.
const DECODE_SHARE: f64 = 0.85;
/// A prompt that takes more gaps than this on its own is long.
const LONG_PROMPT_GAPS: f64 = 20.0;
/// A step may take this many gaps for a first token that is about to be late.
const URGENT_STRETCH: f64 = 1.2;
/// Pairs of the gaps that a step may take, and the slowdown of a long prompt that it takes them to avoid.
const LONG_PROMPT_STRETCHES: [(f64, f64); 2] = [(1.1, 3.0), (1.2, 3.6)];
/// Where even one user cannot get the target, gaps are held to this many times that user's.
const OUT_OF_REACH_GAP: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pace {
    pub ttft: Option<Duration>,
    /// For each user.
    pub tokens_per_second: Option<f64>,
    /// Refuse a request that other traffic would keep from its target, rather than queue it.
    pub reject: bool,
}

impl Pace {
    pub fn is_set(&self) -> bool {
        self.ttft.is_some() || self.tokens_per_second.is_some()
    }

    /// `None` without a target.
    pub(crate) fn was_held(&self, timeline: &Timeline) -> Option<bool> {
        let start = timeline.queue_time().zip(timeline.prefill_time()).map(|(queue, prefill)| queue + prefill);
        let started_in_time = start.is_some_and(|start| self.ttft.is_none_or(|target| start <= target));
        let rate = timeline.mean_gap().map(|gap| gap.as_secs_f64().recip());
        let kept_up = rate.zip(self.tokens_per_second).is_none_or(|(rate, target)| rate >= target);
        self.is_set().then_some(started_in_time && kept_up && timeline.is_complete())
    }
}

/// A prompt that is being read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub position: usize,
    pub remaining: usize,
}

/// How the requests that run stand against their targets.
#[derive(Clone, Copy)]
pub(crate) struct Leeway {
    /// The gaps that the next step may take if every stream is still to end at its rate.
    pub gaps: f64,
    /// A first token is about to be late.
    pub urgent: bool,
}

impl Leeway {
    pub const AMPLE: Self = Self { gaps: f64::INFINITY, urgent: false };

    /// Of a stream whose gaps so far took the time of `taken` gaps of the target. It counts on half of what later
    /// steps will make up.
    pub fn of_stream(gaps_so_far: usize, taken: f64, remaining_tokens: usize) -> f64 {
        let made_up = remaining_tokens.saturating_sub(1) as f64 * (STREAM_SHARE - STEP_SHARE) / 2.0;
        (gaps_so_far + 1) as f64 * STREAM_SHARE - taken + made_up
    }
}

/// The targets as limits on a step. Real steps and forecasts both go through it. Times are in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Pacer<'a> {
    costs: &'a CostModel,
    /// Multiplies every predicted time.
    pub slowdown: f64,
    pub gap: Option<f64>,
    /// A request that arrives waits for the step that is running, so that must leave it time.
    longest_step: f64,
    step_tokens: usize,
    groups: LayerGroups,
}

impl<'a> Pacer<'a> {
    pub fn new(pace: Pace, costs: &'a CostModel, step_tokens: usize, groups: LayerGroups) -> Self {
        let alone = costs.seconds(Work::new(0, 1, 1));
        let gap =
            pace.tokens_per_second.map(f64::recip).map(|gap| if alone < gap { gap } else { OUT_OF_REACH_GAP * alone });
        let longest_step = pace.ttft.map_or(f64::INFINITY, |ttft| (ttft.as_secs_f64() / 2.0).max(4.0 * alone));
        Self { costs, slowdown: 1.0, gap, longest_step, step_tokens, groups }
    }

    pub fn seconds(&self, work: Work) -> f64 {
        self.slowdown * self.costs.seconds(work)
    }

    pub fn decoding(&self, position: usize) -> Work {
        Work::in_groups(self.groups, position, 1, 1)
    }

    pub fn reading(&self, prompt: Reading, tokens: usize) -> Work {
        Work::in_groups(self.groups, prompt.position, tokens, usize::from(tokens == prompt.remaining))
    }

    /// Whether a step may grow from `decoding` to `with_drafts`. One stream's guesses must not slow the others.
    pub fn allows_drafts(&self, decoding: Work, with_drafts: Work) -> bool {
        let gap = self.gap.filter(|_| decoding.tokens > 1).unwrap_or(f64::INFINITY);
        self.seconds(with_drafts) <= self.longest_step.min(STEP_SHARE * gap)
    }

    /// Whether the streams, whose step is `decoding`, keep their rate once `newcomer` decodes too.
    pub fn has_room(&self, decoding: Work, newcomer: Reading) -> bool {
        let Some(gap) = self.gap.filter(|_| decoding.tokens > 0) else { return true };
        // Before a long prompt decodes, some of today's streams will have ended.
        let share = if self.is_long(newcomer, gap) { 1.0 } else { DECODE_SHARE };
        self.seconds(decoding + self.decoding(newcomer.position + newcomer.remaining)) <= share * gap
    }

    /// The prompt tokens to add to `decoding`: at least one if any fit the token budget. `prompts` and
    /// `oldest` are as for [`share_out`].
    pub fn prompt_budget(&self, decoding: Work, leeway: Leeway, prompts: &[Reading], oldest: usize) -> usize {
        let most = self.step_tokens - decoding.tokens;
        let step_time = |budget: usize| {
            let mut work = decoding;
            share_out(budget, prompts.len(), oldest, |index, allowed| {
                let tokens = allowed.min(prompts[index].remaining);
                work = work + self.reading(prompts[index], tokens);
                tokens
            });
            self.seconds(work)
        };
        let within = |limit: f64| largest(most, |budget| step_time(budget) <= limit);
        let Some(gap) = self.gap.filter(|_| decoding.tokens > 0) else {
            return if self.longest_step.is_finite() { within(self.longest_step) } else { most };
        };
        let aim = if leeway.urgent { URGENT_STRETCH } else { STEP_SHARE };
        let usual = within((aim.min(leeway.gaps - (STREAM_SHARE - STEP_SHARE)) * gap).min(self.longest_step));
        if !self.is_long(prompts[oldest], gap) {
            return usual;
        }
        let token_alone = self.token_time_alone(prompts[oldest].position);
        let stretched = |(stretch, slowdown): (f64, f64)| {
            let needed = 1 + largest(most, |budget| step_time(budget) > slowdown * budget as f64 * token_alone);
            needed.min(within(stretch * gap.max(self.seconds(decoding))))
        };
        LONG_PROMPT_STRETCHES.into_iter().map(stretched).fold(usual, usize::max)
    }

    fn is_long(&self, prompt: Reading, gap: f64) -> bool {
        let tokens = prompt.position + prompt.remaining;
        prompt.remaining > self.step_tokens / 2
            && tokens as f64 * self.token_time_alone(tokens / 2) > LONG_PROMPT_GAPS * gap
    }

    pub fn token_time_alone(&self, position: usize) -> f64 {
        self.seconds(Work::in_groups(self.groups, position, self.step_tokens, 0)) / self.step_tokens as f64
    }
}

/// The largest count up to `most` for which `holds`, and at least 1 unless `most` is 0.
fn largest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    if holds(most) {
        return most;
    }
    let (mut low, mut high) = (most.min(1), most);
    while low < high {
        let middle = (low + high).div_ceil(2);
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
