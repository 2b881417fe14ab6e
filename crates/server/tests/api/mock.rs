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
    /// What each sequence emits, over and over; `a` if empty.
    pub script: Vec<TokenId>,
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
    pub emitted: HashMap<SequenceId, usize>,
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

    fn sample(&mut self, _masks: &[Option<TokenMask>]) -> Result<(), RunnerError> {
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput, RunnerError> {
        let mut settings = self.controls.settings.lock();
        settings.steps_begun += 1;
        self.controls.changed.wait_while(&mut settings, |settings| settings.paused);
        let (fault, script, step_time) = (settings.fault.take(), settings.script.clone(), settings.step_time);
        drop(settings);
        std::thread::sleep(step_time);

        let mut outputs = Vec::new();
        for row in self.steps.pop_front().unwrap().rows {
            let tokens = row.draw.iter().map(|_| {
                let emitted = self.emitted.entry(row.sequence).or_default();
                *emitted += 1;
                let token = if script.is_empty() { TokenId(64) } else { script[(*emitted - 1) % script.len()] };
                Sampled { token, scores: None }
            });
            outputs.push(RowOutput { tokens: tokens.collect(), ..RowOutput::default() });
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
