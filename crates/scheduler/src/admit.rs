//! Who holds slots and KV blocks: admission from the queue, and preemption back into it.

use std::time::Duration;

use paceline_core::SequenceId;

use crate::pace::Pacer;
use crate::queue::{Class, Ticket};
use crate::sequence::{Rank, Sequence, shares_unwritten};
use crate::{Event, HotMap, Scheduler, Work};

/// Why the head of the queue is not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldBack {
    Slots,
    Blocks,
    /// A larger batch would break the target for each user's rate.
    Pace,
}

impl Scheduler {
    /// Gives every running sequence a block for its next token, and preempts to make room.
    /// False if that has to wait for the step in flight, whose blocks cannot be taken.
    pub(crate) fn grow_tables(&mut self, now: Duration) -> bool {
        let block_size = self.pool.block_size();
        if !shares_unwritten(&self.pool) {
            // Before anything is allocated, which might evict what they are about to find.
            let readers = self.running.iter().map(|rank| rank.id).filter(|id| self.sequences[id].remaining() > 1);
            readers.collect::<Vec<_>>().into_iter().for_each(|id| self.catch_up(id));
        }
        let missing = |rank: &Rank, sequences: &HotMap<_, Sequence>| {
            Some((rank.id, sequences[&rank.id].missing_blocks(block_size))).filter(|&(_, blocks)| blocks > 0)
        };
        let mut short: Vec<_> = self.running.iter().filter_map(|rank| missing(rank, &self.sequences)).collect();
        let total = |short: &[(SequenceId, usize)]| short.iter().map(|&(_, blocks)| blocks).sum::<usize>();
        while total(&short) > self.pool.available() {
            let Some(preempted) = self.preempt_least_important(now) else { return false };
            short.pop_if(|&mut (id, _)| id == preempted);
        }
        self.pool.make_room(total(&short));
        for (id, _) in short {
            let sequence = self.sequences.get_mut(&id).expect("a running sequence");
            sequence.tables.grow(sequence.planned + 1, 0, &mut self.pool, id);
        }
        true
    }

    pub(crate) fn catch_up(&mut self, id: SequenceId) {
        let unneeded = self.sequences.get_mut(&id).expect("a running sequence").catch_up(&mut self.pool);
        self.release(id, unneeded);
    }

    /// Without a spare block for each table of this many sequences, one would be preempted within a few steps.
    pub(crate) fn spare_blocks(&self, sequences: usize) -> usize {
        sequences * self.pool.shape.groups.count()
    }

    /// Admits in strict order, so that small requests cannot keep a large one out for ever, and preempts for a
    /// better class. False if that has to wait for the step in flight.
    pub(crate) fn admit(&mut self, now: Duration) -> bool {
        self.held_back = None;
        // The work of a step for the streams that run, once it is needed.
        let mut streams = None;
        while let Some(best) = self.queue.best_class() {
            let outranks = self.running.last().is_some_and(|last| last.class > best);
            if !outranks && self.running.len() >= self.config.max_running {
                self.held_back = Some(HeldBack::Slots);
                break;
            }
            let (id, overdue) = self.queue.head((!outranks).then_some(now)).expect("a waiting sequence");
            while let Some(obstacle) = self.obstacle(id, &mut streams) {
                if overdue || self.running.last().is_none_or(|last| last.class <= best) {
                    self.held_back = Some(obstacle);
                    return true;
                }
                if self.preempt_least_important(now).is_none() {
                    return false;
                }
                streams = None;
            }
            self.start(id, overdue);
            streams = streams.map(|streams| streams + self.stream_work(&self.pacer(), id));
        }
        true
    }

    /// Puts a sequence that does not run into the queue.
    pub(crate) fn enqueue(&mut self, id: SequenceId) {
        let sequence = &self.sequences[&id];
        let ticket = Ticket {
            class: sequence.rank.class,
            late: sequence.late,
            account: sequence.account,
            arrived: self.requests[&id.request].timeline.arrived,
            waiting_since: sequence.waiting_since,
            tokens: sequence.unread().saturating_add(self.lengths.remaining(sequence)),
        };
        self.queue.push(id, ticket);
    }

    fn obstacle(&mut self, id: SequenceId, streams: &mut Option<Work>) -> Option<HeldBack> {
        if self.running.len() >= self.config.max_running {
            return Some(HeldBack::Slots);
        }
        let needed = self.sequences.get_mut(&id).expect("a waiting sequence").blocks_needed(&self.pool);
        if needed + self.spare_blocks(self.running.len()) > self.pool.available() {
            return Some(HeldBack::Blocks);
        }
        let (pacer, newcomer) = (self.pacer(), &self.sequences[&id]);
        if !newcomer.streams() || pacer.gap.is_none() {
            return None;
        }
        let of_running = || self.running.iter().map(|rank| self.stream_work(&pacer, rank.id)).sum();
        (!pacer.has_room(*streams.get_or_insert_with(of_running), newcomer.reading())).then_some(HeldBack::Pace)
    }

    /// What the sequence adds to each step once it decodes.
    fn stream_work(&self, pacer: &Pacer, id: SequenceId) -> Work {
        let sequence = &self.sequences[&id];
        if sequence.streams() { pacer.decoding(sequence.len()) } else { Work::default() }
    }

    fn start(&mut self, id: SequenceId, overdue: bool) {
        self.requests.warm(id.request);
        let sequence = self.sequences.warm(id).expect("a waiting sequence");
        let is_new = sequence.cached_tokens.is_none();
        let hits = sequence.take_blocks(&mut self.pool);
        if overdue {
            sequence.rank.class = Class::OVERDUE;
        }
        self.running.insert(sequence.rank);
        self.queue.admit(id);
        self.queue.tenants.charge(sequence.account, if is_new { sequence.unread() } else { 0 });
        if is_new && sequence.reports_prompt {
            self.recognise(id, &hits);
        }
    }

    /// Its full blocks stay in the index, so resuming costs only those that are evicted meanwhile.
    /// `None` while a step is in flight.
    fn preempt_least_important(&mut self, now: Duration) -> Option<SequenceId> {
        if !self.in_flight.is_empty() {
            return None;
        }
        let id = self.running.pop_last().expect("a running sequence").id;
        let sequence = self.sequences.get_mut(&id).expect("a running sequence");
        sequence.waiting_since = now;
        let blocks = sequence.give_up_blocks(self.config.prefix_caching);
        self.release(id, blocks);
        self.enqueue(id);
        self.requests.get_mut(&id.request).expect("a live sequence's request").timeline.preemptions += 1;
        self.events.push(Event::Preempted);
        Some(id)
    }
}
