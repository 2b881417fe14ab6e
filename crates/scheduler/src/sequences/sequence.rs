//! One choice of a request: how far it has come, and its rows.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use paceline_core::{Adapter, Draw, History, Input, Pooling, Row, Sampling, Scoring, SequenceId, TokenId};

use super::encoding::{Encoding, Taken, work_left};
use crate::budget::Prefill;
use crate::cache::{BlockHash, CacheManager, Context};
use crate::drafter::{DeviceDraft, Drafter};
use crate::fair_share::{Contender, RightOfWay};
use crate::prefetch::{prefetch, prefetch_counts};
use crate::queue::{Account, Class};
use crate::record::PromptTokens;
use crate::request::Request;
use crate::tokens::Tokens;

/// A row with penalties copies the output. Past this many tokens, the processor reads ahead by itself.
const PREFETCHED_HISTORY: usize = 256;

/// The fields that every step uses come first, so that they share few lines of the processor's cache.
#[repr(C)]
pub(crate) struct Sequence {
    /// It differs from `class` once the sequence has been admitted for being overdue.
    pub asked_class: Class,
    pub account: Account,
    /// It holds until its first token.
    pub right_of_way: Option<RightOfWay>,
    pub max_tokens: usize,
    /// Tokens that steps in flight are sampling for it.
    pub draws_in_flight: usize,
    /// The most positions that it has had in the cache after a step.
    furthest: usize,
    sampling: Sampling,
    seed: u64,
    /// The prompt positions whose next token is still to be scored.
    unscored: Range<usize>,
    pub encoding: Option<Encoding>,
    pooling: Option<Pooling>,
    /// It gets no row until the mask for its next token is ready.
    pub awaits_mask: bool,
    /// It is its prompt's first choice, and has not yet reported that prompt's tokens.
    reports_prompt: bool,
    adapter: Option<Adapter>,
    /// The draft tokens for its next row, or placeholders for those of a `device_draft`.
    pub drafts: Vec<TokenId>,
    pub drafter: Option<Box<dyn Drafter>>,
    pub device_draft: Option<Box<DeviceDraft>>,
    pub context: Context,
    pub class: Class,
    /// Its tenant's index in the [`super::Limiter`].
    pub tenant: usize,
    pub(super) has_permit: bool,
    /// It has been stopped for another's right of way.
    pub has_yielded: bool,
    /// It has had to sit steps out, so its rate says nothing about their length.
    pub was_interrupted: bool,
    pub arrived: Duration,
    /// It cannot get its first token in time.
    pub(super) late: bool,
    pub(super) waiting_since: Duration,
    /// The later choices that stay out of the queue until this one has scored their prompt. They then find it in the
    /// prefix cache, and the client has its scores first.
    pub(super) followers: usize,
    /// It is such a later choice.
    pub(super) follows: bool,
    /// How many of the likeliest tokens each score lists.
    top_scores: usize,
}

impl Sequence {
    pub const HOT_BYTES: usize = offset_of!(Self, context) + Context::HOT_BYTES;

    pub fn new(
        id: SequenceId,
        request: &Request,
        account: Account,
        tenant: usize,
        root: BlockHash,
        arrived: Duration,
    ) -> Self {
        let class = Class { tier: request.tier, priority: request.priority };
        let prompt = &request.prompts[id.choice / request.seeds.len()];
        let choice = id.choice % request.seeds.len();
        let scores = request.score_prompt.is_some() && choice == 0;
        let unscored = if scores { 0..prompt.tokens.len() - 1 } else { 0..0 };
        let tokens = Tokens { prompt: Arc::clone(&prompt.tokens), output: Vec::new(), images: prompt.images.clone() };
        Self {
            context: Context::new(id, tokens, root, !unscored.is_empty(), request.has_grammar),
            class,
            asked_class: class,
            tenant,
            has_permit: false,
            right_of_way: None,
            has_yielded: false,
            was_interrupted: false,
            account,
            arrived,
            max_tokens: prompt.max_tokens,
            draws_in_flight: 0,
            awaits_mask: false,
            drafts: Vec::new(),
            drafter: None,
            device_draft: None,
            encoding: None,
            pooling: prompt.pooling,
            adapter: request.adapter.clone(),
            late: false,
            waiting_since: arrived,
            followers: if scores { request.seeds.len() - 1 } else { 0 },
            follows: request.score_prompt.is_some() && choice > 0,
            reports_prompt: choice == 0,
            furthest: 0,
            sampling: request.sampling.clone(),
            seed: request.seeds[choice],
            unscored,
            top_scores: request.score_prompt.unwrap_or(0),
        }
    }

