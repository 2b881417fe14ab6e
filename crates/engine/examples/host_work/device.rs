//! A fake device that computes nothing, and records the CPU time that the engine's thread takes between its calls.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use cpu_time::ThreadTime;
use paceline_core::{
    CacheShape, Input, Row, RowOutput, Runner, RunnerError, Sampled, Step, StepOutput, TokenId, TokenMask,
};

/// Sequences with an even seed repeat themselves, like a reply that quotes its prompt. The rest are random.
pub fn token(seed: u64, position: usize) -> TokenId {
    let place = if seed.is_multiple_of(2) { position % 97 } else { position } as u64;
    let mixed = ((seed << 20) + place).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    TokenId((((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) % 500) as u32)
}

pub fn step_time(tokens: usize) -> Duration {
    Duration::from_micros(4000 + 4 * tokens as u64)
}

pub struct Timed {
    pub rows: usize,
    pub drafts: usize,
    /// The engine's since the step before.
    pub time: Duration,
}

pub struct Device {
    cache: CacheShape,
    sleeps: bool,
    in_flight: VecDeque<Step>,
    steps: SyncSender<Timed>,
    returned: Option<Duration>,
}

impl Device {
    pub fn new(cache: CacheShape, sleeps: bool, steps: SyncSender<Timed>) -> Self {
        Self { cache, sleeps, in_flight: VecDeque::new(), steps, returned: None }
    }
}

/// A draft on the device is right about two tokens in three.
fn is_guessed(seed: u64, position: usize) -> bool {
    !token(seed | 1, position).0.is_multiple_of(3)
}

fn output(row: &Row) -> RowOutput {
    let Some(draw) = &row.draw else { return RowOutput::default() };
    let first = row.position + row.input.token_count() - draw.drafts;
    let guessed = |&position: &usize| match &row.input {
        _ if row.drafting.as_ref().is_some_and(|drafting| drafting.guesses) => is_guessed(draw.seed, position),
        Input::Tokens(tokens) => tokens.get(position - row.position) == Some(&token(draw.seed, position)),
        Input::LastSampled | Input::Images(_) => false,
    };
    let positions = first..=first + (first..first + draw.drafts).take_while(guessed).count();
    let tokens = positions.map(|position| Sampled { token: token(draw.seed, position), scores: None });
    RowOutput { tokens: tokens.collect(), ..RowOutput::default() }
}

impl Runner for Device {
    fn cache_shape(&self) -> CacheShape {
        self.cache
    }

    fn overlaps_steps(&self) -> bool {
        true
    }

    fn submit(&mut self, step: Step) -> Result<(), RunnerError> {
        self.in_flight.push_back(step);
        Ok(())
    }

    fn sample(&mut self, _masks: &[Option<TokenMask>]) -> Result<(), RunnerError> {
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput, RunnerError> {
        let called = ThreadTime::now().as_duration();
        let step = self.in_flight.pop_front().expect("a step in flight");
        let drafts = step.rows.iter().filter_map(|row| Some(row.draw.as_ref()?.drafts)).sum();
        let _ =
            self.steps.send(Timed { rows: step.rows.len(), drafts, time: called - self.returned.unwrap_or(called) });
        if self.sleeps {
            std::thread::sleep(step_time(step.token_count()));
        }
        let outputs = step.rows.iter().map(output).collect();
        self.returned = Some(ThreadTime::now().as_duration());
        Ok(outputs)
    }
}
