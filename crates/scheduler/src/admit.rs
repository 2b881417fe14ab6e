//! Who holds slots and KV blocks: admission from the queue, and preemption back into it.

use std::time::Duration;

use paceline_core::SequenceId;

use crate::queue::{Class, Lane, Ticket};
use crate::{Event, Scheduler, Work};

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
        while self.running.iter().filter(|rank| self.sequences[&rank.id].needs_block(block_size)).count()
            > self.pool.available()
        {
            if !self.preempt_least_important(now) {
                return false;
            }
        }
        for rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            if sequence.needs_block(block_size) {
                sequence.table.push(self.pool.allocate(rank.id));
            }
        }
        true
    }

    /// Admits in strict order, so that small requests cannot keep a large one out for ever, and preempts for a
    /// better class. False if that has to wait for the step in flight.
    pub(crate) fn admit(&mut self, now: Duration) -> bool {
        self.held_back = None;
        while let Some(best) = self.queue.best_class() {
            let outranks = self.running.last().is_some_and(|last| last.class > best);
            if !outranks && self.running.len() >= self.config.max_running {
                self.held_back = Some(HeldBack::Slots);
                break;
            }
            let (id, overdue) = self.queue.in_order((!outranks).then_some(now)).next().expect("a waiting sequence");
            while let Some(obstacle) = self.obstacle(id) {
                if overdue || self.running.last().is_none_or(|last| last.class <= best) {
                    self.held_back = Some(obstacle);
                    return true;
                }
                if !self.preempt_least_important(now) {
                    return false;
                }
            }
            self.start(id, overdue);
        }
        true
    }

    /// Puts a sequence that does not run into the queue.
    pub(crate) fn enqueue(&mut self, id: SequenceId) {
        let sequence = &self.sequences[&id];
        let lane = Lane { class: sequence.rank.class, late: sequence.late, account: sequence.account.clone() };
        let tokens = sequence.unread() + self.lengths.remaining(sequence);
        self.queue.push(id, Ticket { lane, arrived: self.requests[&id.request].timeline.arrived, tokens });
    }

    fn obstacle(&mut self, id: SequenceId) -> Option<HeldBack> {
        if self.running.len() >= self.config.max_running {
            return Some(HeldBack::Slots);
        }
        let sequence = self.sequences.get_mut(&id).expect("a waiting sequence");
        // Without a spare block for each that runs, the newcomer would be preempted within a few steps.
        if sequence.blocks_needed(&self.pool, self.config.prefix_caching) + self.running.len() > self.pool.available() {
            return Some(HeldBack::Blocks);
        }
        let (newcomer, running) = (&self.sequences[&id], self.running.iter().map(|rank| &self.sequences[&rank.id]));
        let streams = running.filter(|sequence| sequence.streams()).map(|sequence| Work::new(sequence.len(), 1, 1));
        (newcomer.streams() && !self.pacer().has_room(streams.sum(), newcomer.reading())).then_some(HeldBack::Pace)
    }

    /// A sequence takes the blocks for its whole prompt at once, so that two prompts never get stuck half read.
    fn start(&mut self, id: SequenceId, overdue: bool) {
        let sequence = self.sequences.get_mut(&id).expect("a waiting sequence");
        let is_new = sequence.cached_tokens.is_none();
        sequence.take_blocks(&mut self.pool, self.config.prefix_caching);
        if overdue {
            sequence.rank.class = Class::OVERDUE;
        }
        self.running.insert(sequence.rank);
        self.queue.admit(id);
        self.queue.tenants.charge(&sequence.account, if is_new { sequence.unread() } else { 0 });
    }

    /// Its full blocks stay in the index, so resuming costs only those that are evicted meanwhile.
    /// False while a step is in flight.
    fn preempt_least_important(&mut self, now: Duration) -> bool {
        if !self.in_flight.is_empty() {
            return false;
        }
        let id = self.running.pop_last().expect("a running sequence").id;
        let sequence = self.sequences.get_mut(&id).expect("a running sequence");
        sequence.waiting_since = now;
        let table = sequence.give_up_blocks(self.config.prefix_caching);
        self.release(id, table);
        self.enqueue(id);
        self.requests.get_mut(&id.request).expect("a live sequence's request").timeline.preemptions += 1;
        self.events.push(Event::Preempted);
        true
    }
}
