//! The KV cache's manager: which blocks each sequence holds, and what a prefix finds.
//!
//! The rest of the scheduler asks only whether a sequence can start or grow. What differs between kinds of layers is
//! in [`policy`], and in [`states`] for recurrent layers.

mod checkpoints;
mod context;
mod eviction;
mod groups;
mod hash;
mod held_states;
mod host;
mod index;
mod policy;
mod pool;
mod prefix;
mod retention;
mod states;
mod tables;
mod two_way;
mod use_order;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use paceline_core::{BlockCopy, BlockId, CacheShape, EndReason, SequenceId, TwoWay};

pub use self::context::Context;
use self::groups::Groups;
pub use self::hash::BlockHash;
use self::pool::BlockPool;
use self::retention::Retention;
use crate::config::Config;
use crate::prefetch::prefetch_end;

pub struct CacheManager {
    shape: CacheShape,
    prefix_caching: bool,
    two_way: TwoWay,
    groups: Groups,
    pool: BlockPool,
    retention: Retention,
    /// For each step in flight, the blocks that were given up while it was the newest. It may still use them.
    deferred_frees: VecDeque<Vec<(SequenceId, Vec<BlockId>)>>,
    /// For each prompt that is already in the next step, the block in which its chunk stops.
    blocks_in_progress: Vec<Option<BlockHash>>,
    /// With recurrent layers, the blocks that those chunks have reached or written a checkpoint after, each with its
    /// sequence and index. The last list is the next step's, and the others are of the steps in flight.
    blocks_ahead: VecDeque<Vec<(SequenceId, usize, BlockHash)>>,
}

impl CacheManager {
    pub fn new(shape: CacheShape, config: &Config) -> Self {
        Self {
            shape,
            prefix_caching: config.prefix_caching && config.two_way != TwoWay::Prompts,
            two_way: config.two_way,
            groups: Groups::new(shape),
            pool: BlockPool::new(shape),
            retention: Retention::new(config.keep_context, shape.block_size),
            deferred_frees: VecDeque::new(),
            blocks_in_progress: Vec::new(),
            blocks_ahead: VecDeque::from([Vec::new()]),
        }
    }

    pub fn shape(&self) -> CacheShape {
        self.shape
    }

    /// The blocks that no sequence holds.
    pub fn available(&self) -> usize {
        self.pool.available()
    }

    /// The share of the pool that sequences hold.
    pub fn usage(&self) -> f64 {
        self.pool.held() as f64 / self.shape.blocks as f64
    }

    /// The share of the host memory for evicted blocks that is in use.
    pub fn offload_usage(&self) -> f64 {
        self.pool.host.usage()
    }

    /// The blocks to keep free for each running sequence. With fewer, one would be preempted within a few steps.
    pub fn headroom(&self) -> usize {
        self.groups.count()
    }

    /// The blocks that a sequence of `len` tokens holds while it computes `position`.
    pub fn blocks_at(&self, position: usize, len: usize) -> usize {
        self.groups.held(position / self.shape.block_size, len.div_ceil(self.shape.block_size))
            + self.shape.state_blocks
    }

    /// Where a sequence that is preempted with `computed` of its `len` tokens can expect to go on.
    pub fn resume_position(&self, computed: usize, len: usize) -> usize {
        let reusable = if self.prefix_caching { computed.min(len - 1) } else { 0 };
        let unit = if self.has_states() { checkpoints::interval(self.shape.block_size) } else { self.shape.block_size };
        reusable - reusable % unit
    }

    /// The blocks that it lacks for its next input.
    pub fn blocks_to_grow(&self, context: &Context) -> usize {
        context.tables.missing(self.least_reach(context).div_ceil(self.shape.block_size))
    }

    /// Evicts what the next `blocks` allocations would, which is quicker all at once.
    pub fn make_room(&mut self, blocks: usize) {
        self.pool.make_room(blocks);
    }

    /// Takes blocks for `len` positions, as far as `spare` stay available. Returns how many of them it has room for.
    pub fn grow(&mut self, context: &mut Context, len: usize, spare: usize) -> usize {
        context.tables.grow(len, spare, &mut self.pool, context.id)
    }

    /// Comes before anything else that is done for a step. `offloads` says whether host memory is worth using.
    pub fn prepare_step(&mut self, now: Duration, offloads: bool) {
        self.pool.now = now;
        self.pool.offloads = offloads && self.shape.host_slots > 0;
    }

    /// The blocks that the next step has to copy so far.
    pub fn pending_copies(&self) -> usize {
        self.pool.host.pending_copies()
    }

