//! The engine's thread: schedule, run, commit.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant};

use paceline_core::{Runner, RunnerError, SequenceId, Step, TokenMask};

use crate::Failure;
use crate::choice::panic_message;
use crate::state::Shared;

/// A step waits for its masks half as long as it has taken so far, within these bounds.
const SHORTEST_MASK_WAIT: Duration = Duration::from_millis(1);
const LONGEST_MASK_WAIT: Duration = Duration::from_millis(10);
const MASK_POLL_IN_STEP: Duration = Duration::from_micros(20);
const MASK_POLL_WHEN_IDLE: Duration = Duration::from_micros(500);

/// Runs until the engine is stopped, the runner fails or something panics.
pub fn run(shared: &Shared, runner: &mut dyn Runner) {
    let cause = match panic::catch_unwind(AssertUnwindSafe(|| run_steps(shared, runner))) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(payload) => format!("it panicked: {}", panic_message(&*payload)),
    };
    shared.stop(Failure::EngineStopped(cause));
}

fn run_steps(shared: &Shared, runner: &mut dyn Runner) -> Result<(), RunnerError> {
    // The rows of the step that was left running while the next is scheduled.
    let mut in_flight: Option<Vec<SequenceId>> = None;
    loop {
        let step = match next(shared, in_flight.is_some()) {
            Next::Step(step) => Some(step),
            Next::AfterStepInFlight => None,
            Next::Stop => return Ok(()),
        };
        let rows = step.as_ref().map(|step| step.rows.iter().map(|row| row.sequence).collect::<Vec<_>>());
        let begun = Instant::now();
        if let Some(step) = step {
            runner.submit(step)?;
        }
        if let Some(earlier) = in_flight.take() {
            complete(shared, runner, &earlier)?;
        }
        if let Some(rows) = rows {
            let timeout = (begun.elapsed() / 2).clamp(SHORTEST_MASK_WAIT, LONGEST_MASK_WAIT);
            runner.sample(&masks(shared, &rows, timeout))?;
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
        state.check_late_masks();
        let step = state.scheduler.schedule(now);
        state.record_events(now);
        match step {
            Some(step) => return Next::Step(step),
            None if step_in_flight => return Next::AfterStepInFlight,
            None => state.busy_since = None,
        }
        if state.late_masks.is_empty() {
            shared.work.wait(&mut state);
        } else {
            shared.work.wait_for(&mut state, MASK_POLL_WHEN_IDLE);
        }
    }
    Next::Stop
}

/// Waits for masks that are being computed, but only for `timeout`. A row whose mask takes longer sits the step out.
fn masks(shared: &Shared, rows: &[SequenceId], timeout: Duration) -> Vec<Option<TokenMask>> {
    let mut state = shared.state.lock();
    let mut masks = state.masks(rows);
    state.scheduler.note_masks(rows, &masks);
    drop(state);

    let deadline = Instant::now() + timeout;
    while !masks.iter().flatten().all(TokenMask::is_ready) && Instant::now() < deadline {
        thread::sleep(MASK_POLL_IN_STEP);
    }
    for (&id, mask) in rows.iter().zip(&mut masks) {
        if let Some(late) = mask.take_if(|mask| !mask.is_ready()) {
            shared.state.lock().sit_out(id, late);
            shared.metrics.clients.late_masks.increment(1);
        }
    }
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
    shared.metrics.run_periodic_upkeep();
    Ok(())
}
