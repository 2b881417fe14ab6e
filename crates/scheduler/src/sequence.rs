//! One choice of a request: its tokens, how far they are computed, and its block table.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use paceline_core::{BlockId, BlockTable, Draw, History, Input, Row, Sampling, Scoring, SequenceId, TokenId};

use crate::Request;
use crate::blocks::{BlockPool, Key};
use crate::pace::Reading;
use crate::queue::Class;
use crate::tenants::Account;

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
    pub prompt: Arc<[TokenId]>,
    pub output: Vec<TokenId>,
    pub max_tokens: usize,
    /// The first choice of a prompt reports that prompt's tokens, once.
    pub reports_prompt: bool,
    /// Prompt tokens that the prefix cache gave it when it was first admitted.
    pub cached_tokens: Option<usize>,
    /// For forecasts: the tokens that it is expected not to compute, and the blocks of those that others hold.
    expected_hits: usize,
    pub held_hits: usize,
    /// Positions that are in the cache, or will be after the steps in flight.
    pub planned: usize,
    pub draws_in_flight: usize,
    /// Guesses at the next tokens.
    pub drafts: Vec<TokenId>,
    pub table: Vec<BlockId>,
    sampling: Arc<Sampling>,
    seed: u64,
    /// The prompt positions whose next token is still to be scored, and how many others to list.
    unscored: (Range<usize>, usize),
    /// The key before its first block, then that of each full block so far.
    keys: Vec<Key>,
    /// Leading blocks of `table` that other sequences may be filling too.
    shared_blocks: usize,
    /// Leading blocks of `table` that the index has been offered.
    published_blocks: usize,
}

impl Sequence {
    pub fn new(id: SequenceId, request: &Request, root: Key, arrived: Duration) -> Self {
        let (prompt, choice) = (&request.prompts[id.choice / request.seeds.len()], id.choice % request.seeds.len());
        Self {
            rank: Rank { class: Class { tier: request.tier, priority: request.priority }, id },
            account: Account { tier: request.tier, names: [&request.tenant, &request.user].map(Arc::clone) },
            late: false,
            expected_hits: 0,
            held_hits: 0,
            waiting_since: arrived,
            prompt: Arc::clone(&prompt.tokens),
            output: Vec::new(),
            max_tokens: prompt.max_tokens,
            reports_prompt: choice == 0,
            cached_tokens: None,
            planned: 0,
            draws_in_flight: 0,
            drafts: Vec::new(),
            table: Vec::new(),
            sampling: Arc::clone(&request.sampling),
            seed: request.seeds[choice],
            unscored: request.score_prompt.map_or((0..0, 0), |top| (0..prompt.tokens.len() - 1, top)),
            keys: vec![root],
            shared_blocks: 0,
            published_blocks: 0,
        }
    }

    /// The tokens that the host knows.
    pub fn len(&self) -> usize {
        self.prompt.len() + self.output.len()
    }

    /// The inputs that it could be given now. The last may be a token that is still being drawn.
    pub fn remaining(&self) -> usize {
        let draws_again = self.draws_in_flight > 0 && self.output.len() + self.draws_in_flight < self.max_tokens;
        // Drafts in flight put `planned` ahead of all this, so nothing is built on a guess.
        (self.len() + usize::from(draws_again)).saturating_sub(self.planned)
    }

    /// Whether it generates tokens after its first, and so has a rate.
    pub fn streams(&self) -> bool {
        self.max_tokens > 1
    }

    /// What it is expected still to read before it decodes.
    pub fn reading(&self) -> Reading {
        let decodes = !self.table.is_empty() && self.planned + usize::from(!self.output.is_empty()) >= self.len();
        let position = if decodes { self.len() } else { self.planned.max(self.expected_hits) };
        Reading { position, remaining: self.len() - position }
    }

    pub fn unread(&self) -> usize {
        self.reading().remaining
    }

    /// Looks its prompt up in the index. A later choice will also find what the first has put there.
    pub fn expect_hits(&mut self, pool: &BlockPool, prefix_caching: bool) {
        let hits = if self.reports_prompt {
            let shareable = self.shareable(pool, prefix_caching);
            [BlockPool::has, BlockPool::is_held].map(|found| shareable.iter().filter(|&&key| found(pool, key)).count())
        } else {
            [self.shareable_blocks(pool, prefix_caching); 2]
        };
        (self.expected_hits, self.held_hits) = (hits[0] * pool.block_size(), hits[1]);
    }

    pub fn give_up_blocks(&mut self, prefix_caching: bool) -> Vec<BlockId> {
        self.expected_hits = if prefix_caching { self.planned.min(self.len() - 1) } else { 0 };
        (self.planned, self.held_hits) = (0, 0);
        std::mem::take(&mut self.table)
    }

    /// Whether its next input falls beyond its block table.
    pub fn needs_block(&self, block_size: usize) -> bool {
        self.remaining() > 0 && self.planned >= self.table.len() * block_size
    }

    /// How many of the pool's available blocks `take_blocks` would use.
    pub fn blocks_needed(&mut self, pool: &BlockPool, prefix_caching: bool) -> usize {
        let held_already = self.shareable(pool, prefix_caching).iter().filter(|&&key| pool.is_held(key)).count();
        self.len().div_ceil(pool.block_size()) - held_already
    }

