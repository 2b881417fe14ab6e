//! What tuning found, as the kernels take it and as the log says it.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use paceline_kernels::check::all_but_plain;
use paceline_kernels::{Backends, Operation, PLAIN, Selection};

use super::decision::{Decision, Reason, State, rows_label};
use super::options::TuneOptions;
use super::trial::Failure;

const ADVICE: &str = "`paceline check` shows all kernels, and --device cpu works";

pub struct Tuning {
    pub decisions: Vec<Decision>,
    pub(super) device: String,
    /// Of a kernel that has no alternative.
    pub(super) fixed: Option<Failure>,
    pub(super) cache_file: Option<PathBuf>,
}

/// A candidate that failed somewhere.
pub struct Dropped<'a> {
    pub operation: Operation,
    pub name: &'static str,
    decision: &'a Decision,
    failure: &'a Failure,
}

impl fmt::Display for Dropped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { operation, name, decision, failure } = self;
        write!(out, "the candidate {operation}={name} is dropped")?;
        if !failure.is_grave() {
            write!(out, " for calls such as {}, {}", decision.problem, decision.rows_label())?;
        }
        let despite = if decision.forced == Some(name) { " despite --backend" } else { "" };
        write!(out, "{despite}, since it {failure}")
    }
}

impl Tuning {
    /// Fails unless every call of the model has a kernel that works.
    pub fn ensure_usable(&self) -> Result<()> {
        let device = &self.device;
        if let Some(failure) = &self.fixed {
            bail!("on {device}, a kernel that has no alternative {failure}; {ADVICE}");
        }
        let Some(decision) = self.decisions.iter().find(|decision| decision.chosen().is_none()) else { return Ok(()) };
        let operation = decision.operation();
        let failures = decision.contenders().filter_map(|(_, of)| Some(format!("{} {}", of.name, of.failure()?)));
        let failures = failures.collect::<Vec<_>>().join("; ");
        bail!("no candidate for {operation} works on {device} ({}): {failures}; {ADVICE}", decision.problem)
    }

    /// A call that has no choice here runs the plain candidate.
    pub fn backends(&self) -> Backends {
        let selection = |decision: &Decision| {
            let (name, _) = decision.chosen()?;
            Some(Selection { shape: decision.problem.shape, rows: decision.rows, candidate: name.into() })
        };
        let selected = self.decisions.iter().filter_map(selection).collect();
        Backends { forced: Vec::new(), selected, dropped: all_but_plain() }
    }

    /// Each once.
    pub fn dropped(&self) -> Vec<Dropped<'_>> {
        let mut all: Vec<Dropped> = Vec::new();
        for decision in &self.decisions {
            let operation = decision.operation();
            for candidate in &decision.candidates {
                let is_new = !all.iter().any(|other| (other.operation, other.name) == (operation, candidate.name));
                if let Some(failure) = candidate.failure().filter(|_| is_new) {
                    all.push(Dropped { operation, name: candidate.name, decision, failure });
                }
            }
        }
        all
    }

    /// Whether a kernel hangs that even the plain candidates need.
    pub fn plain_hangs(&self) -> bool {
        let hangs = |dropped: &Dropped| dropped.name == PLAIN && *dropped.failure == Failure::Hung;
        self.fixed == Some(Failure::Hung) || self.dropped().iter().any(hangs)
    }

    pub fn log(&self, options: &TuneOptions) {
        let again = if self.cache_file.is_some() { " (--retune tries it again)" } else { "" };
        for dropped in self.dropped() {
            tracing::warn!("{dropped}{again}");
        }
        for buckets in self.decisions.chunk_by(|a, b| a.problem == b.problem) {
            let runs = buckets.chunk_by(|a, b| a.chosen() == b.chosen()).filter_map(|run| {
                let (name, reason) = run[0].chosen()?;
                Some(format!("{name} for {} ({reason})", rows_label(run[0].rows, run[run.len() - 1].rows)))
            });
            tracing::info!(
                "{}, {}: {}",
                buckets[0].operation(),
                buckets[0].problem,
                runs.collect::<Vec<_>>().join(", ")
            );
        }
        self.warn_of_lack_of_time();
        for operation in Operation::ALL {
            let is_used = |decision: &Decision| decision.operation() == operation && decision.forced.is_some();
            if let Some(name) = options.forced_for(operation).filter(|_| !self.decisions.iter().any(is_used)) {
                let device = &self.device;
                tracing::warn!(
                    "--backend {operation}={name} has no effect: this model has no call that it supports on {device}"
                );
            }
        }
    }

    fn warn_of_lack_of_time(&self) {
        let is_unchecked = |decision: &&Decision| decision.chosen() == Some((PLAIN, Reason::Unchecked));
        let candidates = self.decisions.iter().flat_map(|decision| &decision.candidates);
        let skipped = candidates.filter(|of| of.name != PLAIN && matches!(of.state, State::Skipped | State::Untimed));
        match (self.decisions.iter().filter(is_unchecked).count(), skipped.count()) {
            (0, 0) => {}
            (0, skipped) => tracing::warn!(
                "time ran out before {skipped} timings, so a faster kernel may be missed; --retune starts over"
            ),
            (unchecked, _) => tracing::warn!(
                "time ran out, so {unchecked} choices are the plain kernel, which is slow; the next start goes on from here"
            ),
        }
    }
}
