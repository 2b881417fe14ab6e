//! Every live sequence, and where it is: running, in the queue, or set aside.
//!
//! A sequence is set aside while its client does not read, while its prompt's first choice is being scored, or while
//! its tenant has as many running as it may.

mod encoding;
mod limiter;
mod queue_limit;
mod reply_lengths;
mod running;
mod sequence;
mod waiting;

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use paceline_core::{EndReason, RequestId, SequenceId};

pub(crate) use self::encoding::Taken;
pub(crate) use self::limiter::Limiter;
pub use self::limiter::TenantLoad;
use self::reply_lengths::ReplyLengths;
use self::running::Running;
pub(crate) use self::sequence::Sequence;
use crate::budget::Precedence;
use crate::cache::{BlockHash, CacheManager};
use crate::config::Config;
use crate::drafter::DeviceDraft;
use crate::fair_share::{Claim, LOCKED_OUT_AFTER, RightOfWay};
use crate::hot_map::HotMap;
use crate::queue::{Account, Class, Head, Queue};
use crate::request::Request;

/// An arrival holds up the next step, so it hashes prompts only up to this many tokens. The rest wait for admission.
const MAX_HASHED_TOKENS: usize = 1 << 18;

pub(crate) struct Sequences {
    config: Config,
    live: HotMap<SequenceId, Sequence>,
    choices: HashMap<RequestId, Choices>,
    running: Running,
    queue: Queue,
    limiter: Limiter,
    /// The requests that may have come to another stage of their wait.
    moved: Vec<RequestId>,
    last_admission: Duration,
    /// The requests whose clients are behind with reading.
    paused: BTreeSet<RequestId>,
    reply_lengths: ReplyLengths,
    /// The live sequences whose prompts have images.
    with_images: usize,
}

/// How many sequences a request began with, and how many of them have not ended.
struct Choices {
    all: usize,
    live: usize,
}

impl Sequences {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            live: HotMap::default(),
            choices: HashMap::default(),
            running: Running::default(),
            queue: Queue::default(),
            limiter: Limiter::default(),
            moved: Vec::new(),
            last_admission: Duration::ZERO,
            paused: BTreeSet::new(),
            reply_lengths: ReplyLengths::default(),
            with_images: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn has_images(&self) -> bool {
        self.with_images > 0
    }

    pub fn contains(&self, id: SequenceId) -> bool {
        self.live.contains_key(&id)
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.live.get_mut(&id)
    }

    /// Those that have not ended.
    pub fn of_request(&self, request: RequestId) -> impl Iterator<Item = SequenceId> {
        let choices = self.choices.get(&request).map_or(0, |choices| choices.all);
        (0..choices).map(move |choice| SequenceId { request, choice }).filter(|&id| self.contains(id))
    }

