//! The scheduler, which owns the components and calls them in order.

mod arrival;
mod commit;
mod ending;
mod snapshot;

use std::time::Duration;

use paceline_core::{CacheShape, Input, RequestId, SequenceId, Step, TokenId};

pub use self::commit::RowResult;
pub use self::snapshot::{BadSnapshot, Snapshot};
use crate::admission::{Admission, HeldBack};
use crate::batch::{Rows, RunningBatch};
use crate::cache::CacheManager;
use crate::config::{Config, Pace};
use crate::cost::CostModel;
use crate::pipeline::Pipeline;
use crate::record::{Event, Recorder, Timeline};
use crate::request::TenantLimits;
use crate::sequences::{Sequence, Sequences, TenantLoad};
use crate::speculator::Speculator;
use crate::targets::{Margins, Pacer, Promises};

pub struct Scheduler {
    config: Config,
    sequences: Sequences,
    cache: CacheManager,
    costs: CostModel,
    promises: Promises,
    margins: Margins,
    speculator: Option<Speculator>,
    pipeline: Pipeline,
    recorder: Recorder,
    held_back: Option<HeldBack>,
}

/// The state of the queue. Each choice of a request counts, since each takes a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Those of the waiting that only their tenant's `max_running` holds back.
    pub limited: usize,
    pub oldest_wait: Duration,
    /// The share of the KV pool that sequences hold.
    pub kv_usage: f64,
    /// Why the head of the queue was not admitted when it was last tried.
    pub held_back: Option<HeldBack>,
}

impl Scheduler {
    pub fn new(config: Config, cache: CacheShape, costs: CostModel) -> Self {
        let config = Config { max_running: config.max_running.min(config.step_tokens), ..config };
        Self {
            config,
            sequences: Sequences::new(config),
            cache: CacheManager::new(cache, &config),
            costs,
            promises: Promises::new(config.pace.ttft),
            margins: Margins::default(),
            speculator: config.speculation.map(|settings| Speculator::new(settings, config.step_tokens)),
            pipeline: Pipeline::default(),
            recorder: Recorder::default(),
            held_back: None,
        }
    }

    /// The next step; `None` if there is no work, or none until the step in flight is committed.
    pub fn schedule(&mut self, now: Duration) -> Option<Step> {
        assert!(!self.pipeline.is_full(), "two steps are in flight already");
        self.check_promises(now);
        let running = self.sequences.running_count();
        let pacer = Pacer::new(&self.config, &self.costs, self.cache.shape(), &self.margins, running);
        let admission = Admission::new(&self.config, &self.cache, pacer);
        self.cache.prepare_step(now, pacer.restoring_pays());

        let mut batch = RunningBatch {
            sequences: &mut self.sequences,
            cache: &mut self.cache,
            recorder: &mut self.recorder,
            can_preempt: self.pipeline.is_empty(),
            now,
        };
        batch.stop_paused().ok()?;
        batch.grow().ok()?;
        self.held_back = None;
        self.held_back = admission.admit(&mut batch, now).ok()?;
        // The runner waits for an image's work, so such a step is timed and run alone.
        if !self.pipeline.is_empty()
            && (self.pipeline.has_encoding() || batch.sequences.has_images() && batch.has_encoding())
        {
            return None;
        }
        if let Some(speculator) = &mut self.speculator
            && !speculator.assign_drafts(&mut batch, &self.pipeline, &pacer)
        {
            return None;
        }
        let Rows { rows, is_paced } = batch.rows(self.config.step_tokens, &pacer, &self.promises);
        self.recorder.held_back(self.held_back, is_paced.then_some(HeldBack::Pace), now);
        for (request, stage) in self.sequences.take_moves() {
            self.recorder.moved(request, stage, now);
        }
        if rows.is_empty() {
            if self.pipeline.is_empty() {
                self.pipeline.note_idle();
            }
            return None;
        }

        let may_be_first = rows.iter().filter(|row| !matches!(row.input, Input::LastSampled));
        may_be_first.for_each(|row| self.recorder.scheduled(row.sequence.request, now));
        let (saves, restores) = self.cache.begin_step();
        let step = Step { rows, saves, restores };
        self.pipeline.push(&step, &self.sequences, self.cache.shape().groups, &mut self.costs, now);
        Some(step)
    }

    /// New targets hold from the next step on, also for the requests that have been accepted.
    pub fn set_pace(&mut self, pace: Pace) {
        self.config.pace = pace;
        self.sequences.reconfigure(self.config);
        self.promises.set_target(pace.ttft);
    }

