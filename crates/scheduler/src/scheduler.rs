//! The scheduler's state, and how requests enter and leave it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use paceline_core::{BlockId, CacheShape, EndReason, RequestId, Row, SequenceId, Step, TokenId};

use crate::blocks::{BlockPool, Key};
use crate::commit::InFlight;
use crate::sequence::{Rank, Sequence};
use crate::{Event, Refusal, Request, Timeline};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The most sequences that run at once. It is lowered to `step_tokens`, so that each gets a token in every step.
    pub max_running: usize,
    /// The token budget of a step.
    pub step_tokens: usize,
    /// A request is refused while this many sequences wait, beyond those that the next step will admit.
    pub max_queue: usize,
    pub prefix_caching: bool,
}

/// The state of the queue. Each choice of a request counts, since each takes a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub oldest_wait: Duration,
    /// The share of the KV pool that sequences hold.
    pub kv_usage: f64,
}

pub struct Scheduler {
    pub(crate) config: Config,
    pub(crate) pool: BlockPool,
    pub(crate) sequences: HashMap<SequenceId, Sequence>,
    pub(crate) requests: HashMap<RequestId, LiveRequest>,
    pub(crate) waiting: BTreeSet<Rank>,
    pub(crate) running: BTreeSet<Rank>,
    /// Whether the head of the queue had a slot, and no blocks, when it was last tried.
    pub(crate) short_of_blocks: bool,
    pub(crate) in_flight: VecDeque<InFlight>,
    pub(crate) last_commit: Duration,
    pub(crate) events: Vec<Event>,
    cache: CacheShape,
    next_request: u64,
}

pub(crate) struct LiveRequest {
    pub timeline: Timeline,
    live_choices: usize,
}

impl Scheduler {
    pub fn new(config: Config, cache: CacheShape) -> Self {
        Self {
            config: Config { max_running: config.max_running.min(config.step_tokens), ..config },
            pool: BlockPool::new(cache),
            sequences: HashMap::new(),
            requests: HashMap::new(),
            waiting: BTreeSet::new(),
            running: BTreeSet::new(),
            short_of_blocks: false,
            in_flight: VecDeque::new(),
            last_commit: Duration::ZERO,
            events: Vec::new(),
            cache,
            next_request: 0,
        }
    }

    /// Queues a request that reached the server at `arrived`.
    pub fn add(&mut self, request: &Request, arrived: Duration) -> Result<RequestId, Refusal> {
        request.check(self.cache.tokens())?;
        let waiting = self.waiting.len();
        let blocked = self.short_of_blocks && waiting > 0;
        let free_slots = if blocked { 0 } else { self.config.max_running - self.running.len() };
        if waiting >= self.config.max_queue.saturating_add(free_slots) {
            return Err(Refusal::QueueFull { waiting });
        }

        let id = RequestId(self.next_request);
        self.next_request += 1;
        let root = Key::root(&request.cache_salt);
        for choice in 0..request.choices() {
            let sequence = Sequence::new(SequenceId { request: id, choice }, request, root, arrived);
            self.waiting.insert(sequence.rank);
            self.sequences.insert(sequence.rank.id, sequence);
        }
        let timeline = Timeline {
            arrived,
            queue_ahead: waiting,
            prompt_tokens: request.prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            choices: vec![Vec::new(); request.choices()],
            ..Timeline::default()
        };
        self.requests.insert(id, LiveRequest { timeline, live_choices: request.choices() });
        Ok(id)
    }

    /// Ends what is left of a request, wherever it is. One that has ended is left alone.
    pub fn abort(&mut self, request: RequestId, reason: EndReason, now: Duration) {
        let choices = self.requests.get(&request).map_or(0, |live| live.timeline.choices.len());
        for choice in 0..choices {
            self.end(SequenceId { request, choice }, reason, now);
        }
    }

    /// Offers guesses at a sequence's next tokens, for its next step to check.
    pub fn propose(&mut self, sequence: SequenceId, drafts: &[TokenId]) {
        let Some(sequence) = self.sequences.get_mut(&sequence) else { return };
        if sequence.draws_in_flight == 0 {
            let wanted = sequence.max_tokens.saturating_sub(sequence.output.len() + 1);
            sequence.drafts = drafts[..drafts.len().min(wanted)].to_vec();
        }
    }

    /// The next step; `None` if there is no work, or none until the step in flight is committed.
    pub fn plan(&mut self, now: Duration) -> Option<Step> {
        assert!(self.in_flight.len() < 2, "two steps are in flight already");
        if !self.grow_tables(now) {
            return None;
        }
        self.admit();
        let rows = self.share_budget();
        if rows.is_empty() {
            return None;
        }
        self.mark_started(&rows, now);
        self.in_flight.push_back(InFlight::new(&rows, now));
        Some(Step { rows })
    }

    pub fn load(&self, now: Duration) -> Load {
        let oldest = self.waiting.iter().map(|rank| self.sequences[&rank.id].waiting_since).min();
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            oldest_wait: oldest.map_or(Duration::ZERO, |since| now.saturating_sub(since)),
            kv_usage: self.pool.held() as f64 / self.cache.blocks as f64,
        }
    }

    pub fn is_live(&self, sequence: SequenceId) -> bool {
        self.sequences.contains_key(&sequence)
    }

    /// `None` once the request has ended; [`Event::Ended`] has its timeline then.
    pub fn timeline(&self, request: RequestId) -> Option<&Timeline> {
        Some(&self.requests.get(&request)?.timeline)
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub(crate) fn end(&mut self, id: SequenceId, reason: EndReason, now: Duration) {
        let Some(sequence) = self.sequences.remove(&id) else { return };
        self.waiting.remove(&sequence.rank);
        self.running.remove(&sequence.rank);
        self.release(id, sequence.table);

        let live = self.requests.get_mut(&id.request).expect("a live sequence's request");
        let greatest = live.timeline.ended.map_or(reason, |(_, earlier)| earlier.max(reason));
        live.timeline.ended = Some((now, greatest));
        live.live_choices -= 1;
        if live.live_choices == 0 {
            let timeline = std::mem::take(&mut live.timeline);
            self.requests.remove(&id.request);
            self.events.push(Event::Ended { request: id.request, timeline });
        }
    }

    /// Frees a block table once no step can be using it.
    pub(crate) fn release(&mut self, holder: SequenceId, table: Vec<BlockId>) {
        match self.in_flight.back_mut() {
            Some(newest) => newest.released.push((holder, table)),
            None => self.pool.release(holder, &table),
        }
    }

    fn mark_started(&mut self, rows: &[Row], now: Duration) {
        for row in rows {
            let timeline = &mut self.requests.get_mut(&row.sequence.request).expect("a row's request").timeline;
            if timeline.started.is_none() {
                timeline.started = Some(now);
                self.events.extend(timeline.queue_time().map(|queue| Event::Started { queue }));
            }
        }
    }
}
