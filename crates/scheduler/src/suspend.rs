//! Sequences that cannot go on for a reason of their own, and so must not hold up the others.
//!
//! One whose token mask is late keeps its slot and sits steps out. A request whose client does not read is paused: it
//! gives up its slots and blocks, and stays out of the queue until it is resumed.

use std::time::Duration;

use paceline_core::{RequestId, SequenceId};

use crate::Scheduler;

impl Scheduler {
    /// Takes back the sequence's draw in the only step in flight, so the commit must bring no token for it. The
    /// sequence gets no row until [`Self::mask_is_ready`], and then computes its last input again.
    pub fn await_mask(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        assert_eq!(self.in_flight.len(), 1, "a later step may build on the draw");
        if let Some(position) = self.in_flight[0].withdraw_draw(id) {
            sequence.planned = position;
            sequence.draws_in_flight -= 1;
        }
        sequence.awaits_mask = true;
    }

    pub fn mask_is_ready(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.awaits_mask = false;
        }
    }

    /// The steps in flight still give it their tokens.
    pub fn pause(&mut self, request: RequestId) {
        if self.requests.contains_key(&request) && self.paused.insert(request) {
            self.promised.remove(&request);
            for id in self.sequences_of(request).collect::<Vec<_>>() {
                self.queue.remove(id);
            }
        }
    }

    pub fn resume(&mut self, request: RequestId, now: Duration) {
        if !self.paused.remove(&request) {
            return;
        }
        for id in self.sequences_of(request).collect::<Vec<_>>() {
            let sequence = self.sequences.get_mut(&id).expect("a live sequence");
            if !sequence.follows && !self.running.contains(&sequence.rank) {
                sequence.waiting_since = now;
                self.enqueue(id);
            }
        }
    }

    pub fn paused_requests(&self) -> usize {
        self.paused.len()
    }

    /// Frees what paused requests still hold. False if that has to wait for the step in flight.
    pub(crate) fn evict_paused(&mut self) -> bool {
        if self.paused.is_empty() {
            return true;
        }
        let paused: Vec<_> =
            self.running.iter().filter(|rank| self.paused.contains(&rank.id.request)).copied().collect();
        if !paused.is_empty() && !self.in_flight.is_empty() {
            return false;
        }
        for rank in paused {
            self.running.remove(&rank);
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            let blocks = sequence.give_up_blocks(self.config.prefix_caching);
            self.release(rank.id, blocks);
        }
        true
    }
}