    pub fn id(&self) -> SequenceId {
        self.context.id
    }

    /// The tokens that the host knows.
    pub fn len(&self) -> usize {
        self.context.tokens.len()
    }

    pub fn prompt_len(&self) -> usize {
        self.context.tokens.prompt.len()
    }

    pub fn generated(&self) -> usize {
        self.context.tokens.output.len()
    }

    pub fn adapter_id(&self) -> Option<u64> {
        self.adapter.as_ref().map(|adapter| adapter.0.id)
    }

    pub fn is_late(&self) -> bool {
        self.late
    }

    pub fn contender(&self) -> Contender {
        Contender { id: self.id(), class: self.asked_class, account: self.account, right_of_way: self.right_of_way }
    }

    pub fn reports_prompt(&self) -> bool {
        self.reports_prompt
    }

    /// Whether it generates tokens after its first, and so has a rate.
    pub fn streams(&self) -> bool {
        self.max_tokens > 1
    }

    /// The inputs that it could be given now. The last may be a token that is still being sampled.
    pub fn ready_inputs(&self) -> usize {
        if self.awaits_mask {
            return 0;
        }
        let draws_again = self.draws_in_flight > 0 && self.generated() + self.draws_in_flight < self.max_tokens;
        // Drafts in flight put `scheduled` ahead of all this, so nothing is built on a draft that is not yet accepted.
        (self.len() + usize::from(draws_again)).saturating_sub(self.context.scheduled)
    }

    /// The most draft tokens that its next row could use.
    pub fn room_for_drafts(&self) -> usize {
        self.max_tokens.saturating_sub(self.generated() + self.draws_in_flight + 1)
    }

    /// What it is expected still to compute of the tokens that the host knows.
    pub fn expected_prefill(&self) -> Prefill {
        let position = self.context.expected_position().min(self.len());
        Prefill { position, remaining: self.len() - position, encoding: self.encoding_left(position) }
    }

    pub fn pools(&self) -> bool {
        self.pooling.is_some()
    }

    /// The work that its images need before it can go on from `position`.
    pub fn encoding_left(&self, position: usize) -> usize {
        if self.context.tokens.images.is_none() {
            0
        } else {
            work_left(self.encoding.as_ref(), &self.context, position)
        }
    }

    /// Prefetches what each step uses outside the sequence itself.
    pub fn prefetch_parts(&self) {
        self.context.prefetch_parts();
        self.drafter.as_deref().into_iter().for_each(prefetch);
        self.device_draft.as_deref().into_iter().for_each(prefetch);
        if self.sampling.has_penalties() {
            let Tokens { prompt, output, .. } = &self.context.tokens;
            prefetch_counts(prompt);
            prefetch(&output[..output.len().min(PREFETCHED_HISTORY)]);
        }
    }

    /// A row with at most `budget` of that work. `None` unless it has a lane.
    pub fn image_row(&mut self, budget: usize, taken: &mut Taken) -> Option<Row> {
        let input = Input::Images(taken.slices(self.encoding.as_mut()?, &self.context, budget));
        Some(Row::bare(self.id(), self.context.scheduled, input, self.context.tables()))
    }

