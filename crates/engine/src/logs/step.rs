//! A line of the step log.

use std::time::{Duration, SystemTime};

use paceline_core::ms;
use paceline_scheduler::{Event, Load};
use serde::Serialize;

use super::file::Entry;
use crate::units::unix_ms;

#[derive(Default, Serialize)]
pub struct StepEntry {
    step: u64,
    ended_unix_ms: f64,
    step_ms: f64,
    predicted_ms: Option<f64>,
    sequences: usize,
    decoding: usize,
    input_tokens: usize,
    prompt_tokens: usize,
    output_tokens: usize,
    draft_tokens: usize,
    accepted_tokens: usize,
    prompt_ms: f64,
    cached_ms: f64,
    output_ms: f64,
    running: usize,
    waiting: usize,
    kv_usage_ratio: f64,
}

impl StepEntry {
    /// `None` if no step ended among `events`.
    pub fn new(step: u64, events: &[Event], load: Load) -> Option<Self> {
        let mut entry = events.iter().find_map(|event| match *event {
            Event::Stepped {
                time,
                sequences,
                input_tokens,
                output_tokens,
                predicted,
                decoding,
                prompt_tokens,
                spent,
                ..
            } => Some(Self {
                step,
                ended_unix_ms: unix_ms(SystemTime::now()),
                step_ms: ms(time),
                predicted_ms: predicted.map(ms),
                sequences,
                decoding,
                input_tokens,
                prompt_tokens,
                output_tokens,
                prompt_ms: ms(spent.prompt),
                cached_ms: ms(spent.cached),
                output_ms: ms(spent.output),
                running: load.running,
                waiting: load.waiting,
                kv_usage_ratio: load.kv_usage,
                ..Self::default()
            }),
            _ => None,
        })?;
        for event in events {
            if let Event::Drafted { tokens, accepted, count } = event {
                entry.draft_tokens += tokens * count;
                entry.accepted_tokens += accepted * count;
            }
        }
        Some(entry)
    }
}

impl Entry for StepEntry {
    const LOG: &'static str = "step log";
    const FLAG: &'static str = "--step-log";
    const REST: Duration = Duration::from_millis(50);

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn fields(&self) -> impl Serialize {
        self
    }
}