    pub fn has_request(&self, request: RequestId) -> bool {
        self.choices.contains_key(&request)
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    pub fn reconfigure(&mut self, config: Config) {
        self.config = config;
    }

    /// A waiting sequence's claim on the room of other tenants, unless there are none.
    pub fn claim(&self, id: SequenceId, now: Duration) -> Option<Claim> {
        let sequence = self.has_rivals().then(|| &self.live[&id])?;
        let is_locked_out = now.saturating_sub(self.last_admission.max(sequence.waiting_since)) >= LOCKED_OUT_AFTER;
        Some(Claim { claimant: sequence.contender(), is_locked_out, slots: self.config.max_running })
    }

    /// What would let a new request's prompts go before a flood's streams, if there is a flood.
    pub fn claim_right_of_way(&self, request: RequestId) -> Option<RightOfWay> {
        let first = self.of_request(request).next().filter(|_| self.has_rivals())?;
        RightOfWay::claim(self.live[&first].contender(), self.running().map(Sequence::contender), &self.queue.tenants)
    }

    pub fn has_rivals(&self) -> bool {
        self.limiter.tenant_count() > 1 && !self.config.first_come_first_served
    }

    /// Whether a waiting sequence's adapter, if any, can be among those of the batch.
    pub fn has_room_for_adapter(&self, id: SequenceId) -> bool {
        let Some((most, own)) = self.config.max_adapters.and_then(|most| Some((most, self.live[&id].adapter_id()?)))
        else {
            return true;
        };
        let in_use = || self.running().filter_map(Sequence::adapter_id);
        in_use().any(|other| other == own) || in_use().collect::<BTreeSet<_>>().len() < most
    }

    /// Without `now`, no sequence counts as overdue.
    pub fn head(&mut self, now: Option<Duration>) -> Option<Head> {
        self.queue.head(now)
    }

    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    /// The most important first.
    pub fn running(&self) -> impl Iterator<Item = &Sequence> + Clone {
        self.running.ids().map(|id| &self.live[&id])
    }

    /// In the same order.
    pub fn for_each_running(&mut self, mut visit: impl FnMut(&mut Sequence)) {
        self.running.ids().for_each(|id| visit(self.live.get_mut(&id).expect("a running sequence")));
    }

    /// Of the running sequences, the one to preempt first.
    pub fn least_important(&self) -> Option<(Class, SequenceId)> {
        self.running.last()
    }

    pub fn paused_requests(&self) -> usize {
        self.paused.len()
    }

    /// The sequences of paused requests that still have a slot.
    pub fn paused_but_running(&self) -> Vec<SequenceId> {
        if self.paused.is_empty() {
            return Vec::new();
        }
        self.running.ids().filter(|id| self.paused.contains(&id.request)).collect()
    }

    /// The tokens that a sequence is likely still to generate.
    pub fn expected_output(&self, sequence: &Sequence) -> usize {
        self.reply_lengths.remaining(sequence.generated(), sequence.max_tokens)
    }

    /// `urgent_from` is when its first token is about to be late.
    pub fn precedence(&self, sequence: &Sequence, urgent_from: Duration) -> Precedence {
        let heeds_floods = self.config.pace.reject || (self.config.pace.is_set() && self.has_rivals());
        Precedence {
            id: sequence.id(),
            class: sequence.class,
            late: sequence.late,
            floods: if heeds_floods { self.queue.tenants.is_large(sequence.account) } else { [false; 2] },
            // Urgent prompts are served in the order of their arrival.
            urgent_from: if self.config.first_come_first_served { Duration::ZERO } else { urgent_from },
        }
    }

    /// Queues a request's choices.
    pub fn add(&mut self, request_id: RequestId, request: &Request, arrived: Duration, cache: &CacheManager) {
        let name = Arc::clone(&request.tenant);
        self.set_limits(&name, request.limits);
        let unranked = self.config.first_come_first_served.then(|| request.unranked());
        let request = unranked.as_ref().unwrap_or(request);
        self.choices.insert(request_id, Choices { all: request.choices(), live: request.choices() });
        let root = BlockHash::root(&request.cache_salt);
        let root = request.adapter.as_ref().map_or(root, |adapter| root.with_adapter(adapter.0.id));
        let mut hashed_tokens = 0;
        for choice in 0..request.choices() {
            let id = SequenceId { request: request_id, choice };
            let account = self.queue.tenants.join(request.tier, &request.tenant, &request.user);
            let tenant = self.limiter.join(&name, request.limits);
            self.live.insert(id, Sequence::new(id, request, account, tenant, root, arrived));
            let sequence = self.live.get_mut(&id).expect("a new sequence");
            self.with_images += usize::from(sequence.context.tokens.images.is_some());
            sequence.device_draft = self.config.speculation.and_then(|settings| DeviceDraft::new(settings.kind));
            if hashed_tokens < MAX_HASHED_TOKENS {
                // Only forecasts need to know the hits this early, and without a target none is made.
                match (sequence.reports_prompt(), self.config.pace.is_set()) {
                    (true, true) => cache.expect_hits(&mut sequence.context),
                    (true, false) => cache.hash_prompt(&mut sequence.context),
                    (false, true) => cache.expect_sibling_hits(&mut sequence.context),
                    (false, false) => {}
                }
            }
            if (choice + 1) % request.seeds.len() == 0 {
                hashed_tokens += sequence.len();
            }
            self.enqueue(id);
        }
    }

    /// Undoes [`Self::add`], also one that stopped half way.
    pub fn discard(&mut self, request: RequestId) {
        let account = self.of_request(request).next().map(|id| self.live[&id].account);
        account.into_iter().for_each(|account| self.queue.tenants.note_refusal(account));
        self.of_request(request).collect::<Vec<_>>().into_iter().for_each(|id| _ = self.take_out(id));
        self.choices.remove(&request);
    }

    /// Moves the queue's head into the batch, with its first blocks.
    pub fn start(&mut self, head: Head, now: Duration, cache: &mut CacheManager) {
        let sequence = self.live.warm(head.id).expect("a waiting sequence");
        let is_new = !sequence.context.was_admitted();
        let is_first_choice = sequence.reports_prompt();
        cache.admit(&mut sequence.context, is_first_choice);
        sequence.class = head.class(sequence.class);
        self.running.insert(sequence.class, head.id);
        self.queue.admit(head.id);
        self.limiter.started(sequence.tenant);
        self.moved.push(head.id.request);
        self.last_admission = now;
        if is_new {
            self.queue.tenants.charge(sequence.account, sequence.expected_prefill().remaining);
        }
    }

    /// Takes a running sequence's slot and blocks. It goes back into the queue unless its request is paused.
    pub fn stop(&mut self, id: SequenceId, now: Duration, cache: &mut CacheManager) {
        let sequence = self.live.get_mut(&id).expect("a running sequence");
        self.running.remove(sequence.class, id);
        self.limiter.stopped(sequence.tenant);
        sequence.waiting_since = now;
        sequence.was_interrupted = true;
        sequence.drop_drafts();
        sequence.encoding = None;
        cache.preempt(&mut sequence.context);
        self.requeue(id);
    }

    /// Takes away a running sequence's rank as overdue, with which it would preempt others once it waits again.
    pub fn reset_class(&mut self, id: SequenceId) {
        let sequence = self.live.get_mut(&id).expect("a running sequence");
        self.running.remove(sequence.class, id);
        sequence.class = sequence.asked_class;
        self.running.insert(sequence.class, id);
    }

    /// Counts generated tokens towards a tenant's share.
    pub fn charge(&mut self, account: Account, tokens: usize) {
        self.queue.tenants.charge(account, tokens);
    }

    pub fn end(&mut self, id: SequenceId, reason: EndReason) -> Option<Sequence> {
        self.release_followers(id);
        let sequence = self.take_out(id)?;
        self.reply_lengths.learn(sequence.generated(), reason);
        let choices = self.choices.get_mut(&id.request).expect("a live sequence's request");
        choices.live -= 1;
        if choices.live == 0 {
            self.choices.remove(&id.request);
            self.paused.remove(&id.request);
        }
        Some(sequence)
    }

    /// Prefetches what a commit and the next step's rows need outside the sequences themselves.
    pub fn prefetch_parts(&self, cache: &CacheManager) {
        for sequence in self.live.hot() {
            sequence.prefetch_parts();
            self.queue.tenants.prefetch(sequence.account);
        }
        self.live.hot().for_each(|sequence| cache.prefetch_for_commit(&sequence.context));
    }

    /// For each row of a commit.
    pub fn look_ahead(&self) {
        self.live.look_ahead(Sequence::HOT_BYTES);
    }

    fn take_out(&mut self, id: SequenceId) -> Option<Sequence> {
        let mut sequence = self.live.remove(&id)?;
        self.with_images -= usize::from(sequence.context.tokens.images.is_some());
        self.queue.remove(id);
        self.queue.tenants.leave(sequence.account);
        if self.running.remove(sequence.class, id) {
            self.limiter.stopped(sequence.tenant);
        }
        self.limiter.leave(&mut sequence);
        self.release_held(sequence.tenant);
        Some(sequence)
    }
}

impl Index<SequenceId> for Sequences {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.live[&id]
    }
}