    /// Schedules its next inputs: at most `budget` of them, and as many as it has blocks for or can take while `spare`
    /// stay available. `None` if that is not even one.
    pub fn next_row(&mut self, budget: usize, spare: usize, cache: &mut CacheManager) -> Option<Row> {
        cache.skip_filled(&mut self.context);
        let start = self.context.scheduled;
        let ready = self.ready_inputs();
        let mut drafts = std::mem::take(&mut self.drafts);
        let wanted = cache
            .last_cut(&self.context, start + budget.min(ready + drafts.len()))
            .max(cache.least_reach(&self.context));
        let reach = cache.grow(&mut self.context, wanted, spare);
        let reach = cache.last_cut(&self.context, reach);
        if reach == start {
            return None;
        }
        let end = cache.claim(&mut self.context, start..reach.min(start + ready));
        let draws = end >= self.len() && self.max_tokens > 0;
        drafts.truncate(if draws { reach - end } else { 0 });
        drafts.truncate(cache.make_room_for_drafts(&mut self.context, drafts.len(), spare));
        let states = cache.row_states(&mut self.context, start..end, draws.then_some(drafts.len()), spare);

        self.context.scheduled = end + drafts.len();
        self.draws_in_flight += usize::from(draws);
        self.right_of_way.take_if(|_| end >= self.context.tokens.len());
        let drafting = self.device_draft.as_mut().and_then(|own| own.for_row(&self.context, cache, end, drafts.len()));
        Some(Row {
            drafting,
            adapter: self.adapter.clone(),
            images: self.context.tokens.images.clone(),
            pooling: self.pooling.filter(|_| end >= self.len()),
            states,
            sequence: self.id(),
            position: start,
            tables: self.context.tables(),
            scoring: self.take_scoring(start..end).map(Box::new),
            draw: draws.then(|| self.draw(start, drafts.len())),
            input: if start < self.len() {
                let [of_prompt, of_output] = self.context.tokens.parts(start..end);
                Input::Tokens([of_prompt, of_output, &drafts].concat())
            } else {
                Input::LastSampled
            },
        })
    }

    /// Takes in a finished row, whose inputs without its drafts reach `end`. `drafts` is `Some` if it sampled.
    /// Returns the positions that are now in the cache.
    pub fn advance(&mut self, end: usize, drafts: Option<usize>, tokens: &[TokenId]) -> usize {
        self.furthest = self.furthest.max(end);
        self.context.tokens.output.extend(tokens);
        // Each token after the first means that one draft was accepted.
        let computed = end + tokens.len().saturating_sub(1);
        if let Some(drafts) = drafts {
            self.draws_in_flight -= 1;
            if drafts > 0 {
                self.context.scheduled = computed;
                self.device_draft.iter_mut().for_each(|own| own.after_guesses(end, drafts, computed));
            }
        }
        computed
    }

    /// For when it gives up its blocks.
    pub(super) fn drop_drafts(&mut self) {
        self.drafts.clear();
        self.device_draft.iter_mut().for_each(|own| own.restart());
    }

    /// Forgets that its row in flight samples, so that it computes the input at `position` again.
    pub fn withdraw_draw(&mut self, position: usize) {
        self.context.scheduled = position;
        self.draws_in_flight -= 1;
    }

    /// Once for each prompt, when it has been computed or given up.
    pub fn take_prompt_report(&mut self) -> Option<PromptTokens> {
        std::mem::take(&mut self.reports_prompt).then(|| {
            let read = self.furthest.min(self.prompt_len());
            PromptTokens { read, cached: self.context.cached_tokens().min(read), unread: self.prompt_len() - read }
        })
    }

    fn take_scoring(&mut self, inputs: Range<usize>) -> Option<Scoring> {
        let scored = self.unscored.start..self.unscored.end.min(inputs.end);
        if scored.is_empty() {
            return None;
        }
        self.unscored.start = scored.end;
        self.context.needs_prompt_logits = !self.unscored.is_empty();
        Some(Scoring {
            first: scored.start - inputs.start,
            targets: self.context.tokens.prompt[scored.start + 1..=scored.end].to_vec(),
            top: self.top_scores,
        })
    }

    fn draw(&self, position: usize, drafts: usize) -> Draw {
        let Tokens { prompt, output, .. } = &self.context.tokens;
        let history =
            || History { prompt: Arc::clone(prompt), output: output[..position.saturating_sub(prompt.len())].to_vec() };
        let history = self.sampling.has_penalties().then(history).map(Box::new);
        Draw { sampling: self.sampling.clone(), seed: self.seed, drafts, history }
    }
}
