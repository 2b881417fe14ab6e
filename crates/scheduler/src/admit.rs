//! Who holds slots and KV blocks: admission from the queue, and preemption back into it.

use std::time::Duration;

use crate::{Event, Scheduler};

impl Scheduler {
    /// Gives every running sequence a block for its next token, and preempts to make room.
    /// False if that has to wait for the step in flight, whose blocks cannot be taken.
    pub(crate) fn grow_tables(&mut self, now: Duration) -> bool {
        let block_size = self.pool.block_size();
        while self.running.iter().filter(|rank| self.sequences[&rank.id].needs_block(block_size)).count()
            > self.pool.available()
        {
            if !self.in_flight.is_empty() {
                return false;
            }
            self.preempt_least_important(now);
        }
        for rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            if sequence.needs_block(block_size) {
                sequence.table.push(self.pool.allocate(rank.id));
            }
        }
        true
    }

    /// Admits in strict order, so that small requests cannot keep a large one out for ever.
    /// A sequence takes the blocks for its whole prompt at once, so that two prompts never get stuck half read.
    pub(crate) fn admit(&mut self) {
        self.short_of_blocks = false;
        while self.running.len() < self.config.max_running
            && let Some(&rank) = self.waiting.first()
        {
            let sequence = self.sequences.get_mut(&rank.id).expect("a waiting sequence");
            // Without a spare block for each that runs, the newcomer would be preempted within a few steps.
            let needed = sequence.blocks_needed(&self.pool, self.config.prefix_caching) + self.running.len();
            if needed > self.pool.available() {
                self.short_of_blocks = true;
                break;
            }
            sequence.take_blocks(&mut self.pool, self.config.prefix_caching);
            self.waiting.remove(&rank);
            self.running.insert(rank);
        }
    }

    /// Its full blocks stay in the index, so resuming costs only those that are evicted meanwhile.
    fn preempt_least_important(&mut self, now: Duration) {
        let rank = self.running.pop_last().expect("a running sequence");
        self.waiting.insert(rank);
        let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
        sequence.waiting_since = now;
        let table = std::mem::take(&mut sequence.table);
        self.release(rank.id, table);
        self.requests.get_mut(&rank.id.request).expect("a live sequence's request").timeline.preemptions += 1;
        self.events.push(Event::Preempted);
    }
}
