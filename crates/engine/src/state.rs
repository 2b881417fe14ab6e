//! What the engine's thread shares with request handlers. The lock on it is never held during a step,
//! so that arrivals, cancellations and scrapes take effect at once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use ahash::HashMap;
use paceline_core::{EndReason, RequestId, SequenceId, StepOutput, TokenMask};
use paceline_scheduler::{Event, HotMap, RowResult, Scheduler, Timeline, TokenTime};
use parking_lot::{Condvar, Mutex};

use crate::choice::Choice;
use crate::dispatcher::{Command, Delivery, Dispatcher};
use crate::metrics::Metrics;
use crate::observer::Observer;
use crate::{Failure, Update};

/// Reading the load walks the queue, so with more requests than this it is sampled once per `LOAD_INTERVAL`.
const MANY_REQUESTS: usize = 256;
const LOAD_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    pub state: Mutex<State>,
    /// Wakes the engine's thread for a new request, or to stop.
    pub work: Condvar,
    pub metrics: Arc<Metrics>,
    /// The requests that have arrived, and have been neither queued nor answered.
    pub preparing: AtomicUsize,
    /// The scheduler's time zero.
    pub epoch: Instant,
}

/// Is called under the engine's lock with the timeline of a request that has ended, however it has.
pub type Watcher = Box<dyn FnOnce(&Timeline) + Send>;

pub struct State {
    pub scheduler: Scheduler,
    pub observer: Observer,
    /// One for each live sequence.
    pub choices: HotMap<SequenceId, Choice>,
    pub watchers: HashMap<RequestId, Watcher>,
    /// Sequences that skip steps until their grammar's mask is ready.
    pub late_masks: Vec<(SequenceId, TokenMask)>,
    pub dispatcher: Dispatcher,
    /// While draining, accepted requests finish and new ones are refused.
    pub draining: bool,
    /// Why the engine takes no more steps.
    pub stopped: Option<Failure>,
    /// When the engine's thread last came for work or ended a step; `None` while it sleeps.
    pub busy_since: Option<Duration>,
}

impl Shared {
    pub fn now(&self) -> Duration {
        self.clock_at(Instant::now())
    }

    /// The scheduler's clock ticks in whole microseconds, the unit that reports round to. A reported time is therefore
    /// exactly the sum of its reported parts.
    pub fn clock_at(&self, instant: Instant) -> Duration {
        let elapsed = instant.saturating_duration_since(self.epoch);
        Duration::new(elapsed.as_secs(), elapsed.subsec_micros() * 1000)
    }

    pub fn cancel(&self, request: RequestId) {
        let mut state = self.state.lock();
        if state.stopped.is_none()
            && let Some(choices) = state.scheduler.timeline(request).map(|timeline| timeline.choices.len())
        {
            (0..choices).for_each(|choice| _ = state.choices.remove(&SequenceId { request, choice }));
            state.dispatcher.send(Command::Close(request));
            state.scheduler.abort(request, EndReason::Cancelled, self.now());
            state.record_events(self.now());
        }
    }

    /// Resumes a paused request whose client has caught up. It does nothing to a request that is not paused.
    pub fn resume(&self, request: RequestId) {
        let mut state = self.state.lock();
        if state.stopped.is_none() {
            state.scheduler.resume(request, self.now());
            self.work.notify_one();
        }
    }

    /// Fails every request, now and later. Only the first failure is kept.
    pub fn stop(&self, failure: Failure) {
        let mut state = self.state.lock();
        let failure = state.stopped.get_or_insert(failure).clone();
        // Clients first, since a panic may have left the scheduler broken.
        state.dispatcher.send(Command::FailAll(failure));
        state.choices = HotMap::default();
        self.work.notify_one();
        state.scheduler.fail(self.now());
        state.record_events(self.now());
    }
}

impl State {
    pub fn accepts(&self) -> Result<(), Failure> {
        self.stopped.clone().or(self.draining.then_some(Failure::ShuttingDown)).map_or(Ok(()), Err)
    }

    pub fn masks(&mut self, rows: &[SequenceId]) -> Vec<Option<TokenMask>> {
        rows.iter().map(|&id| self.choices.warm(id)?.mask()).collect()
    }

    /// Discards the token of a row whose `mask` was not ready in time, and holds its sequence back until it is.
    pub fn sit_out(&mut self, id: SequenceId, mask: TokenMask) {
        if let Some(choice) = self.choices.get_mut(&id) {
            choice.sits_out = true;
            self.scheduler.await_mask(id);
            self.late_masks.push((id, mask));
        }
    }

