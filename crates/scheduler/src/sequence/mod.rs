//! One choice of a request: its tokens, how far they are computed, and its rows.

mod prefix;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use paceline_core::{BlockId, Draw, History, Input, Row, Sampling, Scoring, SequenceId, TokenId};

use self::prefix::Prefix;
pub use self::prefix::shares_unwritten;
use crate::blocks::BlockPool;
use crate::key::Key;
use crate::lookup::Lookup;
use crate::pace::Reading;
use crate::queue::Class;
use crate::tables::Tables;
use crate::tenants::Account;
use crate::text::Text;
use crate::{Event, Request, Timeline};

/// Of the sequences that run, the one with the highest rank is preempted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub class: Class,
    pub id: SequenceId,
}

pub struct Sequence {
    pub rank: Rank,
    pub account: Account,
    /// It cannot get its first token in time.
    pub late: bool,
    pub waiting_since: Duration,
    pub text: Text,
    pub max_tokens: usize,
    /// The first choice of a prompt reports that prompt's tokens, once.
    pub reports_prompt: bool,
    /// The later choices that stay out of the queue until this one has scored their prompt. They then find it in the
    /// prefix cache, and the client has its scores first.
    pub followers: usize,
    /// It is one of those.
    pub follows: bool,
    /// Prompt tokens that the prefix cache gave it before any preemption.
    pub cached_tokens: Option<usize>,
    /// Of an admitted prompt's first choice: whether it goes on with an earlier request's conversation.
    pub returning: Option<bool>,
    /// Positions that are in the cache, or will be after the steps in flight.
    pub planned: usize,
    /// The most positions that it has had in the cache after a step.
    pub furthest: usize,
    pub draws_in_flight: usize,
    /// It gets no row until the mask for its next token is ready.
    pub awaits_mask: bool,
    /// When it last got a token.
    pub last_token: Option<Duration>,
    /// Guesses at the next tokens.
    pub drafts: Vec<TokenId>,
    pub lookup: Option<Box<Lookup>>,
    /// Its latest row had a mask.
    pub masked: bool,
    pub tables: Tables,
    pub prefix: Prefix,
    sampling: Sampling,
    seed: u64,
    /// The prompt positions whose next token is still to be scored, and how many others to list.
    unscored: (Range<usize>, usize),
}

impl Sequence {
    pub fn new(id: SequenceId, request: &Request, account: Account, root: Key, arrived: Duration) -> Self {
        let (prompt, choice) = (&request.prompts[id.choice / request.seeds.len()], id.choice % request.seeds.len());
        let scored = request.score_prompt.filter(|_| choice == 0);
        Self {
            rank: Rank { class: Class { tier: request.tier, priority: request.priority }, id },
            account,
            late: false,
            waiting_since: arrived,
            text: Text { prompt: Arc::clone(&prompt.tokens), output: Vec::new() },
            max_tokens: prompt.max_tokens,
            reports_prompt: choice == 0,
            followers: if scored.is_some() { request.seeds.len() - 1 } else { 0 },
            follows: request.score_prompt.is_some() && choice > 0,
            cached_tokens: None,
            returning: None,
            planned: 0,
            furthest: 0,
            draws_in_flight: 0,
            awaits_mask: false,
            last_token: None,
            drafts: Vec::new(),
            lookup: None,
            masked: false,
            tables: Tables::default(),
            prefix: Prefix::new(root),
            sampling: request.sampling.clone(),
            seed: request.seeds[choice],
            unscored: scored.map_or((0..0, 0), |top| (0..prompt.tokens.len() - 1, top)),
        }
    }

    /// Counts as much of its prompt as has been read, in the timeline and in an event alike.
    pub fn report_prompt(&mut self, timeline: &mut Timeline) -> Option<Event> {
        self.reports_prompt = false;
        let tokens = self.furthest.min(self.text.prompt.len());
        let cached = self.cached_tokens.unwrap_or(0).min(tokens);
        let unread = self.text.prompt.len() - tokens;
        timeline.prompt_tokens -= unread;
        timeline.unread_tokens += unread;
        timeline.cached_tokens += cached;
        (tokens > 0).then_some(Event::PromptRead { tokens, cached })
    }

