//! The scheduler's state, and how requests leave it.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use paceline_core::{BlockId, CacheShape, EndReason, RequestId, Row, SequenceId, Step};
use serde::{Deserialize, Serialize};

use crate::blocks::BlockPool;
use crate::commit::InFlight;
use crate::keep::Marks;
use crate::lengths::Lengths;
use crate::pace::Pacer;
use crate::promise::Caution;
use crate::queue::Queue;
use crate::sequence::{Rank, Sequence};
use crate::{CostModel, Event, HeldBack, HotMap, Pace, Speculation, Timeline};

/// Copying a block is weighed against computing it this deep in a context.
const USUAL_DEPTH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// The most sequences that run at once. It is lowered to `step_tokens`, so that each gets a token in every step.
    pub max_running: usize,
    /// The token budget of a step.
    pub step_tokens: usize,
    /// A request is refused while this many sequences wait, beyond those that the next step will admit.
    pub max_queue: usize,
    /// A request is refused if more sequences than this would then wait or run.
    pub max_in_flight: Option<usize>,
    /// Serve in the order of arrival, whatever a request's tier, priority, tenant or length.
    pub first_come_first_served: bool,
    pub prefix_caching: bool,
    pub pace: Pace,
    /// How long the context of a returning conversation outlives other cached blocks; zero for not at all.
    pub keep_context: Duration,
    pub speculation: Option<Speculation>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_running: 64,
            step_tokens: 256,
            max_queue: 16384,
            max_in_flight: None,
            first_come_first_served: false,
            prefix_caching: true,
            pace: Pace::default(),
            keep_context: Duration::from_secs(5 * 60),
            speculation: None,
        }
    }
}

/// The state of the queue. Each choice of a request counts, since each takes a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub oldest_wait: Duration,
    /// The share of the KV pool that sequences hold.
    pub kv_usage: f64,
    /// When the head of the queue was last tried.
    pub held_back: Option<HeldBack>,
}

pub struct Scheduler {
    pub(crate) config: Config,
    pub(crate) pool: BlockPool,
    pub(crate) sequences: HotMap<SequenceId, Sequence>,
    pub(crate) requests: HotMap<RequestId, LiveRequest>,
    pub(crate) queue: Queue,
    pub(crate) running: BTreeSet<Rank>,
    pub(crate) held_back: Option<HeldBack>,
    /// The requests that are expected to get their first token in time, and do not have it yet.
    pub(crate) promised: BTreeSet<RequestId>,
    /// The requests whose clients are behind with reading.
    pub(crate) paused: BTreeSet<RequestId>,
    pub(crate) caution: Caution,
    pub(crate) costs: CostModel,
    pub(crate) lengths: Lengths,
    pub(crate) in_flight: VecDeque<InFlight>,
    pub(crate) last_commit: Duration,
    pub(crate) events: Vec<Event>,
    pub(crate) marks: Marks,
    /// Steps since the last with drafts that had guesses to offer.
    pub(crate) steps_without_drafts: usize,
    /// The rows of the last step, if sequences still ran after it.
    pub(crate) busy_after: Option<usize>,
    pub(crate) next_request: u64,
}

pub(crate) struct LiveRequest {
    pub timeline: Timeline,
    pub live_choices: usize,
}

impl Scheduler {
    pub fn new(config: Config, cache: CacheShape, costs: CostModel) -> Self {
        Self {
            config: Config { max_running: config.max_running.min(config.step_tokens), ..config },
            pool: BlockPool::new(cache, config.prefix_caching),
            sequences: HotMap::default(),
            requests: HotMap::default(),
            queue: Queue::default(),
            running: BTreeSet::new(),
            held_back: None,
            promised: BTreeSet::new(),
            paused: BTreeSet::new(),
            caution: Caution::USUAL,
            costs,
            lengths: Lengths::default(),
            in_flight: VecDeque::new(),
            last_commit: Duration::ZERO,
            events: Vec::new(),
            marks: Marks::default(),
            steps_without_drafts: 0,
            busy_after: None,
            next_request: 0,
        }
    }

    /// Ends what is left of a request, wherever it is. One that has ended is left alone.
    pub fn abort(&mut self, request: RequestId, reason: EndReason, now: Duration) {
        for id in self.sequences_of(request).collect::<Vec<_>>() {
            self.end(id, reason, now);
        }
    }

    /// Makes `request` count as an error, even if the last commit has ended it.
    pub fn mark_failed(&mut self, request: RequestId, now: Duration) {
        let ended = self.events.iter_mut().find_map(|event| match event {
            Event::Ended { request: ended, timeline } if *ended == request => Some(&mut **timeline),
            _ => None,
        });
        if let Some(timeline) = ended.or_else(|| Some(&mut self.requests.get_mut(&request)?.timeline)) {
            timeline.ended = Some((now, EndReason::Error));
            timeline.on_target = timeline.on_target.map(|_| false);
        }
    }