    /// The requests that have been accepted stay.
    pub fn set_queue_limits(&mut self, max_queue: usize, max_in_flight: Option<usize>) {
        self.config = Config { max_queue, max_in_flight, ..self.config };
        self.sequences.reconfigure(self.config);
    }

    /// For the requests that the tenant has now. Those that are running go on.
    pub fn set_tenant_limits(&mut self, tenant: &str, limits: TenantLimits) {
        self.sequences.set_limits(tenant, limits);
    }

    /// Of the tenants that have a request, in no order.
    pub fn tenant_loads(&self) -> impl Iterator<Item = &TenantLoad> {
        self.sequences.limiter().loads()
    }

    /// Makes `request` count as an error, even if the last commit has ended it.
    pub fn mark_failed(&mut self, request: RequestId, now: Duration) {
        self.recorder.mark_failed(request, now);
    }

    /// For a request whose client does not read. It gives up its slots and blocks, and stays out of the queue until it
    /// is resumed. The steps in flight still give it their tokens.
    pub fn pause(&mut self, request: RequestId) {
        self.sequences.pause(request);
        self.promises.withdraw(request);
    }

    pub fn resume(&mut self, request: RequestId, now: Duration) {
        self.sequences.resume(request, now);
    }

    /// Takes back the sequence's draw in the only step in flight, so the commit must bring no token for it. The
    /// sequence keeps its slot but gets no row until [`Self::mask_is_ready`], and then computes its last input again.
    pub fn await_mask(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences.get_mut(id) else { return };
        if let Some(position) = self.pipeline.withdraw_draw(id) {
            sequence.withdraw_draw(position);
        }
        sequence.awaits_mask = true;
        sequence.was_interrupted = true;
    }

    pub fn mask_is_ready(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get_mut(id) {
            sequence.awaits_mask = false;
        }
    }

    /// Offers draft tokens for a sequence's next step to check.
    pub fn propose(&mut self, id: SequenceId, drafts: &[TokenId]) {
        let can_take = |sequence: &&mut Sequence| sequence.draws_in_flight == 0 && sequence.device_draft.is_none();
        if let Some(sequence) = self.sequences.get_mut(id).filter(can_take) {
            sequence.drafts = drafts[..drafts.len().min(sequence.room_for_drafts())].to_vec();
        }
    }

    pub fn load(&self, now: Duration) -> Load {
        let queue = self.sequences.queue();
        let limiter = self.sequences.limiter();
        let oldest = queue.waiting_since().into_iter().chain(limiter.waiting_since()).min();
        Load {
            running: self.sequences.running_count(),
            waiting: queue.len() + limiter.held_count(),
            limited: limiter.held_count(),
            held_back: self.held_back.filter(|_| queue.len() > 0),
            oldest_wait: oldest.map_or(Duration::ZERO, |since| now.saturating_sub(since)),
            kv_usage: self.cache.usage(),
        }
    }

    /// The share of the host memory for evicted blocks that is in use.
    pub fn offload_usage(&self) -> f64 {
        self.cache.offload_usage()
    }

    pub fn is_live(&self, sequence: SequenceId) -> bool {
        self.sequences.contains(sequence)
    }

    /// Those that have not ended.
    pub fn request_count(&self) -> usize {
        self.recorder.timelines().len()
    }

    pub fn paused_requests(&self) -> usize {
        self.sequences.paused_requests()
    }

    /// `None` once the request has ended; [`Event::Ended`] has its timeline then.
    pub fn timeline(&self, request: RequestId) -> Option<&Timeline> {
        self.recorder.timelines().get(&request)
    }

    pub fn timelines(&self) -> impl Iterator<Item = (RequestId, &Timeline)> {
        self.recorder.timelines().iter().map(|(&id, timeline)| (id, timeline))
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.recorder.take_events()
    }

    fn check_promises(&mut self, now: Duration) {
        while let Some(request) = self.promises.pop_broken(now) {
            // Where others may be refused, a request that was accepted keeps its place even when it is late.
            if !self.config.pace.reject {
                self.sequences.mark_late(request);
            }
        }
        if !self.config.pace.reject && self.sequences.has_rivals() {
            // Here nothing keeps a flood's later requests from delaying one that was forecast to be in time.
            for request in self.promises.urgent(now) {
                if let Some(right_of_way) = self.sequences.claim_right_of_way(request) {
                    self.sequences.grant(request, right_of_way);
                }
            }
        }
    }
}