    /// Takes blocks for all its tokens, from the index where it can.
    pub fn take_blocks(&mut self, pool: &mut BlockPool, prefix_caching: bool) {
        let (id, block_size) = (self.rank.id, pool.block_size());
        // Every hit is held before anything is allocated, which might evict one.
        let shareable = self.shareable(pool, prefix_caching);
        let found: Vec<(Key, Option<BlockId>)> = shareable.iter().map(|&key| (key, pool.share(key))).collect();
        self.expected_hits = found.iter().filter(|(_, block)| block.is_some()).count() * block_size;
        self.cached_tokens.get_or_insert(self.expected_hits);
        for (key, block) in found {
            self.table.push(block.unwrap_or_else(|| {
                let block = pool.allocate(id);
                pool.publish(block, key, 0);
                block
            }));
        }
        (self.shared_blocks, self.published_blocks, self.planned) = (self.table.len(), self.table.len(), 0);
        self.table.resize_with(self.len().div_ceil(block_size), || pool.allocate(id));
    }

    /// Moves past the positions that the cache has, or that other sequences' rows write.
    pub fn skip_filled(&mut self, pool: &BlockPool) {
        let block_size = pool.block_size();
        for index in self.planned / block_size..self.shared_blocks {
            let filled = pool.filled(self.table[index]);
            self.planned = index * block_size + filled;
            if filled < block_size {
                break;
            }
        }
    }

    /// Plans its next inputs, at most `budget` of them and at least one. Its table must hold them.
    pub fn next_row(&mut self, budget: usize, pool: &mut BlockPool) -> Row {
        self.skip_filled(pool);
        let start = self.planned;
        let end = self.claim_shared(start..start + self.remaining().min(budget), pool);
        let draws = end >= self.len() && self.max_tokens > 0;
        let mut drafts = std::mem::take(&mut self.drafts);
        let room = (start + budget).min(self.table.len() * pool.block_size()) - end;
        drafts.truncate(if draws { room } else { 0 });

        self.planned = end + drafts.len();
        self.draws_in_flight += usize::from(draws);
        Row {
            sequence: self.rank.id,
            position: start,
            tables: vec![BlockTable::whole(self.table[..self.planned.div_ceil(pool.block_size())].to_vec())],
            scoring: self.take_scoring(start..end),
            draw: draws.then(|| self.draw(start, drafts.len())),
            input: if start < self.len() {
                Input::Tokens(self.tokens(start..end).chain(drafts).collect())
            } else {
                Input::LastSampled
            },
        }
    }

    /// Offers the index every further block that its first `computed` positions fill.
    pub fn publish(&mut self, computed: usize, pool: &mut BlockPool) {
        let block_size = pool.block_size();
        while self.published_blocks < computed / block_size {
            let index = self.published_blocks;
            let key = self.keys(index + 1, block_size)[index];
            pool.publish(self.table[index], key, block_size);
            self.published_blocks += 1;
        }
    }

    fn tokens(&self, positions: Range<usize>) -> impl Iterator<Item = TokenId> {
        positions.map(|at| self.prompt.get(at).copied().unwrap_or_else(|| self.output[at - self.prompt.len()]))
    }

    fn shareable(&mut self, pool: &BlockPool, prefix_caching: bool) -> &[Key] {
        self.keys(self.shareable_blocks(pool, prefix_caching), pool.block_size())
    }

    /// The blocks that it need not compute itself. Logits come only from computing, so
    /// that leaves out its last token, and a prompt that is still to be scored.
    fn shareable_blocks(&self, pool: &BlockPool, prefix_caching: bool) -> usize {
        if prefix_caching && self.unscored.0.is_empty() { (self.len() - 1) / pool.block_size() } else { 0 }
    }

    fn keys(&mut self, blocks: usize, block_size: usize) -> &[Key] {
        for index in self.keys.len() - 1..blocks {
            let key = self.keys[index].child(self.tokens(index * block_size..(index + 1) * block_size));
            self.keys.push(key);
        }
        &self.keys[1..=blocks]
    }

    /// Marks `positions` as filled in shared blocks, and returns where the row must end: before a
    /// block that is written already, which others may be reading.
    fn claim_shared(&mut self, positions: Range<usize>, pool: &mut BlockPool) -> usize {
        let block_size = pool.block_size();
        for index in positions.start / block_size..positions.end.div_ceil(block_size).min(self.shared_blocks) {
            let (block, block_start) = (self.table[index], index * block_size);
            if block_start + pool.filled(block) > positions.start.max(block_start) {
                return block_start;
            }
            let taken_over = pool.fill(block, block_size.min(positions.end - block_start), self.rank.id);
            self.cached_tokens = self.cached_tokens.map(|cached| cached.saturating_sub(taken_over));
        }
        positions.end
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
            targets: self.prompt[scored.start + 1..=scored.end].to_vec(),
            top,
        })
    }

    fn draw(&self, position: usize, drafts: usize) -> Draw {
        let history = || History { tokens: self.tokens(0..position).collect(), prompt_len: self.prompt.len() };
        let history = self.sampling.has_penalties().then(history);
        Draw { sampling: Arc::clone(&self.sampling), seed: self.seed, drafts, history }
    }
}
