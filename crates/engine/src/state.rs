//! What the engine's thread shares with request handlers. The lock on it is never held during a step,
//! so that arrivals, cancellations and scrapes take effect at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::HashMap;
use paceline_core::{EndReason, Output, RequestId, RowOutput, Scores, SequenceId, StepOutput, TokenMask};
use paceline_scheduler::{Event, RowResult, Scheduler, Timeline, TokenTime};
use parking_lot::{Condvar, Mutex};
use tokio::sync::mpsc::UnboundedSender;

use crate::metrics::Metrics;
use crate::observer::Observer;
use crate::{Failure, Update};

/// Reading the load walks the queue, so with more requests than this it is noted only now and then.
const MANY_REQUESTS: usize = 256;
const LOAD_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    pub state: Mutex<State>,
    /// Wakes the engine's thread for a new request, or to stop.
    pub work: Condvar,
    pub metrics: Arc<Metrics>,
    /// The scheduler's time zero.
    pub epoch: Instant,
}

pub struct State {
    pub scheduler: Scheduler,
    pub observer: Observer,
    pub clients: HashMap<RequestId, Client>,
    /// Requests that have been accepted go on, and no others are.
    pub draining: bool,
    /// Why the engine takes no more steps.
    pub stopped: Option<Failure>,
    /// When the engine's thread last came for work or ended a step; `None` while it sleeps.
    pub busy_since: Option<Duration>,
}

pub struct Client {
    /// Unbounded, so that a client that stops reading holds up no one. `max_tokens` bounds what piles up.
    pub sender: UnboundedSender<Result<Update, Failure>>,
    pub choices: Vec<Choice>,
}

pub struct Choice {
    pub output: Box<dyn Output>,
    /// Kept for the choice's first update.
    pub prompt_scores: Vec<Scores>,
}

impl Shared {
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub fn cancel(&self, request: RequestId) {
        let mut state = self.state.lock();
        if state.clients.remove(&request).is_some() {
            state.scheduler.abort(request, EndReason::Cancelled, self.now());
            state.record_events(self.now());
        }
    }

    /// Fails every request, now and later. The first failure is the one that counts.
    pub fn stop(&self, failure: Failure) {
        let mut state = self.state.lock();
        let failure = state.stopped.get_or_insert(failure).clone();
        // Clients first, since a panic may have left the scheduler broken.
        for (_, client) in state.clients.drain() {
            client.send(Err(failure.clone()));
        }
        self.work.notify_one();
        state.scheduler.fail(self.now());
        state.record_events(self.now());
    }
}

impl State {
    pub fn accepts(&self) -> Result<(), Failure> {
        self.stopped.clone().or(self.draining.then_some(Failure::ShuttingDown)).map_or(Ok(()), Err)
    }

    pub fn masks(&self, rows: &[SequenceId]) -> Vec<Option<TokenMask>> {
        rows.iter().map(|id| self.clients.get(&id.request)?.choices[id.choice].output.mask()).collect()
    }

    /// Commits a step that ended at `now`. Metrics are recorded first, so that a client that has its
    /// reply finds it counted.
    pub fn complete(&mut self, rows: &[SequenceId], outputs: StepOutput, now: Duration) {
        self.busy_since = Some(now);
        let mut updates: Vec<Update> =
            rows.iter().zip(outputs).map(|(&id, output)| self.read_row(id, output)).collect();
        let results: Vec<RowResult> = updates
            .iter()
            .map(|update| RowResult {
                tokens: update.tokens.iter().map(|sampled| sampled.token).collect(),
                reasoning_tokens: update.delta.unseen_tokens,
                end: update.end,
            })
            .collect();
        for (update, end) in updates.iter_mut().zip(self.scheduler.commit(&results, now)) {
            update.end = end;
        }
        for (request, timeline) in self.record_events(now) {
            let last =
                rows.iter().zip(&mut updates).rfind(|(id, update)| id.request == request && update.end.is_some());
            last.expect("a row that ended the request").1.timeline = Some(timeline);
        }
        for (id, update) in rows.iter().zip(updates) {
            if !update.tokens.is_empty() || update.end.is_some() {
                self.deliver(id.request, update);
            }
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
        events.into_iter().filter_map(ended).collect()
    }

    pub fn note_load(&mut self, now: Duration) {
        let (_, noted_at) = self.observer.history.noted_load();
        if self.clients.len() <= MANY_REQUESTS || now >= noted_at + LOAD_INTERVAL {
            self.observer.history.note_load(self.scheduler.load(now), now);
        }
    }

    /// Each request that has not ended, with the tokens of a choice of it that goes on.
    pub fn live_requests(&self) -> impl Iterator<Item = (&Timeline, &[TokenTime])> {
        self.clients.keys().filter_map(|&request| {
            let timeline = self.scheduler.timeline(request)?;
            let choice =
                (0..timeline.choices.len()).find(|&choice| self.scheduler.is_live(SequenceId { request, choice }))?;
            Some((timeline, timeline.choices[choice].as_slice()))
        })
    }

    /// Feeds a row's tokens to its output, up to the one that ends it.
    fn read_row(&mut self, id: SequenceId, row: RowOutput) -> Update {
        let mut update = Update { choice: id.choice, ..Update::default() };
        let Some(client) = self.clients.get_mut(&id.request).filter(|_| self.scheduler.is_live(id)) else {
            return update;
        };
        let choice = &mut client.choices[id.choice];
        choice.prompt_scores.extend(row.scores);
        update.end = row.failed.then_some(EndReason::Error);
        for sampled in row.tokens {
            // The tokens after a row's first were drawn without the mask that the first may have brought on.
            if update.end.is_none() && (update.tokens.is_empty() || choice.output.mask().is_none()) {
                update.end = choice.output.push(sampled.token, &mut update.delta);
                update.tokens.push(sampled);
            }
        }
        update
    }

    fn deliver(&mut self, request: RequestId, mut update: Update) {
        let Some(client) = self.clients.get_mut(&request) else { return };
        let choice = &mut client.choices[update.choice];
        update.prompt_scores = std::mem::take(&mut choice.prompt_scores);
        if update.end.is_some() {
            choice.output.flush(&mut update.delta);
        }
        let timeline = update.timeline.as_deref().or_else(|| self.scheduler.timeline(request));
        update.cached_tokens = timeline.map_or(0, |timeline| timeline.cached_tokens);
        let request_ended = update.timeline.is_some();
        let message = match update.end {
            Some(EndReason::Error) => Err(choice.output.failure().map_or(Failure::NoToken, Failure::Output)),
            _ => Ok(update),
        };
        client.send(message);
        if request_ended {
            self.clients.remove(&request);
        }
    }
}

impl Client {
    fn send(&self, message: Result<Update, Failure>) {
        // A receiver that is gone has cancelled its request, or is about to.
        let _ = self.sender.send(message);
    }
}
