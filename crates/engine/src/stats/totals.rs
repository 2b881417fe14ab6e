//! What happened in an interval of time. Totals can be merged, and their size does not depend on the traffic.

use std::collections::BTreeMap;
use std::time::Duration;

use paceline_core::ms;
use paceline_scheduler::{Event, HeldBack, Load, Pace};

use super::distribution::Distribution;
use super::gaps::GapCounts;
use crate::units::{per_second, prediction_error};

/// A first token counts as slow after this long, unless there is a target.
const SLOW_WITHOUT_TARGET: Duration = Duration::from_secs(1);

pub fn ttft_limit(pace: &Pace) -> Duration {
    pace.ttft.unwrap_or(SLOW_WITHOUT_TARGET)
}

#[derive(Clone, Default)]
pub struct Totals {
    pub ttft_ms: Distribution,
    pub first_visible_ms: Distribution,
    pub slow_starts: SlowStarts,
    pub gap_ms: Distribution,
    pub gap_counts: GapCounts,
    /// The tokens per second of each request that ended.
    pub user_rate: Distribution,
    pub prediction_error: Distribution,

    /// Prompt tokens that were computed, and the time that steps spent on them.
    pub input: Usage,
    pub cached: Usage,
    pub output: Usage,
    /// All tokens of the prompts whose prefill finished, cached ones included.
    pub prompt_tokens: usize,
    /// The most tokens that one of those prompts had to compute.
    pub longest_prompt: usize,
    /// Steps that read no prompt, by their number of sequences.
    pub decode_steps: BTreeMap<usize, DecodeSteps>,
    /// The number of steps that decode, and the sum of their batch sizes.
    pub steps_with_streams: usize,
    pub streams_in_steps: usize,
    pub largest_batch: usize,
    /// The most prompt tokens in one of those steps.
    pub largest_chunk: usize,

    pub reasoning_tokens: usize,
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
    pub saved_blocks: usize,
    pub restored_blocks: usize,

    pub ended: usize,
    /// How many of `ended` had a target, and how many met it.
    pub judged: usize,
    pub on_target: usize,
    pub preemptions: usize,
    /// Refusals for overload, and how many of them were to protect the per-user target.
    pub refused: usize,
    pub refused_for_pace: usize,

