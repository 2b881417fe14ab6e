//! Why the pace slips, and what to do about it, in one sentence.

mod evidence;

use std::time::Duration;

use paceline_scheduler::HeldBack;
use serde::Serialize;

pub use self::evidence::Evidence;
use super::tally::ttft_limit;
use crate::Failure;

/// A queue counts once requests have waited for this share of the time, or one of them for this long.
const LASTING_QUEUE_SHARE: f64 = 0.2;
const LASTING_WAIT: Duration = Duration::from_millis(250);
/// Late first tokens count once they show in the 95th percentile.
const SLOW_SHARE: f64 = 0.05;
/// Pacing holds streams near their target, so only a clear miss counts.
const CLEAR_MISS: f64 = 0.9;
/// Below this usage a preemption made room for a higher tier, not for a longer context.
const FULL_KV_USAGE: f64 = 0.9;
const IDLE_BUSY_SHARE: f64 = 0.1;
/// The fix for prompts shorter than this cannot be to shorten them.
const LONG_PROMPT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Cause {
    Healthy,
    Idle,
    Queueing,
    LongPrompts,
    KvCacheFull,
    BatchTooLarge,
    Draining,
    Stopped,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    cause: Cause,
    advice: String,
}

/// Returns advice if it applies.
type Rule = fn(&Evidence) -> Option<String>;

/// The first that applies is the diagnosis, so a cause stands above the symptoms that it brings.
const RULES: [(Cause, Rule); 11] = [
    (Cause::Draining, draining),
    (Cause::Stopped, stopped),
    (Cause::KvCacheFull, kv_cache_full),
    (Cause::BatchTooLarge, batch_at_its_limit),
    (Cause::Queueing, refusals),
    (Cause::Queueing, slots_taken),
    (Cause::LongPrompts, slow_to_read),
    (Cause::Queueing, slow_to_start),
    (Cause::LongPrompts, prompts_slow_streams),
    (Cause::BatchTooLarge, slow_streams),
    (Cause::Idle, idle),
];

pub fn diagnose(evidence: &Evidence) -> Diagnosis {
    let found = RULES.iter().find_map(|&(cause, rule)| Some(Diagnosis { cause, advice: rule(evidence)? }));
    found.unwrap_or_else(|| Diagnosis { cause: Cause::Healthy, advice: healthy(evidence) })
}

fn draining(e: &Evidence) -> Option<String> {
    (e.closed == Some(Failure::ShuttingDown)).then(|| {
        format!(
            "The server is shutting down and refuses new requests, with {} running and {} waiting still to finish: \
             send traffic to another replica.",
            e.load.running, e.load.waiting,
        )
    })
}

fn stopped(e: &Evidence) -> Option<String> {
    e.closed.as_ref().map(|failure| format!("No request can be served, since {failure}: restart the server."))
}

fn kv_cache_full(e: &Evidence) -> Option<String> {
    let evicts = e.preemptions > 0 && e.peak_kv_usage >= FULL_KV_USAGE;
    (evicts || e.waits_for(HeldBack::Blocks)).then(|| {
        format!(
            "The KV cache of {} tokens is full, with {} waiting and {} in the last {}: enlarge it \
             (--kv-cache-tokens, or --gpu-memory-utilization on a GPU), or add a replica.",
            e.kv_tokens,
            counted(e.load.waiting, "request"),
            counted(e.preemptions, "preemption"),
            time(e.span),
        )
    })
}

fn batch_at_its_limit(e: &Evidence) -> Option<String> {
    let target = e.pace.tokens_per_second?;
    (e.waits_for(HeldBack::Pace) || 2 * e.refused_for_pace > e.refused).then(|| {
        out_of_reach(e).unwrap_or_else(|| {
            format!(
                "A batch larger than {} would miss the target of {target} tokens/s for each user, which leaves {} \
                 waiting and {} refused in the last {}: add a replica, or lower --tps-target.",
                e.batch_limit.max(1),
                counted(e.load.waiting, "request"),
                e.refused,
                time(e.span),
            )
        })
    })
}

fn refusals(e: &Evidence) -> Option<String> {
    (e.refused > 0).then(|| {
        format!(
            "Overload turned away {} in the last {}, with {} running and {} waiting now: add a replica.",
            counted(e.refused, "request"),
            time(e.span),
            e.load.running,
            e.load.waiting,
        )
    })
}

fn slots_taken(e: &Evidence) -> Option<String> {
    e.waits_for(HeldBack::Slots).then(|| {
        let queue = match e.load.waiting {
            0 => {
                format!("Requests waited for a slot during {} of the last {}", percent(e.short_of_slots), time(e.span))
            }
            waiting => format!(
                "The queue holds {} behind {} running, the oldest for {}",
                counted(waiting, "request"),
                e.load.running,
                time(e.load.oldest_wait),
            ),
        };
        format!("{queue}: add a replica or raise --max-num-seqs, since a faster chip adds no slots.")
    })
}

