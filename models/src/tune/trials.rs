//! Answers the search's trials from the cache, or runs them while there is time.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use paceline_kernels::{Processor, Setup};

use super::cache::Cache;
use super::child::Child;
use super::options::TuneOptions;
use super::search::{Priority, TrialSource};
use super::trial::{Failure, Outcome, Request, Trial, TrialSetup};
use super::worker::Worker;

/// It leaves some of a minute for the check that cannot be left out, and for ending the child.
const BUDGET: Duration = Duration::from_secs(52);
const PROGRESS_EVERY: Duration = Duration::from_secs(3);

pub struct Trials<'a> {
    processor: &'a Processor,
    options: &'a TuneOptions,
    ordinal: usize,
    setup: TrialSetup,
    cache: Cache,
    runner: Option<Runner>,
    start: Instant,
    last_progress: Instant,
    answered: usize,
    run: usize,
    /// Whether time ran out before every call had a candidate that works.
    is_incomplete: bool,
}

enum Runner {
    Child(Child),
    /// Where no second process can open the GPU.
    Here(Box<Worker>),
}

impl<'a> Trials<'a> {
    pub fn new(processor: &'a Processor, setup: Setup, options: &'a TuneOptions) -> Result<Self> {
        let gpu = processor.gpu().context("only a GPU has candidates")?;
        // CUDA tells only its own version, which many releases of the driver share.
        let release = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        let device = format!("{} {release}", gpu.identity());
        Ok(Self {
            processor,
            options,
            ordinal: gpu.ordinal(),
            setup: TrialSetup::new(setup),
            cache: Cache::open(options.cache_dir.as_deref(), device.trim_end(), options.retune),
            runner: None,
            start: Instant::now(),
            last_progress: Instant::now(),
            answered: 0,
            run: 0,
            is_incomplete: false,
        })
    }

    /// Ends the child, which frees its GPU memory. Returns the cache's file if it holds the outcomes. Failures that
    /// leave the model no way to run are not kept, so that no passing trouble can stop every later start.
    pub fn finish(self, is_hopeless: bool) -> Option<PathBuf> {
        drop(self.runner);
        let file = self.cache.save(|outcome| match outcome {
            Outcome::Failed(Failure::Interrupted(_)) => false,
            Outcome::Failed(_) => !is_hopeless,
            Outcome::Skipped => !self.is_incomplete,
            _ => true,
        });
        let elapsed = self.start.elapsed();
        match (self.run, &file) {
            (0, Some(file)) => tracing::info!("took the choice of kernels from {} in {elapsed:.1?}", file.display()),
            (run, Some(file)) => {
                tracing::info!("ran {run} trials in {elapsed:.1?}, and kept them in {}", file.display())
            }
            (run, None) => tracing::info!("ran {run} trials in {elapsed:.1?}"),
        }
        file
    }

    fn show_progress(&mut self, left: usize) {
        if self.run == 0 {
            let work = if self.options.autotune { "checking and timing" } else { "checking" };
            let limit = if self.options.has_time_limit { ", once, for at most 60 s" } else { "" };
            tracing::info!("{work} kernels on {}{limit}", self.processor);
        } else if self.last_progress.elapsed() > PROGRESS_EVERY {
            let percent = 100 * self.answered / (self.answered + left.max(1));
            tracing::info!("trying kernels: {percent}% after {:.0?}", self.start.elapsed());
            self.last_progress = Instant::now();
        }
    }

    fn request(&self, trial: Option<&Trial>) -> Request {
        Request { ordinal: self.ordinal, setup: self.setup.clone(), trial: trial.cloned() }
    }

    /// `None` if `deadline` came first.
    fn start_runner(&self, deadline: Option<Instant>) -> Result<Option<Runner>> {
        let opened = Child::spawn(&self.options.worker_arguments).and_then(|mut child| {
            match child.ask(&self.request(None), deadline) {
                Outcome::Failed(failure) => bail!("it {failure}"),
                Outcome::Skipped => Ok(None),
                _ => Ok(Some(Runner::Child(child))),
            }
        });
        opened.or_else(|error| {
            tracing::warn!(
                "no child process can use the GPU ({error:#}), as in exclusive-process mode, so kernels are tried in \
                 this one, and one that faults or hangs stops this start"
            );
            Ok(Some(Runner::Here(Box::new(Worker::new(self.processor, &self.setup)?))))
        })
    }

    fn run(&mut self, trial: &Trial, deadline: Option<Instant>) -> Result<Outcome> {
        if self.runner.is_none() {
            self.runner = self.start_runner(deadline)?;
        }
        let request = self.request(Some(trial));
        let outcome = match &mut self.runner {
            None => return Ok(Outcome::Skipped),
            Some(Runner::Here(worker)) => worker.run(trial),
            Some(Runner::Child(child)) => child.ask(&request, deadline),
        };
        match (&mut self.runner, &outcome) {
            (_, Outcome::Passed | Outcome::Seconds(_) | Outcome::Failed(Failure::Refused(_))) => {}
            (Some(Runner::Here(_)), Outcome::Failed(Failure::Faulted(_))) => {}
            (Some(Runner::Here(worker)), _) => **worker = Worker::new(self.processor, &self.setup)?,
            (runner, _) => *runner = None,
        }
        Ok(outcome)
    }
}

impl TrialSource for Trials<'_> {
    fn outcome(&mut self, trial: &Trial, priority: Priority, left: usize) -> Result<Outcome> {
        self.answered += 1;
        let key = trial.key(&self.setup);
        if let Some(outcome) =
            self.cache.get(&key).filter(|&outcome| priority == Priority::Faster || *outcome != Outcome::Skipped)
        {
            return Ok(outcome.clone());
        }
        let deadline = (self.options.has_time_limit && priority != Priority::Required).then_some(self.start + BUDGET);
        let mut outcome = Outcome::Skipped;
        if deadline.is_none_or(|deadline| Instant::now() < deadline) {
            self.show_progress(left);
            self.run += 1;
            outcome = self.run(trial, deadline)?;
            if let Outcome::Failed(failure @ Failure::Interrupted(_)) = &outcome {
                tracing::warn!("{trial} {failure}; trying once more");
                outcome = self.run(trial, deadline)?;
            }
        }
        self.is_incomplete |= outcome == Outcome::Skipped && priority == Priority::FirstWorking;
        self.cache.insert(key, outcome.clone());
        if let (Some(Runner::Here(_)), Outcome::Failed(failure @ Failure::Faulted(_))) = (&self.runner, &outcome) {
            bail!("{trial} {failure}; this process cannot use the GPU after that, but the next start will avoid it");
        }
        Ok(outcome)
    }
}
