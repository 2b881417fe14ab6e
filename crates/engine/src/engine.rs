//! The handle that request handlers hold.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use paceline_core::{GpuSensors, Output, Runner, SequenceId};
use paceline_scheduler::{Config, CostModel, Load, Refusal, Request, Scheduler};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::backlog::Backlog;
use crate::choice::{Choice, MakeOutput};
use crate::courier::{Courier, Mail};
use crate::handles::{Preparing, Updates};
use crate::metrics::{Metrics, Readings};
use crate::observer::Observer;
use crate::state::{Shared, State};
use crate::stats::{Live, Setup, Snapshot};
use crate::{ExplainedRequest, Failure, Identity, Stats, step_loop};

const DROP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Options {
    pub scheduler: Config,
    /// What the warm-up has learnt.
    pub costs: CostModel,
    pub hourly_cost: Option<f64>,
    pub request_log: Option<PathBuf>,
    pub identity: Identity,
    /// Also export the metrics under vLLM's names.
    pub vllm_metrics: bool,
    pub gpu_sensors: Option<GpuSensors>,
    /// A step that takes longer than this stops the engine, at the next [`Engine::check`].
    pub hung_after: Duration,
}

/// Dropping it stops the engine's thread after the step that is running. Nothing waits for that, since it may hang.
pub struct Engine {
    shared: Arc<Shared>,
    hung_after: Duration,
    setup: Setup,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl Engine {
    /// Updates are handed out on `runtime`, which should be the one that reads them.
    pub fn start(mut runner: Box<dyn Runner>, options: &Options, runtime: &Handle) -> std::io::Result<Self> {
        let cache = runner.cache_shape();
        let scheduler = Scheduler::new(options.scheduler, cache, options.costs.clone());
        let (identity, pace) = (options.identity.clone(), options.scheduler.pace);
        let setup = Setup {
            identity,
            pace,
            cache,
            speculation: options.scheduler.speculation,
            hourly_cost: options.hourly_cost,
        };
        let metrics = Arc::new(Metrics::new(&setup, options.vllm_metrics, options.gpu_sensors.clone()));
        let observer = Observer::new(options, Arc::clone(&metrics))?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                scheduler,
                observer,
                choices: Default::default(),
                late_masks: Vec::new(),
                courier: Courier::start(runtime),
                draining: false,
                stopped: None,
                busy_since: None,
            }),
            work: Condvar::new(),
            metrics,
            preparing: AtomicUsize::new(0),
            epoch: Instant::now(),
        });
        let for_thread = Arc::clone(&shared);
        thread::Builder::new().name("engine".into()).spawn(move || step_loop::run(&for_thread, &mut *runner))?;
        Ok(Self { shared, hung_after: options.hung_after, setup })
    }

    /// For a request that reached the server at `arrived`.
    pub fn preparing(&self, arrived: Instant) -> Preparing {
        Preparing::new(&self.shared, arrived)
    }

    /// Queues a request that reached the server at `arrived`. `output` makes each choice's [`Output`].
    pub fn submit(
        &self,
        request: &Request,
        arrived: Instant,
        output: impl Fn(usize) -> Box<dyn Output> + Send + Sync + 'static,
    ) -> Result<Updates, SubmitError> {
        let output: MakeOutput = Arc::new(output);
        let backlog = Arc::new(Backlog::new(self.shared.metrics.clients.unsent_bytes.clone()));
        let choices: Vec<_> = (0..request.choices()).map(|number| Choice::new(&output, number, &backlog)).collect();
        let (sender, receiver) = mpsc::unbounded_channel();

        let mut state = self.shared.state.lock();
        state.accepts()?;
        let preparing = arrived.elapsed();
        let added = state.scheduler.add(request, arrived.saturating_duration_since(self.shared.epoch));
        let id = added.inspect_err(|refusal| state.observer.record_refusal(refusal, self.shared.now()))?;
        state.scheduler.note_preparing(id, preparing);
        for (number, choice) in choices.into_iter().enumerate() {
            state.choices.insert(SequenceId { request: id, choice: number }, choice);
        }
        state.courier.send(Mail::Open(id, sender));
        state.note_load(self.shared.now());
        self.shared.work.notify_one();
        // Or else a burst of arrivals could keep the lock from the engine's thread.
        MutexGuard::unlock_fair(state);
        Ok(Updates { receiver, request: id, backlog, shared: Arc::clone(&self.shared) })
    }

    /// Counts a request that never entered the queue.
    pub fn count_rejection(&self) {
        self.shared.metrics.count_rejection();
    }

    /// In dollars.
    pub fn hourly_cost(&self) -> Option<f64> {
        self.setup.hourly_cost
    }

    pub fn load(&self) -> Load {
        self.shared.state.lock().scheduler.load(self.shared.now())
    }

    /// In Prometheus' text format.
    pub fn metrics(&self) -> String {
        self.shared.metrics.render(|| {
            let (state, uptime) = (self.shared.state.lock(), self.shared.now());
            let clients = &self.shared.metrics.clients;
            clients.preparing.set(self.shared.preparing.load(Relaxed) as f64);
            clients.paused.set(state.scheduler.paused_requests() as f64);
            Readings { load: state.scheduler.load(uptime), offload_usage: state.scheduler.offload_usage(), uptime }
        })
    }

    /// The last `window`, which is at most [`LONGEST_WINDOW`](crate::LONGEST_WINDOW).
    pub fn stats(&self, window: Duration) -> Stats {
        let mut state = self.shared.state.lock();
        let now = self.shared.now();
        let load = state.scheduler.load(now);
        state.observer.history.note_load(load, now);
        let snapshot = Snapshot {
            window: state.observer.history.window(window, now),
            load,
            offload_usage: state.scheduler.offload_usage(),
            live: Live::new(state.live_requests(), &self.setup.pace, window, now),
            step_so_far: state.busy_since.map_or(Duration::ZERO, |since| now.saturating_sub(since)),
            recent: state.observer.recent.newest_first().cloned().collect(),
            slowest: state.observer.recent.slowest.since(now.saturating_sub(window).as_secs()),
            preparing: self.shared.preparing.load(Relaxed),
            closed: state.accepts().err(),
            scheduler: state.scheduler.snapshot(),
        };
        drop(state);
        Stats::new(&snapshot, &self.setup)
    }

    /// One of the requests that ended last or were slowest, by the id of its reply.
    pub fn recent_request(&self, id: &str) -> Option<ExplainedRequest> {
        let state = self.shared.state.lock();
        let record = Arc::clone(state.observer.recent.find(id)?);
        let delays = state.observer.history.delays.during(record.timeline());
        drop(state);
        Some(ExplainedRequest::new(&record, &delays, &self.setup.pace))
    }

    /// `Err` says why the engine takes no requests.
    pub fn health(&self) -> Result<(), Failure> {
        self.shared.state.lock().accepts()
    }

    /// Stops an engine that hangs. `Err` says why it has stopped; `Ok` is the number of requests that are not over.
    pub fn check(&self) -> Result<usize, Failure> {
        let hung = || Failure::EngineStopped(format!("a step has taken over {:?} (--step-timeout)", self.hung_after));
        // If the engine hangs with the lock, no one can be told.
        let state = self.shared.state.try_lock_for(self.hung_after).ok_or_else(hung)?;
        let busy = state.busy_since.map(|since| self.shared.now().saturating_sub(since));
        match &state.stopped {
            Some(failure) => Err(failure.clone()),
            None if busy.is_some_and(|busy| busy > self.hung_after) => {
                drop(state);
                self.shared.stop(hung());
                Err(hung())
            }
            None => Ok(state.scheduler.request_count()),
        }
    }

    /// Opens the request log's path anew, since its file may have been moved away.
    pub fn reopen_log(&self) {
        if let Some(log) = &self.shared.state.lock().observer.log {
            log.reopen();
        }
    }

    /// Refuses new requests, and lets the others finish.
    pub fn drain(&self) {
        self.shared.state.lock().draining = true;
    }

    /// Fails the requests that are left, and waits up to `patience` for the request log to be written.
    pub fn shut_down(&self, patience: Duration) {
        let Some(mut state) = self.shared.state.try_lock_for(patience) else { return };
        if state.stopped.is_none() {
            MutexGuard::unlocked(&mut state, || self.shared.stop(Failure::ShuttingDown));
        }
        let log = state.observer.log.take();
        drop(state);
        log.into_iter().for_each(|log| log.close(patience));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down(DROP_PATIENCE);
    }
}