    /// Unlike the times in [`Usage`], this counts only the part of a step inside the interval.
    pub busy: Duration,
    pub load: LoadSeconds,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub tokens: usize,
    pub time: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct DecodeSteps {
    pub steps: usize,
    pub tokens: usize,
    pub time: Duration,
}

/// Requests whose first token took longer than the limit, and where their time went.
#[derive(Clone, Copy, Default)]
pub struct SlowStarts {
    pub count: usize,
    pub queue: Duration,
    /// How many of them have begun their prefill.
    pub started: usize,
    pub prefill: Duration,
}

/// The load, summed over time.
#[derive(Clone, Copy, Default)]
pub struct LoadSeconds {
    pub running: f64,
    pub waiting: f64,
    pub kv_usage: f64,
    pub peak_kv_usage: f64,
    pub waiting_for_slots: f64,
    pub waiting_for_blocks: f64,
    pub waiting_for_pace: f64,
    pub waiting_for_limit: f64,
    /// The largest batch at which the per-user target kept a request waiting.
    pub paced_batch: usize,
}

impl Totals {
    pub fn record(&mut self, event: &Event, ttft_limit: Duration) {
        match *event {
            Event::Started { .. } => {}
            Event::PromptRead { tokens, cached } => {
                self.prompt_tokens += tokens;
                self.cached.tokens += cached;
                self.longest_prompt = self.longest_prompt.max(tokens.saturating_sub(cached));
            }
            Event::FirstToken { ttft, prefill } => {
                self.ttft_ms.add(ms(ttft));
                if ttft > ttft_limit {
                    self.slow_starts.add(ttft.saturating_sub(prefill), Some(prefill));
                }
            }
            Event::FirstVisibleToken(time) => self.first_visible_ms.add(ms(time)),
            Event::Reasoned(tokens) => self.reasoning_tokens += tokens,
            Event::Drafted { tokens, accepted, count } => {
                self.draft_tokens += tokens * count;
                self.accepted_tokens += accepted * count;
            }
            Event::Copied { saved, restored } => {
                self.saved_blocks += saved;
                self.restored_blocks += restored;
            }
            Event::Gaps { gap, count } => {
                self.gap_ms.add_many(ms(gap), count);
                self.gap_counts.add(ms(gap), count);
            }
            Event::Preempted => self.preemptions += 1,
            Event::Ended { ref timeline, .. } => {
                self.ended += 1;
                self.judged += usize::from(timeline.on_target.is_some());
                self.on_target += usize::from(timeline.on_target == Some(true));
                if let Some(gap) = timeline.mean_gap() {
                    self.user_rate.add(gap.as_secs_f64().recip());
                }
            }
            Event::Stepped { time, output_tokens, predicted, decoding, prompt_tokens, spent, .. } => {
                self.input.merge(Usage { tokens: prompt_tokens, time: spent.prompt });
                self.cached.time += spent.cached;
                self.output.merge(Usage { tokens: output_tokens, time: spent.output });
                self.steps_with_streams += usize::from(decoding > 0);
                self.streams_in_steps += decoding;
                self.largest_batch = self.largest_batch.max(decoding);
                self.largest_chunk = self.largest_chunk.max(if decoding > 0 { prompt_tokens } else { 0 });
                if prompt_tokens == 0 && decoding > 0 {
                    let step = DecodeSteps { steps: 1, tokens: output_tokens, time };
                    self.decode_steps.entry(decoding).or_default().merge(step);
                }
                if let Some(error) = prediction_error(predicted, time) {
                    self.prediction_error.add(error);
                }
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.ttft_ms.merge(&other.ttft_ms);
        self.first_visible_ms.merge(&other.first_visible_ms);
        self.slow_starts.merge(other.slow_starts);
        self.gap_ms.merge(&other.gap_ms);
        self.gap_counts.merge(&other.gap_counts);
        self.user_rate.merge(&other.user_rate);
        self.prediction_error.merge(&other.prediction_error);
        self.input.merge(other.input);
        self.cached.merge(other.cached);
        self.output.merge(other.output);
        self.prompt_tokens += other.prompt_tokens;
        self.longest_prompt = self.longest_prompt.max(other.longest_prompt);
        for (&batch, &steps) in &other.decode_steps {
            self.decode_steps.entry(batch).or_default().merge(steps);
        }
        self.steps_with_streams += other.steps_with_streams;
        self.streams_in_steps += other.streams_in_steps;
        self.largest_batch = self.largest_batch.max(other.largest_batch);
        self.largest_chunk = self.largest_chunk.max(other.largest_chunk);
        self.reasoning_tokens += other.reasoning_tokens;
        self.draft_tokens += other.draft_tokens;
        self.accepted_tokens += other.accepted_tokens;
        self.saved_blocks += other.saved_blocks;
        self.restored_blocks += other.restored_blocks;
        self.ended += other.ended;
        self.judged += other.judged;
        self.on_target += other.on_target;
        self.preemptions += other.preemptions;
        self.refused += other.refused;
        self.refused_for_pace += other.refused_for_pace;
        self.busy += other.busy;
        self.load.merge(other.load);
    }

    /// The median gap between a stream's steps. Accepted draft tokens have a gap of zero, so they are skipped.
    pub fn usual_gap_ms(&self) -> Option<f64> {
        let zero_percent = (100 * self.accepted_tokens).checked_div(self.gap_ms.count())?;
        self.gap_ms.percentile(50 + zero_percent.min(100).div_ceil(2))
    }

    /// The pace of all streams together: their tokens over the time that they waited for them.
    pub fn stream_rate(&self) -> Option<f64> {
        self.gap_ms.mean().filter(|&gap| gap > 0.0).map(|gap| 1e3 / gap)
    }
}

impl Usage {
    fn merge(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.time += other.time;
    }
}

impl DecodeSteps {
    fn merge(&mut self, other: Self) {
        self.steps += other.steps;
        self.tokens += other.tokens;
        self.time += other.time;
    }

    pub fn tokens_per_second(&self) -> Option<f64> {
        per_second(self.tokens, self.time)
    }
}

impl SlowStarts {
    pub fn add(&mut self, queue: Duration, prefill: Option<Duration>) {
        self.merge(Self { count: 1, queue, started: prefill.iter().len(), prefill: prefill.unwrap_or_default() });
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.queue += other.queue;
        self.started += other.started;
        self.prefill += other.prefill;
    }
}

impl LoadSeconds {
    pub fn add(&mut self, load: &Load, time: Duration) {
        let seconds = time.as_secs_f64();
        let held = |reason| if load.waiting > 0 && load.held_back == Some(reason) { seconds } else { 0.0 };
        self.merge(Self {
            running: load.running as f64 * seconds,
            waiting: load.waiting as f64 * seconds,
            kv_usage: load.kv_usage * seconds,
            peak_kv_usage: load.kv_usage,
            waiting_for_slots: held(HeldBack::Slots),
            waiting_for_blocks: held(HeldBack::Blocks),
            waiting_for_pace: held(HeldBack::Pace),
            waiting_for_limit: if load.limited > 0 { seconds } else { 0.0 },
            paced_batch: if held(HeldBack::Pace) > 0.0 { load.running } else { 0 },
        });
    }

    fn merge(&mut self, other: Self) {
        self.running += other.running;
        self.waiting += other.waiting;
        self.kv_usage += other.kv_usage;
        self.peak_kv_usage = self.peak_kv_usage.max(other.peak_kv_usage);
        self.waiting_for_slots += other.waiting_for_slots;
        self.waiting_for_blocks += other.waiting_for_blocks;
        self.waiting_for_pace += other.waiting_for_pace;
        self.waiting_for_limit += other.waiting_for_limit;
        self.paced_batch = self.paced_batch.max(other.paced_batch);
    }
}
