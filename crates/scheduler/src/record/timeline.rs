//! One request's record, and the latencies that follow from it.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use paceline_core::EndReason;
use smallvec::SmallVec;

use super::waits::Waits;
use crate::config::Pace;
use crate::request::Tier;

/// What happened to one request. Metrics and a reply's `timings` both read this record.
///
/// The fields that every step uses come first, so that they share few lines of the processor's cache.
#[derive(Clone, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Timeline {
    /// The generated tokens of each choice.
    pub choices: SmallVec<[Vec<TokenTime>; 1]>,
    /// Its share of the time of its steps.
    pub step_time: Duration,
    /// When the first step that worked for it began.
    pub started: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The first that is not thinking.
    pub first_visible_token: Option<Duration>,
    /// Those of its generated tokens that are thinking.
    pub reasoning_tokens: usize,
    /// Those of `prompt_tokens` that came from the prefix cache.
    pub cached_tokens: usize,
    pub reply_id: Arc<str>,
    pub trace_id: Arc<str>,
    pub tier: Tier,
    pub tenant: Arc<str>,
    /// The name of its LoRA adapter.
    pub adapter: Option<Arc<str>>,
    pub arrived: Duration,
    /// From its arrival to the queue: reading, rendering, tokenising and compiling.
    pub preparing: Duration,
    /// The rest of the time to its first step. It is whole once it has started or ended.
    pub waits: Waits,
    /// The forecast at its arrival. Only made under a TTFT target, and only if it came out within that.
    pub predicted_ttft: Option<Duration>,
    /// Sequences that were waiting when it arrived.
    pub queue_ahead: usize,
    /// Each prompt counts once, however many choices it has.
    pub prompt_tokens: usize,
    /// Those of the prompts that have ended, which is all of them in the end.
    pub read_tokens: usize,
    /// What was left of its prompts when it was cut short. These are taken out of `prompt_tokens`.
    pub unread_tokens: usize,
    /// The most that any of its choices may generate.
    pub max_tokens: usize,
    pub preemptions: usize,
    /// When its latest choice ended, and the greatest reason of those that have.
    pub ended: Option<(Duration, EndReason)>,
    /// Once it has ended, where a target is set.
    pub on_target: Option<bool>,
    /// The part of that which went to its images.
    pub image_time: Duration,
    /// Those of its prompt tokens that stand for images.
    pub image_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenTime {
    /// When its step ended.
    pub at: Duration,
    /// The number of sequences in that step.
    pub batch: usize,
}

impl Timeline {
    pub(super) const HOT_BYTES: usize = offset_of!(Self, reply_id);

    pub fn output_tokens(&self) -> usize {
        self.choices.iter().map(Vec::len).sum()
    }

    /// Whether it has ended with its whole reply.
    pub fn is_complete(&self) -> bool {
        self.ended.is_some_and(|(_, reason)| !matches!(reason, EndReason::Cancelled | EndReason::Error))
    }

    /// Whether it has ended with its whole reply, within each target that is set.
    pub(crate) fn meets(&self, pace: Pace) -> bool {
        self.started_in_time(pace) && self.kept_up(pace) && self.is_complete()
    }

    pub(crate) fn started_in_time(&self, pace: Pace) -> bool {
        let start = self.queue_time().zip(self.prefill_time()).map(|(queue, prefill)| queue + prefill);
        start.is_some_and(|start| pace.ttft.is_none_or(|target| start <= target))
    }

    pub(crate) fn kept_up(&self, pace: Pace) -> bool {
        let rate = self.mean_gap().map(|gap| gap.as_secs_f64().recip());
        rate.zip(pace.tokens_per_second).is_none_or(|(rate, target)| rate >= target)
    }

    /// For when it stops waiting.
    pub(super) fn complete_waits(&mut self, now: Duration) {
        let total = now.saturating_sub(self.arrived);
        self.preparing = self.preparing.min(total);
        self.waits.complete(total - self.preparing);
    }

    /// From arrival to the first step.
    pub fn queue_time(&self) -> Option<Duration> {
        Some(self.started?.saturating_sub(self.arrived))
    }

    /// From the first step to the first token, or to the end of a request that generates none.
    pub fn prefill_time(&self) -> Option<Duration> {
        Some(self.first_token.or(self.ended.map(|(at, _)| at))?.saturating_sub(self.started?))
    }

    pub fn time_to_first_token(&self) -> Option<Duration> {
        Some(self.first_token?.saturating_sub(self.arrived))
    }

    pub fn time_to_first_visible_token(&self) -> Option<Duration> {
        Some(self.first_visible_token?.saturating_sub(self.arrived))
    }

    /// From the first token to the last.
    pub fn decode_time(&self) -> Option<Duration> {
        let last = self.choices.iter().filter_map(|tokens| tokens.last()).map(|token| token.at).max()?;
        Some(last.saturating_sub(self.first_token?))
    }

    /// How many tokens a choice has, and the time from its first to its last. `None` without any.
    pub(crate) fn progress(&self, choice: usize) -> Option<(usize, Duration)> {
        let tokens = &self.choices[choice];
        let last = tokens.last()?;
        // The start of a long list has left the processor's caches.
        let first = self.first_token.filter(|_| self.choices.len() == 1).unwrap_or_else(|| tokens[0].at);
        Some((tokens.len(), last.at.saturating_sub(first)))
    }

    pub fn total_time(&self) -> Option<Duration> {
        Some(self.ended?.0.saturating_sub(self.arrived))
    }

    /// The gaps between each choice's tokens.
    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.choices.iter().flat_map(|tokens| tokens.windows(2)).map(|pair| pair[1].at.saturating_sub(pair[0].at))
    }

    /// The pace that a reader of one choice sees; `None` without two tokens at different times.
    pub fn mean_gap(&self) -> Option<Duration> {
        let span = |tokens: &Vec<TokenTime>| Some(tokens.last()?.at.saturating_sub(tokens[0].at));
        let count: usize = self.choices.iter().map(|tokens| tokens.len().saturating_sub(1)).sum();
        self.choices.iter().filter_map(span).sum::<Duration>().checked_div(count as u32).filter(|gap| !gap.is_zero())
    }
}
