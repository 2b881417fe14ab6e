use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use paceline_core::{
    CacheShape, RowOutput, Runner, RunnerError, Sampled, SequenceId, Step, StepOutput, TokenId, TokenMask,
};
use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Error,
    Panic,
    /// The step's first row has no token.
    BrokenRow,
}

#[derive(Default)]
pub struct Settings {
    /// Steps do not end while this is set.
    pub paused: bool,
    pub step_time: Duration,
    /// Happens once.
    pub fault: Option<Fault>,
    /// What each sequence emits, over and over; `a` if empty. A token that a mask forbids gives way to the last
    /// that it allows.
    pub script: Vec<TokenId>,
    /// Further tokens from each row that has no mask, as if drafts had been right.
    pub extra_tokens: usize,
    pub steps_begun: usize,
}

#[derive(Default)]
pub struct Controls {
    settings: Mutex<Settings>,
    changed: Condvar,
}

impl Controls {
    pub fn set<R>(&self, change: impl FnOnce(&mut Settings) -> R) -> R {
        let result = change(&mut self.settings.lock());
        self.changed.notify_all();
        result
    }
}

#[derive(Default)]
pub struct MockRunner {
    pub controls: Arc<Controls>,
    pub overlap: bool,
    pub steps: VecDeque<Step>,
    pub masks: VecDeque<Vec<Option<TokenMask>>>,
    pub prompt_lengths: HashMap<SequenceId, usize>,
}

impl Runner for MockRunner {
    fn cache_shape(&self) -> CacheShape {
        CacheShape::new(1 << 16, 16)
    }

    fn overlaps_steps(&self) -> bool {
        self.overlap
    }

    fn submit(&mut self, step: Step) -> Result<(), RunnerError> {
        self.steps.push_back(step);
        Ok(())
    }

    fn sample(&mut self, masks: &[Option<TokenMask>]) -> Result<(), RunnerError> {
        self.masks.push_back(masks.to_vec());
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput, RunnerError> {
        let mut settings = self.controls.settings.lock();
        settings.steps_begun += 1;
        self.controls.changed.wait_while(&mut settings, |settings| settings.paused);
        let fault = settings.fault.take();
        let script = settings.script.clone();
        let step_time = settings.step_time;
        let extra_tokens = settings.extra_tokens;
        drop(settings);
        std::thread::sleep(step_time);

        let mut outputs = Vec::new();
        for (row, mask) in self.steps.pop_front().unwrap().rows.iter().zip(self.masks.pop_front().unwrap()) {
            let mut output = RowOutput::default();
            if row.draw.is_some() {
                let position = row.position + row.input.token_count();
                let emitted = position - *self.prompt_lengths.entry(row.sequence).or_insert(position);
                let wanted = (emitted..).map(|at| script.get(at % script.len().max(1)).copied().unwrap_or(TokenId(64)));
                let tokens = wanted.take(if mask.is_some() { 1 } else { 1 + extra_tokens });
                let tokens = tokens.filter_map(|token| mask.as_ref().map_or(Some(token), |mask| allowed(token, mask)));
                output.tokens = tokens.map(|token| Sampled { token, scores: None }).collect();
                output.failed = output.tokens.is_empty();
            }
            outputs.push(output);
        }
        match fault {
            Some(Fault::Error) => return Err(RunnerError("the device is gone".into())),
            Some(Fault::Panic) => panic!("the device is gone"),
            Some(Fault::BrokenRow) => outputs[0] = RowOutput { failed: true, ..RowOutput::default() },
            None => {}
        }
        Ok(outputs)
    }
}

fn allowed(wanted: TokenId, mask: &TokenMask) -> Option<TokenId> {
    let all = (0..32 * mask.words().len() as u32).rev().map(TokenId);
    [wanted].into_iter().chain(all).find(|token| mask.words()[token.index() / 32] >> (token.0 % 32) & 1 == 1)
}
