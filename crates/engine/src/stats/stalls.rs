//! The stalls in one request's timeline, and what the engine was doing during each.

use std::collections::VecDeque;
use std::time::Duration;

use paceline_core::{ms, percentile};
use paceline_scheduler::{Event, Pace, Timeline};
use serde::Serialize;

use super::gaps::{SHORTEST_STALL_MS, stall_threshold_ms};
use crate::record::{RequestDetail, RequestRecord};

/// A step explains a stall if it took this share of it.
const EXPLAINING_SHARE: f64 = 0.5;
/// The longest window cannot hold this many steps that are long enough to explain a stall.
const MAX_DELAYS: usize = 40_000;

/// Long steps and preemptions with their times, oldest first.
#[derive(Default)]
pub struct Delays(VecDeque<(Duration, Delay)>);

#[derive(Clone, Copy, PartialEq)]
enum Delay {
    Step { time: Duration, reads_prompt: bool },
    Preemption,
}

/// A request as the log has it, and its stalls.
#[derive(Debug, Serialize)]
pub struct ExplainedRequest {
    #[serde(flatten)]
    pub detail: RequestDetail,
    stall_ms: f64,
    stalls: Vec<Stall>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Stall {
    choice: usize,
    /// How many tokens the choice had before it.
    after_tokens: usize,
    from_ms: f64,
    to_ms: f64,
    cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Cause {
    Preempted,
    Prefill,
    SlowStep,
    BetweenSteps,
}

impl Delays {
    pub fn record(&mut self, event: &Event, now: Duration) {
        let delay = match *event {
            Event::Stepped { time, prompt_tokens, .. } if ms(time) >= EXPLAINING_SHARE * SHORTEST_STALL_MS => {
                Delay::Step { time, reads_prompt: prompt_tokens > 0 }
            }
            Event::Preempted if self.0.back() != Some(&(now, Delay::Preemption)) => Delay::Preemption,
            _ => return,
        };
        if self.0.len() == MAX_DELAYS {
            self.0.pop_front();
        }
        self.0.push_back((now, delay));
    }

    /// Copies the delays during a request's lifetime, to be read outside the engine's lock.
    pub fn during(&self, timeline: &Timeline) -> DelaysOfRequest {
        let ended = timeline.ended.map_or(Duration::MAX, |(at, _)| at);
        let first = self.0.partition_point(|&(at, _)| at < timeline.arrived);
        DelaysOfRequest {
            delays: self.0.range(first..).take_while(|&&(at, _)| at <= ended).copied().collect(),
            known_from: if self.0.len() == MAX_DELAYS { self.0[0].0 } else { Duration::ZERO },
        }
    }
}

pub struct DelaysOfRequest {
    delays: Vec<(Duration, Delay)>,
    /// Earlier ones have been forgotten.
    known_from: Duration,
}

impl DelaysOfRequest {
    fn cause(&self, from: Duration, to: Duration, was_preempted: bool) -> Option<Cause> {
        if from < self.known_from {
            return None;
        }
        let later = &self.delays[self.delays.partition_point(|&(at, _)| at < from)..];
        let mut within = later.iter().take_while(|&&(at, _)| at <= to);
        if was_preempted && within.clone().any(|&(_, delay)| delay == Delay::Preemption) {
            return Some(Cause::Preempted);
        }
        let own_step = within.find_map(|&(at, delay)| match delay {
            Delay::Step { time, reads_prompt } if at == to && time >= (to - from).mul_f64(EXPLAINING_SHARE) => {
                Some(if reads_prompt { Cause::Prefill } else { Cause::SlowStep })
            }
            _ => None,
        });
        Some(own_step.unwrap_or(Cause::BetweenSteps))
    }
}

impl ExplainedRequest {
    pub(crate) fn new(record: &RequestRecord, delays: &DelaysOfRequest, pace: &Pace) -> Self {
        let timeline = record.timeline();
        let target_gap_ms = pace.tokens_per_second.map(|target| 1e3 / target);
        let stall_ms = stall_threshold_ms(target_gap_ms.or_else(|| median_gap(timeline).map(ms)).unwrap_or(0.0));
        let mut stalls = Vec::new();
        for (choice, tokens) in timeline.choices.iter().enumerate() {
            let gaps = (1..).zip(tokens.windows(2)).map(|(after_tokens, pair)| (after_tokens, pair[0].at, pair[1].at));
            let long = gaps.filter(|&(_, from, to)| ms(to.saturating_sub(from)) >= stall_ms);
            stalls.extend(long.map(|(after_tokens, from, to)| Stall {
                choice,
                after_tokens,
                from_ms: ms(from.saturating_sub(timeline.arrived)),
                to_ms: ms(to.saturating_sub(timeline.arrived)),
                cause: delays.cause(from, to, timeline.preemptions > 0),
            }));
        }
        Self { detail: record.detail(), stall_ms, stalls }
    }
}

/// Accepted draft tokens arrive with no gap, and are left out.
fn median_gap(timeline: &Timeline) -> Option<Duration> {
    let mut gaps: Vec<Duration> = timeline.gaps().filter(|gap| !gap.is_zero()).collect();
    gaps.sort_unstable();
    percentile(&gaps, 50)
}

#[cfg(test)]
mod tests {
    use paceline_scheduler::TokenTime;

    use super::*;
    use crate::stats::fixtures::{ms, step};

    fn stalls(delays: &Delays, preemptions: usize, pace: Pace) -> Vec<(usize, Option<Cause>)> {
        let tokens =
            [10, 20, 30, 430, 440, 640, 650, 950, 960, 1060, 1070].map(|at| TokenTime { at: ms(at), batch: 2 });
        let timeline = Timeline { choices: vec![tokens.to_vec()].into(), preemptions, ..Timeline::default() };
        let request =
            ExplainedRequest::new(&RequestRecord::new(&timeline, ms(1070), None), &delays.during(&timeline), &pace);
        request.stalls.iter().map(|stall| (stall.after_tokens, stall.cause)).collect()
    }

    #[test]
    fn each_stall_is_put_down_to_what_the_engine_did_meanwhile() {
        let mut delays = Delays::default();
        delays.record(&step(1, 900, [390, 0, 5]), ms(430));
        delays.record(&step(2, 0, [0, 0, 199]), ms(640));
        delays.record(&Event::Preempted, ms(650));
        delays.record(&step(1, 40, [30, 0, 5]), ms(950));
        let [preempted, prefill, slow, between] =
            [Cause::Preempted, Cause::Prefill, Cause::SlowStep, Cause::BetweenSteps].map(Some);
        assert_eq!(stalls(&delays, 1, Pace::default()), [(3, prefill), (5, slow), (7, preempted), (9, between)]);
        // Another request was preempted.
        assert_eq!(stalls(&delays, 0, Pace::default())[2], (7, between));
        let relaxed = Pace { tokens_per_second: Some(10.0), ..Pace::default() };
        assert_eq!(stalls(&delays, 1, relaxed), [(3, prefill), (7, preempted)]);

        (0..MAX_DELAYS as u64).for_each(|number| delays.record(&Event::Preempted, ms(2000 + number)));
        assert_eq!(stalls(&delays, 1, relaxed), [(3, None), (7, None)]);
    }
}
