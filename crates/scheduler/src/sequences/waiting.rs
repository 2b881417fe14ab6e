//! How sequences that do not run move between the queue and being set aside.

use std::time::Duration;

use paceline_core::{RequestId, SequenceId};

use super::Sequences;
use crate::fair_share::RightOfWay;
use crate::queue::Ticket;
use crate::record::Stage;
use crate::request::TenantLimits;

impl Sequences {
    /// Queues the choices that waited for this one's prompt.
    pub fn release_followers(&mut self, first: SequenceId) {
        let followers = self.live.get_mut(&first).map_or(0, |sequence| std::mem::take(&mut sequence.followers));
        for later in 1..=followers {
            let id = SequenceId { choice: first.choice + later, ..first };
            if let Some(sequence) = self.live.get_mut(&id) {
                sequence.follows = false;
                self.enqueue(id);
            }
        }
    }

    /// Puts a request behind those that can still get their first token in time.
    pub fn mark_late(&mut self, request: RequestId) {
        if self.config.first_come_first_served {
            return;
        }
        for id in self.of_request(request).collect::<Vec<_>>() {
            let sequence = self.live.get_mut(&id).expect("a live sequence");
            sequence.late = true;
            sequence.right_of_way = None;
            if self.queue.remove(id).is_some() {
                self.enqueue(id);
            }
        }
    }

    pub fn grant(&mut self, request: RequestId, right_of_way: RightOfWay) {
        for id in self.of_request(request).collect::<Vec<_>>() {
            let sequence = self.live.get_mut(&id).expect("a live sequence");
            sequence.right_of_way = (sequence.context.scheduled < sequence.prompt_len()).then_some(right_of_way);
            if self.queue.remove(id).is_some() {
                self.enqueue(id);
            }
        }
    }

    /// Takes a request out of the queue. Its running sequences are stopped when the next step is scheduled.
    pub fn pause(&mut self, request: RequestId) {
        if self.has_request(request) && self.paused.insert(request) {
            for id in self.of_request(request).collect::<Vec<_>>() {
                self.queue.remove(id);
                let sequence = self.live.get_mut(&id).expect("a live sequence");
                if !sequence.has_permit {
                    self.limiter.withdraw(sequence);
                }
            }
        }
    }

    pub fn resume(&mut self, request: RequestId, now: Duration) {
        if !self.paused.remove(&request) {
            return;
        }
        for id in self.of_request(request).collect::<Vec<_>>() {
            let sequence = self.live.get_mut(&id).expect("a live sequence");
            if !sequence.follows && !self.running.contains(sequence.class, id) {
                sequence.waiting_since = now;
                self.enqueue(id);
            }
        }
    }

    /// Running sequences go on, whatever the new limits.
    pub fn set_limits(&mut self, name: &str, limits: TenantLimits) {
        let Some(tenant) = self.limiter.set_limits(name, limits) else { return };
        let own = self.queue.newest_first().filter(|id| self.live[id].tenant == tenant);
        for id in own.collect::<Vec<_>>() {
            if self.limiter.has_too_many_permits(tenant) {
                self.queue.remove(id);
                self.requeue(id);
            }
        }
        self.release_held(tenant);
    }

    /// The requests that may have come to another stage of their wait since the last call, each with its stage.
    pub fn take_moves(&mut self) -> Vec<(RequestId, Stage)> {
        let mut moved = std::mem::take(&mut self.moved);
        moved.dedup();
        let with_stage = |request| {
            let first = &self.live[&self.of_request(request).next()?];
            let stage = match (self.running.contains(first.class, first.id()), first.has_permit) {
                (true, _) => Stage::Admitted,
                (false, true) => Stage::Queued,
                (false, false) => Stage::Limited,
            };
            Some((request, stage))
        };
        moved.into_iter().filter_map(with_stage).collect()
    }

    /// Queues a sequence that does not run, unless it is set aside.
    pub(super) fn enqueue(&mut self, id: SequenceId) {
        self.moved.push(id.request);
        let sequence = self.live.get_mut(&id).expect("a live sequence");
        if sequence.follows || self.paused.contains(&id.request) || !self.limiter.permit(sequence) {
            return;
        }
        let sequence = &self.live[&id];
        let ticket = Ticket {
            class: sequence.class,
            late: sequence.late,
            has_right_of_way: sequence.right_of_way.is_some(),
            account: sequence.account,
            arrived: sequence.arrived,
            waiting_since: sequence.waiting_since,
            tokens: sequence.expected_prefill().remaining.saturating_add(self.expected_output(sequence)),
        };
        self.queue.push(id, ticket);
    }

    /// The same for one that has a permit, which it loses if its tenant's limit has been lowered.
    pub(super) fn requeue(&mut self, id: SequenceId) {
        let sequence = self.live.get_mut(&id).expect("a live sequence");
        if self.limiter.has_too_many_permits(sequence.tenant) {
            self.limiter.withdraw(sequence);
        }
        self.enqueue(id);
    }

    pub(super) fn release_held(&mut self, tenant: usize) {
        while let Some(id) = self.limiter.release(tenant) {
            self.enqueue(id);
        }
    }
}