    /// Resumes the sequences whose masks are now ready.
    pub fn check_late_masks(&mut self) {
        for (id, _) in self.late_masks.extract_if(.., |(_, mask)| mask.is_ready()) {
            self.scheduler.mask_is_ready(id);
        }
    }

    /// Commits a step that ended at `now`. Metrics are recorded first, so that a client that has its
    /// reply finds it counted.
    pub fn complete(&mut self, rows: &[SequenceId], outputs: StepOutput, now: Duration) {
        self.busy_since = Some(now);
        self.choices.hot().for_each(Choice::prefetch_parts);
        let mut deliveries: Vec<Delivery> = Vec::with_capacity(rows.len());
        let mut results = Vec::with_capacity(rows.len());
        for (&id, output) in rows.iter().zip(outputs) {
            let update = Update { choice: id.choice, ..Update::default() };
            let update = &mut deliveries.push_mut(Delivery { request: id.request, update, failure: None }).update;
            if let Some(choice) = self.choices.get_mut(&id) {
                choice.read(output, update);
                // The backlog holds only earlier steps' updates, so a single large update does not cause a pause.
                if choice.backlog.is_full() {
                    self.scheduler.pause(id.request);
                }
            }
            results.push(RowResult {
                tokens: update.tokens.iter().map(|sampled| sampled.token).collect(),
                reasoning_tokens: update.delta.unseen_tokens,
                end: update.end,
            });
        }
        for (delivery, end) in deliveries.iter_mut().zip(self.scheduler.commit(&results, now)) {
            delivery.update.end = end;
            if end.is_some() {
                self.end_choice(delivery, now);
            }
        }
        for (request, timeline) in self.record_events(now) {
            let last = deliveries.iter_mut().rfind(|row| row.request == request && row.update.end.is_some());
            last.expect("a row that ended the request").update.timeline = Some(timeline);
        }
        deliveries.retain(Delivery::has_content);
        let bytes: usize = deliveries.iter_mut().map(|delivery| self.finish(delivery)).sum();
        self.observer.count_unsent(bytes);
        if !deliveries.is_empty() {
            self.dispatcher.send(Command::Deliver(deliveries));
        }
    }

    /// Returns the requests that have ended.
    pub fn record_events(&mut self, now: Duration) -> Vec<(RequestId, Box<Timeline>)> {
        let events = self.scheduler.take_events();
        self.observer.record(&events, now);
        self.note_load(now);
        let ended = |event| match event {
            Event::Ended { request, timeline } => Some((request, timeline)),
            _ => None,
        };
        let ended: Vec<_> = events.into_iter().filter_map(ended).collect();
        for (request, timeline) in &ended {
            self.watchers.remove(request).into_iter().for_each(|watcher| watcher(timeline));
        }
        ended
    }

    pub fn note_load(&mut self, now: Duration) {
        let (_, noted_at) = self.observer.history.noted_load();
        if self.scheduler.request_count() <= MANY_REQUESTS || now >= noted_at + LOAD_INTERVAL {
            self.observer.history.note_load(self.scheduler.load(now), now);
        }
    }

    /// Each unfinished request, with the token times of one of its unfinished choices.
    pub fn live_requests(&self) -> impl Iterator<Item = (&Timeline, &[TokenTime])> {
        self.scheduler.timelines().filter_map(|(request, timeline)| {
            let choice =
                (0..timeline.choices.len()).find(|&choice| self.scheduler.is_live(SequenceId { request, choice }))?;
            Some((timeline, timeline.choices[choice].as_slice()))
        })
    }

    /// Gives a row's update the rest of its text, or its failure, once the commit has ended its sequence.
    fn end_choice(&mut self, Delivery { request, update, failure }: &mut Delivery, now: Duration) {
        let id = SequenceId { request: *request, choice: update.choice };
        let choice = self.choices.get_mut(&id).expect("the choice of a row that was live");
        *failure = choice.finish(update).map(Box::new);
        if failure.is_some() {
            self.scheduler.mark_failed(*request, now);
        }
    }

    /// Adds what is known only after the commit. Returns what the update adds to its request's backlog.
    fn finish(&mut self, Delivery { request, update, .. }: &mut Delivery) -> usize {
        let id = SequenceId { request: *request, choice: update.choice };
        let choice = self.choices.get_mut(&id).expect("the choice of a row that was live");
        update.prompt_scores = std::mem::take(&mut choice.prompt_scores);
        let bytes = choice.backlog.add(update);
        if update.end.is_some() {
            self.choices.remove(&id);
        }
        let timeline = update.timeline.as_deref().or_else(|| self.scheduler.timeline(*request));
        update.cached_tokens = timeline.map_or(0, |timeline| timeline.cached_tokens);
        bytes
    }
}