fn slow_to_read(e: &Evidence) -> Option<String> {
    let mostly_reading = e.slow_prefill >= e.slow_queue.min(ttft_limit(&e.pace));
    (e.slow_share >= SLOW_SHARE && mostly_reading).then(|| {
        let target = e.pace.ttft.map(|target| format!(", against a target of {}", time(target))).unwrap_or_default();
        let fix = if e.longest_prompt < LONG_PROMPT {
            "they are short already, so use a faster device or a smaller model, or allow more time (--ttft-target)"
        } else {
            "shorten them, put their shared part first so that it is cached, or use a faster device"
        };
        format!(
            "First tokens are slow because prompts of up to {} take {} to read{target}: {fix}.",
            counted(e.longest_prompt, "token"),
            time(e.slow_prefill),
        )
    })
}

/// A request can hold a slot and still wait, for room in a step.
fn slow_to_start(e: &Evidence) -> Option<String> {
    (e.slow_share >= SLOW_SHARE).then(|| {
        format!(
            "{} of first tokens take over {}, after waiting {} behind other requests: add a replica.",
            percent(e.slow_share),
            time(ttft_limit(&e.pace)),
            time(e.slow_queue),
        )
    })
}

fn prompts_slow_streams(e: &Evidence) -> Option<String> {
    let (rate, target) = e.missed_rate()?;
    let without_prompts = e.decode_rate.filter(|&rate| rate >= target)?;
    Some(format!(
        "Reading prompts slows streams from {without_prompts:.0} to {rate:.1} tokens/s, against a target of \
         {target}: shorten the prompts, lower --max-num-batched-tokens, or add a replica."
    ))
}

fn slow_streams(e: &Evidence) -> Option<String> {
    let (rate, target) = e.missed_rate()?;
    out_of_reach(e).or(Some(format!(
        "At a mean batch of {:.1} each user gets {rate:.1} tokens/s, against a target of {target}: lower \
         --max-num-seqs and add a replica, or lower --tps-target.",
        e.mean_batch,
    )))
}

fn out_of_reach(e: &Evidence) -> Option<String> {
    // A few slow steps of one stream prove nothing if larger batches meet the target.
    let target = e.pace.tokens_per_second.filter(|&target| e.decode_rate.is_none_or(|rate| rate < target))?;
    let alone = e.solo_rate.or(e.stream_rate.filter(|_| e.mean_batch <= 1.0)).filter(|&rate| rate < target)?;
    Some(format!(
        "Even one user alone gets {alone:.1} tokens/s, so no batch is small enough for the target of {target}: use a \
         faster device or a smaller model, or lower --tps-target."
    ))
}

fn idle(e: &Evidence) -> Option<String> {
    (e.busy_share < IDLE_BUSY_SHARE && e.load.running + e.load.waiting == 0).then(|| {
        let idle = 1.0 - e.busy_share;
        let cost = e.hourly_cost.map(|hourly| format!(", which costs ${:.2} an hour", hourly * idle));
        format!(
            "The device sat idle for {} of the last {}{}: send it more traffic, or scale down.",
            percent(idle),
            time(e.span),
            cost.unwrap_or_default(),
        )
    })
}

fn healthy(e: &Evidence) -> String {
    let ttft = e.median_ttft.map(|ttft| format!(", first tokens take {}", time(ttft))).unwrap_or_default();
    let rate = e.stream_rate.map(|rate| format!(", and each user gets {rate:.0} tokens/s")).unwrap_or_default();
    let (span, busy) = (time(e.span), percent(e.busy_share));
    format!("Over the last {span} the device is {busy} busy with no lasting queue{ttft}{rate}: nothing needs fixing.")
}

impl Evidence {
    fn waits_for(&self, reason: HeldBack) -> bool {
        let share = match reason {
            HeldBack::Slots => self.short_of_slots,
            HeldBack::Blocks => self.short_of_blocks,
            HeldBack::Pace => self.short_of_pace,
        };
        let waits_now = self.load.waiting > 0 && self.load.held_back == Some(reason);
        share >= LASTING_QUEUE_SHARE || waits_now && self.load.oldest_wait >= LASTING_WAIT.min(ttft_limit(&self.pace))
    }

    /// The streams' rate and their target, if they miss it.
    fn missed_rate(&self) -> Option<(f64, f64)> {
        self.stream_rate.zip(self.pace.tokens_per_second).filter(|&(rate, target)| rate < CLEAR_MISS * target)
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn time(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..1000 => format!("{micros} µs"),
        micros @ ..999_500 => format!("{} ms", (micros + 500) / 1000),
        micros => format!("{} s", ((micros + 50_000) / 100_000) as f64 / 10.0),
    }
}

#[cfg(test)]
mod tests;
