//! How a request enters the queue, or is refused.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use paceline_core::{RequestId, SequenceId};
use smallvec::smallvec;

use crate::key::Key;
use crate::scheduler::LiveRequest;
use crate::sequence::Sequence;
use crate::{HeldBack, Refusal, Request, Scheduler, Timeline};

/// An arrival holds up the next step, so it hashes prompts only up to this many tokens. The rest wait for admission.
const MAX_HASHED_TOKENS: usize = 1 << 18;
/// A tenant with this many sequences can fill the queue on its own. Others then still find places beyond its end.
const FLOOD_SEQUENCES: usize = 1024;
const PLACES_BEHIND_FLOOD: usize = 1024;
const PLACES_PER_TENANT_BEHIND_FLOOD: usize = 128;

impl Scheduler {
    /// Queues a request that reached the server at `arrived`. A refusal or a panic leaves nothing of it behind.
    pub fn add(&mut self, request: &Request, arrived: Duration) -> Result<RequestId, Refusal> {
        request.check(self.pool.shape.longest_sequence())?;
        self.check_queue(request)?;

        let id = RequestId(self.next_request);
        self.next_request += 1;
        let timeline = Timeline {
            reply_id: request.reply_id.clone(),
            trace_id: request.trace_id.clone(),
            tier: request.tier,
            tenant: request.tenant.clone(),
            arrived,
            queue_ahead: self.queue.len(),
            prompt_tokens: request.prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            max_tokens: request.prompts.iter().map(|prompt| prompt.max_tokens).max().unwrap_or(0),
            choices: smallvec![Vec::new(); request.choices()],
            ..Timeline::default()
        };
        self.requests.insert(id, LiveRequest { timeline, live_choices: request.choices() });
        let unranked = self.config.first_come_first_served.then(|| request.unranked());
        let request = unranked.as_ref().unwrap_or(request);
        let now = arrived.max(self.last_commit);
        let judge = || self.judge(id, now, |scheduler| scheduler.add_sequences(id, request));
        let verdict = panic::catch_unwind(AssertUnwindSafe(judge));
        if !matches!(verdict, Ok(Ok(()))) {
            (0..request.choices()).for_each(|choice| _ = self.remove(SequenceId { request: id, choice }));
            self.promised.remove(&id);
            self.requests.remove(&id);
        }
        verdict.unwrap_or_else(|payload| panic::resume_unwind(payload)).map(|()| id)
    }

    /// Notes how long a request took from its arrival to the queue.
    pub fn note_preparing(&mut self, request: RequestId, time: Duration) {
        if let Some(live) = self.requests.get_mut(&request) {
            live.timeline.preparing = time;
        }
    }

    fn check_queue(&self, request: &Request) -> Result<(), Refusal> {
        // Those that are out of the queue for now count too, since they take as much memory.
        let waiting = self.sequences.len() - self.running.len();
        if self.config.max_in_flight.is_some_and(|most| self.sequences.len() + request.choices() > most) {
            return Err(Refusal::QueueFull { waiting });
        }
        let blocked = self.held_back.is_some_and(|cause| cause != HeldBack::Slots) && self.queue.len() > 0;
        let free_slots = if blocked { 0 } else { self.config.max_running - self.running.len() };
        let Some(excess) = waiting.checked_sub(self.config.max_queue.saturating_add(free_slots)) else { return Ok(()) };

        let tenants = &self.queue.tenants;
        let own = tenants.sequences_of(&request.tenant) + request.choices();
        let flood = tenants.most_sequences();
        // Without an order of tenants, all sequences are on one account.
        let is_flooded = flood >= FLOOD_SEQUENCES && !self.config.first_come_first_served;
        // The flood's last request may have reached far past the end.
        let others = if is_flooded { excess.min(waiting.saturating_sub(flood)) } else { usize::MAX };
        match own <= PLACES_PER_TENANT_BEHIND_FLOOD && others < PLACES_BEHIND_FLOOD {
            true => Ok(()),
            false => Err(Refusal::QueueFull { waiting }),
        }
    }

    fn add_sequences(&mut self, id: RequestId, request: &Request) {
        let root = Key::root(&request.cache_salt);
        let arrived = self.requests[&id].timeline.arrived;
        let mut prompt_tokens = 0;
        for id in (0..request.choices()).map(|choice| SequenceId { request: id, choice }) {
            let account = self.queue.tenants.join(request.tier, &request.tenant, &request.user);
            self.sequences.insert(id, Sequence::new(id, request, account, root, arrived));
            let sequence = self.sequences.get_mut(&id).expect("a new sequence");
            if prompt_tokens < MAX_HASHED_TOKENS {
                if sequence.reports_prompt {
                    sequence.hash_prompt(&self.pool);
                }
                if self.config.pace.is_set() {
                    sequence.expect_hits(&self.pool);
                }
            }
            if id.choice % request.seeds.len() == request.seeds.len() - 1 {
                prompt_tokens += sequence.len();
            }
            if !sequence.follows {
                self.enqueue(id);
            }
        }
    }

    /// For a `first` choice that has read its prompt, or has ended.
    pub(crate) fn enqueue_followers(&mut self, first: SequenceId, followers: usize) {
        for id in (1..=followers).map(|later| SequenceId { choice: first.choice + later, ..first }) {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            sequence.follows = false;
            if !self.paused.contains(&id.request) {
                self.enqueue(id);
            }
        }
    }
}