    /// Returns the blocks that the step saves to host memory, and those that it restores.
    pub fn begin_step(&mut self) -> (Vec<BlockCopy>, Vec<BlockCopy>) {
        self.deferred_frees.push_back(Vec::new());
        self.blocks_in_progress.clear();
        self.blocks_ahead.push_back(Vec::new());
        self.pool.host.take_copies()
    }

    /// For the oldest step in flight.
    pub fn end_step(&mut self) {
        self.blocks_ahead.pop_front();
        for (holder, blocks) in self.deferred_frees.pop_front().expect("a step in flight") {
            self.pool.release(holder, &blocks);
        }
    }

    pub fn end_all_steps(&mut self) {
        while !self.deferred_frees.is_empty() {
            self.end_step();
        }
    }

    /// Prefetches a sequence's states, and what it uses at the end of a block if it is about to reach one.
    pub fn prefetch_for_commit(&self, context: &Context) {
        if self.has_states() {
            context.states.prefetch();
        }
        if (context.published_blocks + 1) * self.shape.block_size <= context.scheduled {
            prefetch_end(context.hashes());
            context.tables.prefetch_blocks();
        }
    }

    /// A step has computed the sequence's first `computed` positions.
    pub fn commit(&mut self, context: &mut Context, computed: usize) {
        self.publish(context, computed);
        // A row in flight begins at `computed` or later, so it reads none of these.
        let unneeded = context.tables.slide(computed, self.shape.block_size, &self.groups);
        self.pool.release(context.id, &unneeded);
        self.commit_states(context, computed);
    }

    /// Where a draft model that is at `position` can go on, since it has read the blocks between for other sequences.
    /// The last token is always left.
    pub fn skip_drafted(&self, context: &Context, position: usize) -> usize {
        let block_size = self.shape.block_size;
        let blocks = position / block_size..(context.tokens.len() - 1) / block_size;
        let last = blocks.take_while(|&index| self.is_drafted(context, index)).last();
        last.map_or(position, |index| (index + 1) * block_size)
    }

    /// Prefetches what [`Self::skip_drafted`] reads first.
    pub fn prefetch_drafted(&self, context: &Context, position: usize) {
        let block = context.tables.get(0, position / self.shape.block_size);
        block.into_iter().for_each(|block| self.pool.prefetch_block(block));
    }

    /// Whether a draft model has read the sequence's block at `index`.
    fn is_drafted(&self, context: &Context, index: usize) -> bool {
        context.tables.get(0, index).is_some_and(|block| self.pool.has_draft(block))
    }

    /// Notes the blocks that a draft model completes by reading these positions.
    pub fn mark_drafted(&mut self, context: &Context, positions: Range<usize>) {
        let indices = positions.start / self.shape.block_size..positions.end / self.shape.block_size;
        indices.filter_map(|index| context.tables.get(0, index)).for_each(|block| self.pool.mark_draft(block));
    }

    /// Its full blocks stay in the index, so resuming costs only those that are evicted meanwhile.
    pub fn preempt(&mut self, context: &mut Context) {
        context.expected_hits = self.resume_position(context.scheduled, context.tokens.len());
        context.expected_shared = 0;
        context.scheduled = 0;
        context.resumed = true;
        self.free_all(context);
    }

    pub fn finish(&mut self, context: &mut Context, reason: EndReason, now: Duration) {
        self.pool.now = now;
        self.retention.on_end(context, reason, &self.groups, &mut self.pool);
        self.free_all(context);
    }

    /// The blocks that it need not compute itself. Its last token is always computed, for its logits.
    fn reusable_blocks(&self, context: &Context) -> usize {
        if self.prefix_caching && !context.needs_prompt_logits {
            (context.tokens.len() - 1) / self.shape.block_size
        } else {
            0
        }
    }

    fn has_states(&self) -> bool {
        self.shape.state_blocks > 0
    }

    fn free_all(&mut self, context: &mut Context) {
        let mut blocks = context.tables.take();
        if self.has_states() {
            // A checkpoint is of no use without the blocks before it, nor they without it, so they age together.
            let checkpoints = context.states.for_next_turn().map(|blocks| context.hashes()[blocks - 1]);
            for checkpoint in checkpoints {
                self.pool.prefetch(self.groups.state_hashes(checkpoint));
                self.groups.state_hashes(checkpoint).for_each(|hash| self.pool.touch(hash));
            }
            blocks.extend(context.states.take());
        }
        self.free(context.id, blocks);
    }

    /// Frees blocks once no step can be using them.
    fn free(&mut self, holder: SequenceId, blocks: Vec<BlockId>) {
        match self.deferred_frees.back_mut() {
            _ if blocks.is_empty() => {}
            Some(newest) => newest.push((holder, blocks)),
            None => self.pool.release(holder, &blocks),
        }
    }
}