    /// The next step; `None` if there is no work, or none until the step in flight is committed.
    pub fn plan(&mut self, now: Duration) -> Option<Step> {
        assert!(self.in_flight.len() < 2, "two steps are in flight already");
        self.note_broken_promises(now);
        (self.pool.now, self.pool.offloads) = (now, self.restoring_pays());
        if !self.evict_paused() || !self.grow_tables(now) || !self.admit(now) || !self.speculate() {
            return None;
        }
        let rows = self.share_budget(now);
        if rows.is_empty() {
            // What runs is waiting for masks, which says nothing about the host's time between steps.
            self.busy_after.take_if(|_| self.in_flight.is_empty());
            return None;
        }
        if let Some(sequences) = self.busy_after.take() {
            // With a step in flight, the device does not wait for the host.
            let pause = if self.in_flight.is_empty() { now.saturating_sub(self.last_commit) } else { Duration::ZERO };
            self.costs.pauses.learn(sequences, pause);
        }
        self.mark_started(&rows, now);
        let (saves, restores) = self.pool.host.take_copies();
        let step = Step { rows, saves, restores };
        self.in_flight.push_back(self.track(&step, now));
        Some(step)
    }

    pub fn load(&self, now: Duration) -> Load {
        let oldest = self.queue.waiting_since();
        Load {
            running: self.running.len(),
            waiting: self.queue.len(),
            held_back: self.held_back.filter(|_| oldest.is_some()),
            oldest_wait: oldest.map_or(Duration::ZERO, |since| now.saturating_sub(since)),
            kv_usage: self.pool.held() as f64 / self.pool.shape.blocks as f64,
        }
    }

    /// The share of the host memory for evicted blocks that is in use.
    pub fn offload_usage(&self) -> f64 {
        self.pool.host.usage()
    }

    pub fn is_live(&self, sequence: SequenceId) -> bool {
        self.sequences.contains_key(&sequence)
    }

    /// `None` once the request has ended; [`Event::Ended`] has its timeline then.
    pub fn timeline(&self, request: RequestId) -> Option<&Timeline> {
        Some(&self.requests.get(&request)?.timeline)
    }

    /// Those that have not ended.
    pub fn request_count(&self) -> usize {
        self.requests.len()
    }

    pub fn timelines(&self) -> impl Iterator<Item = (RequestId, &Timeline)> {
        self.requests.iter().map(|(&id, live)| (id, &live.timeline))
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub(crate) fn pacer(&self) -> Pacer<'_> {
        Pacer::new(self.config.pace, &self.costs, self.config.step_tokens, self.pool.shape.groups)
    }

    fn restoring_pays(&self) -> bool {
        let CacheShape { block_size, groups, host_slots, .. } = self.pool.shape;
        host_slots > 0
            && self.costs.copying(groups.count()) <= block_size as f64 * self.pacer().token_time_alone(USUAL_DEPTH)
    }

    /// Those that are live.
    pub(crate) fn sequences_of(&self, request: RequestId) -> impl Iterator<Item = SequenceId> {
        let choices = self.requests.get(&request).map_or(0, |live| live.timeline.choices.len());
        (0..choices).map(move |choice| SequenceId { request, choice }).filter(|&id| self.is_live(id))
    }

    pub(crate) fn end(&mut self, id: SequenceId, reason: EndReason, now: Duration) {
        let Some(mut sequence) = self.remove(id) else { return };
        self.lengths.learn(sequence.text.output.len(), reason);
        self.pool.now = now;
        self.keep_context(&sequence, reason);
        self.release(id, sequence.tables.take());
        self.enqueue_followers(id, sequence.followers);

        let live = self.requests.get_mut(&id.request).expect("a live sequence's request");
        if sequence.reports_prompt {
            self.events.extend(sequence.report_prompt(&mut live.timeline));
        }
        let greatest = live.timeline.ended.map_or(reason, |(_, earlier)| earlier.max(reason));
        live.timeline.ended = Some((now, greatest));
        live.live_choices -= 1;
        if live.live_choices == 0 {
            let mut timeline = Box::new(std::mem::take(&mut live.timeline));
            timeline.on_target = self.config.pace.was_held(&timeline);
            self.promised.remove(&id.request);
            self.paused.remove(&id.request);
            self.requests.remove(&id.request);
            self.events.push(Event::Ended { request: id.request, timeline });
        }
    }

    pub(crate) fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let sequence = self.sequences.remove(&id)?;
        self.queue.remove(id);
        self.queue.tenants.leave(sequence.account);
        self.running.remove(&sequence.rank);
        self.busy_after.take_if(|_| self.running.is_empty());
        Some(sequence)
    }

    /// Frees blocks once no step can be using them.
    pub(crate) fn release(&mut self, holder: SequenceId, blocks: Vec<BlockId>) {
        match self.in_flight.back_mut() {
            _ if blocks.is_empty() => {}
            Some(newest) => newest.released.push((holder, blocks)),
            None => self.pool.release(holder, &blocks),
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
