//! The scheduler, which owns the components and calls them in order.

mod arrival;
mod commit;
mod snapshot;

use std::time::Duration;

use paceline_core::{CacheShape, EndReason, RequestId, SequenceId, Step, TokenId, TokenMask};

pub use self::commit::RowResult;
pub use self::snapshot::{BadSnapshot, Snapshot};
use crate::admission::{Admission, HeldBack};
use crate::batch::RunningBatch;
use crate::cache::CacheManager;
use crate::config::Config;
use crate::cost::CostModel;
use crate::pipeline::Pipeline;
use crate::record::{Event, Recorder, Timeline};
use crate::sequences::Sequences;
use crate::speculator::Speculator;
use crate::targets::Promises;

pub struct Scheduler {
    config: Config,
    sequences: Sequences,
    cache: CacheManager,
    costs: CostModel,
    promises: Promises,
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
            speculator: config.speculation.map(|settings| Speculator::new(settings, config.step_tokens)),
            pipeline: Pipeline::default(),
            recorder: Recorder::default(),
            held_back: None,
        }
    }

    /// The next step; `None` if there is no work, or none until the step in flight is committed.
    pub fn schedule(&mut self, now: Duration) -> Option<Step> {
        assert!(!self.pipeline.is_full(), "two steps are in flight already");
        while let Some(request) = self.promises.pop_broken(now) {
            // Where others may be refused, a request that was accepted keeps its place even when it is late.
            if !self.config.pace.reject {
                self.sequences.mark_late(request);
            }
        }
        let admission = Admission::new(&self.config, &self.costs, &self.cache);
        let pacer = admission.pacer;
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
        if let Some(speculator) = &mut self.speculator
            && !speculator.assign_drafts(batch.sequences, &self.pipeline, &pacer)
        {
            return None;
        }
        let rows = batch.rows(self.config.step_tokens, &pacer, &self.promises);
        if rows.is_empty() {
            if self.pipeline.is_empty() {
                self.pipeline.note_idle();
            }
            return None;
        }

        rows.iter().for_each(|row| self.recorder.scheduled(row.sequence.request, now));
        let (saves, restores) = self.cache.begin_step();
        let step = Step { rows, saves, restores };
        self.pipeline.push(&step, &self.sequences, self.cache.shape().groups, &mut self.costs, now);
        Some(step)
    }

    /// Ends what is left of a request, wherever it is. One that has ended is left alone.
    pub fn abort(&mut self, request: RequestId, reason: EndReason, now: Duration) {
        for id in self.sequences.of_request(request).collect::<Vec<_>>() {
            self.end(id, reason, now);
        }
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
    }

    pub fn mask_is_ready(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get_mut(id) {
            sequence.awaits_mask = false;
        }
    }

    /// Says which rows of a step had a mask. Such a row yields one token, so its sequence gets no drafts next.
    pub fn note_masks(&mut self, rows: &[SequenceId], masks: &[Option<TokenMask>]) {
        for (&id, mask) in rows.iter().zip(masks).filter(|_| self.speculator.is_some()) {
            if let Some(sequence) = self.sequences.get_mut(id) {
                sequence.masked = mask.is_some();
            }
        }
    }

    /// Offers draft tokens for a sequence's next step to check.
    pub fn propose(&mut self, id: SequenceId, drafts: &[TokenId]) {
        if let Some(sequence) = self.sequences.get_mut(id).filter(|sequence| sequence.draws_in_flight == 0) {
            sequence.drafts = drafts[..drafts.len().min(sequence.room_for_drafts())].to_vec();
        }
    }

    pub fn load(&self, now: Duration) -> Load {
        let queue = self.sequences.queue();
        let oldest = queue.waiting_since();
        Load {
            running: self.sequences.running_count(),
            waiting: queue.len(),
            held_back: self.held_back.filter(|_| oldest.is_some()),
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

    fn end(&mut self, id: SequenceId, reason: EndReason, now: Duration) {
        let Some(mut sequence) = self.sequences.end(id, reason) else { return };
        self.cache.finish(&mut sequence.context, reason, now);
        if self.sequences.running_count() == 0 {
            self.pipeline.note_idle();
        }
        if let Some(report) = sequence.take_prompt_report() {
            self.recorder.prompt_ended(id.request, report);
        }
        self.recorder.choice_ended(id.request, reason, now);
        if !self.sequences.has_request(id.request) {
            self.promises.withdraw(id.request);
            self.recorder.close(id.request, self.config.pace);
        }
    }
}
