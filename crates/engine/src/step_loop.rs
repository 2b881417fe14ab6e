//! The engine's thread: plan, run, commit.

use std::panic::{self, AssertUnwindSafe};

use paceline_core::{Runner, RunnerError, SequenceId, Step, TokenMask};

use crate::Failure;
use crate::state::Shared;

/// Runs until the engine is stopped, the runner fails or something panics.
pub fn run(shared: &Shared, runner: &mut dyn Runner) {
    let cause = match panic::catch_unwind(AssertUnwindSafe(|| run_steps(shared, runner))) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(payload) => {
            let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
            format!("it panicked: {}", message.unwrap_or("no message"))
        }
    };
    shared.stop(Failure::EngineStopped(cause));
}

fn run_steps(shared: &Shared, runner: &mut dyn Runner) -> Result<(), RunnerError> {
    // The rows of the step that was left running while the next is planned.
    let mut in_flight: Option<Vec<SequenceId>> = None;
    loop {
        let step = match next(shared, in_flight.is_some()) {
            Next::Step(step) => Some(step),
            Next::AfterStepInFlight => None,
            Next::Stop => return Ok(()),
        };
        let rows = step.as_ref().map(|step| step.rows.iter().map(|row| row.sequence).collect::<Vec<_>>());
        if let Some(step) = step {
            runner.submit(step)?;
        }
        if let Some(earlier) = in_flight.take() {
            complete(shared, runner, &earlier)?;
        }
        if let Some(rows) = rows {
            runner.sample(&masks(shared, &rows))?;
            if runner.overlaps_steps() {
                in_flight = Some(rows);
            } else {
                complete(shared, runner, &rows)?;
            }
        }
    }
}

enum Next {
    Step(Step),
    AfterStepInFlight,
    Stop,
}

/// Sleeps while there is nothing to do.
fn next(shared: &Shared, step_in_flight: bool) -> Next {
    let mut state = shared.state.lock();
    while state.stopped.is_none() {
        let now = shared.now();
        state.busy_since = Some(now);
        let step = state.scheduler.plan(now);
        state.record_events(now);
        match step {
            Some(step) => return Next::Step(step),
            None if step_in_flight => return Next::AfterStepInFlight,
            None => state.busy_since = None,
        }
        shared.work.wait(&mut state);
    }
    Next::Stop
}

fn masks(shared: &Shared, rows: &[SequenceId]) -> Vec<Option<TokenMask>> {
    let mut state = shared.state.lock();
    let masks = state.masks(rows);
    state.scheduler.note_masks(rows, &masks);
    masks
}

fn complete(shared: &Shared, runner: &mut dyn Runner, rows: &[SequenceId]) -> Result<(), RunnerError> {
    let outputs = runner.wait()?;
    let mut state = shared.state.lock();
    // A stop during the step has ended its requests already.
    if state.stopped.is_none() {
        state.complete(rows, outputs, shared.now());
    }
    drop(state);
    shared.metrics.fold_samples_now_and_then();
    Ok(())
}