    /// The tokens that the host knows.
    pub fn len(&self) -> usize {
        self.text.len()
    }

    /// The inputs that it could be given now. The last may be a token that is still being drawn.
    pub fn remaining(&self) -> usize {
        if self.awaits_mask {
            return 0;
        }
        let draws_again = self.draws_in_flight > 0 && self.text.output.len() + self.draws_in_flight < self.max_tokens;
        // Drafts in flight put `planned` ahead of all this, so nothing is built on a guess.
        (self.len() + usize::from(draws_again)).saturating_sub(self.planned)
    }

    /// The most guesses that its next row could use.
    pub fn room_for_drafts(&self) -> usize {
        self.max_tokens.saturating_sub(self.text.output.len() + self.draws_in_flight + 1)
    }

    /// Whether it generates tokens after its first, and so has a rate.
    pub fn streams(&self) -> bool {
        self.max_tokens > 1
    }

    /// What it is expected still to read before it decodes.
    pub fn reading(&self) -> Reading {
        let decodes = !self.tables.is_empty() && self.planned + usize::from(!self.text.output.is_empty()) >= self.len();
        let position = if decodes { self.len() } else { self.planned.max(self.prefix.expected_hits) };
        Reading { position, remaining: self.len() - position }
    }

    pub fn unread(&self) -> usize {
        self.reading().remaining
    }

    pub fn give_up_blocks(&mut self, prefix_caching: bool) -> Vec<BlockId> {
        self.prefix.expected_hits = if prefix_caching { self.planned.min(self.len() - 1) } else { 0 };
        (self.planned, self.prefix.held_hits, self.prefix.resumed) = (0, 0, true);
        self.tables.take()
    }

    /// The blocks that it lacks for its next input.
    pub fn missing_blocks(&self, block_size: usize) -> usize {
        if self.remaining() > 0 { self.tables.missing(self.planned / block_size + 1) } else { 0 }
    }

    /// Plans its next inputs: at most `budget` of them, and as many as it has blocks for or can take while `spare`
    /// stay available. `None` if that is not even one.
    pub fn next_row(&mut self, budget: usize, spare: usize, pool: &mut BlockPool) -> Option<Row> {
        self.skip_filled(pool);
        let (start, mut drafts) = (self.planned, std::mem::take(&mut self.drafts));
        let reach = self.tables.grow(start + budget.min(self.remaining() + drafts.len()), spare, pool, self.rank.id);
        if reach == start {
            return None;
        }
        let end = self.claim_shared(start..reach.min(start + self.remaining()), pool);
        let draws = end >= self.len() && self.max_tokens > 0;
        drafts.truncate(if draws { reach - end } else { 0 });

        self.planned = end + drafts.len();
        self.draws_in_flight += usize::from(draws);
        Some(Row {
            sequence: self.rank.id,
            position: start,
            tables: self.tables.share(),
            scoring: self.take_scoring(start..end).map(Box::new),
            draw: draws.then(|| self.draw(start, drafts.len())),
            input: if start < self.len() {
                let mut tokens = self.text.copy(start..end);
                tokens.append(&mut drafts);
                Input::Tokens(tokens)
            } else {
                Input::LastSampled
            },
        })
    }

    fn take_scoring(&mut self, inputs: Range<usize>) -> Option<Scoring> {
        let (unscored, top) = self.unscored.clone();
        let scored = unscored.start..unscored.end.min(inputs.end);
        if scored.is_empty() {
            return None;
        }
        self.unscored.0.start = scored.end;
        Some(Scoring {
            first: scored.start - inputs.start,
            targets: self.text.prompt[scored.start + 1..=scored.end].to_vec(),
            top,
        })
    }

    fn draw(&self, position: usize, drafts: usize) -> Draw {
        let history = || History {
            prompt: Arc::clone(&self.text.prompt),
            output: self.text.output[..position.saturating_sub(self.text.prompt.len())].to_vec(),
        };
        let history = self.sampling.has_penalties().then(history).map(Box::new);
        Draw { sampling: self.sampling.clone(), seed: self.seed, drafts, history }
    }
}
