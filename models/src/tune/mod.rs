//! Chooses a GPU's kernels: each operation's candidates are checked against the CPU and timed, once.
//!
//! `search` decides which trial comes next. `trials` answers it from the `cache`, or has a `worker` run it in a
//! `child` process, where a fault or a hang does no harm.

mod cache;
mod child;
mod decision;
mod options;
mod report;
mod search;
mod trial;
mod trials;
mod typical;
mod watchdog;
mod worker;

use anyhow::Result;
use paceline_kernels::check::{FixedKernels, Problem};
use paceline_kernels::{Kernels, Processor, ROW_BUCKETS, Setup, row_bucket};

pub use self::decision::{Candidate, Decision, Reason};
pub use self::options::{Forced, TuneOptions};
pub use self::report::{Dropped, Tuning};
use self::trials::Trials;
pub use self::typical::typical_workloads;
pub use self::worker::run_worker;

/// What a model asks of a GPU.
pub struct Workload {
    pub setup: Setup,
    /// Each with the most rows that it is called with.
    pub problems: Vec<(Problem, usize)>,
    pub fixed: FixedKernels,
}

/// `kernels` is only asked which candidates it has. It runs none of them.
pub fn tune(
    processor: &Processor,
    kernels: &dyn Kernels,
    workload: &Workload,
    options: &TuneOptions,
) -> Result<Tuning> {
    let mut decisions = Vec::new();
    for (problem, most_rows) in &workload.problems {
        for rows in ROW_BUCKETS.into_iter().filter(|&rows| rows <= row_bucket(*most_rows)) {
            let mut names = kernels.candidates(problem.shape, rows);
            let tried_as = if processor.is_simulated() { problem.scaled_down(rows) } else { (problem.clone(), rows) };
            if processor.is_simulated() {
                let checkable = kernels.candidates(tried_as.0.shape, tried_as.1);
                names.retain(|name| checkable.contains(name));
            }
            let forced = options.forced_for(problem.shape.operation());
            decisions.push(Decision::new((problem.clone(), rows), tried_as, &names, forced));
        }
    }
    let mut trials = Trials::new(processor, workload.setup, options)?;
    let fixed = search::run(&mut decisions, workload.fixed, options.autotune, &mut trials);
    let is_hopeless = matches!(fixed, Ok(Some(_))) || decisions.iter().any(|decision| decision.chosen().is_none());
    let cache_file = trials.finish(is_hopeless);
    Ok(Tuning { device: processor.to_string(), decisions, fixed: fixed?, cache_file })
}
