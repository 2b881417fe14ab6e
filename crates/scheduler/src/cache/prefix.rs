//! How a sequence comes by the blocks that others have computed, or are computing.
//!
//! Where all layers see the whole context, a prompt's blocks enter the index at admission, before they are written.
//! Any holder may then write the next positions, and the others skip what is written.
//!
//! A window's blocks come and go, so a model with windows indexes a block only once a scheduled step fills it. Prompts
//! that are computed together swap their own blocks for those as they appear.
//!
//! With recurrent layers too, blocks are indexed only then, and a hit must end at a checkpoint of the state.
//! Nor can rows take turns at an image whose tokens see each other.

use std::ops::Range;

use paceline_core::{BlockId, BlockTable, TwoWay};
use smallvec::SmallVec;

use super::CacheManager;
use super::context::Context;
use super::hash::BlockHash;
use super::pool::Found;
use super::tables::Tables;

impl CacheManager {
    /// Done at arrival, so that no step waits for it.
    pub fn hash_prompt(&self, context: &mut Context) {
        context.hash_blocks(self.reusable_blocks(context), self.shape.block_size);
    }

    /// Looks a new prompt up in the index, for forecasts.
    pub fn expect_hits(&self, context: &mut Context) {
        let reused = self.reused_blocks(context);
        let missing = self.needed(context, reused).filter(|&(_, hash)| !self.pool.can_find(hash)).count();
        context.expected_hits = (reused - missing) * self.shape.block_size;
        context.expected_shared = self.held_by_others(context, reused);
    }

    /// The same for a prompt's later choice, which will find whatever the first choice puts there.
    pub fn expect_sibling_hits(&self, context: &mut Context) {
        let blocks = self.reusable_blocks(context);
        let lasting_groups = self.groups.iter().filter(|(_, policy)| !policy.frees_blocks()).count();
        context.expected_hits = blocks * self.shape.block_size;
        context.expected_shared = blocks * lasting_groups;
    }

    /// How many of the available blocks [`Self::admit`] would take.
    pub fn blocks_to_admit(&self, context: &mut Context) -> usize {
        let reused = self.reused_blocks(context);
        let more_states = context.states.reserved() - 1 + usize::from(reused > 0);
        self.blocks_at(reused * self.shape.block_size, context.tokens.len()) + more_states * self.shape.state_blocks
            - self.held_by_others(context, reused)
    }

    /// Gives a sequence its first blocks, from the index where it can.
    pub fn admit(&mut self, context: &mut Context, is_first_choice: bool) {
        let block_size = self.shape.block_size;
        let is_new = !context.was_admitted();
        let reused = self.reused_blocks(context);
        let cached_blocks =
            if self.has_states() { self.cached_blocks(context, self.reusable_blocks(context)) } else { 0 };
        let len = context.tokens.len().div_ceil(block_size);
        let claims: Vec<Range<usize>> = self.groups.iter().map(|(_, policy)| policy.held(reused, len)).collect();

        // Every hit is held before anything is allocated, since an allocation might evict one.
        let needed: Vec<_> = self.needed(context, reused).collect();
        let found: Vec<_> = needed.iter().map(|&(_, hash)| self.pool.find(hash)).collect();
        let misses = found.iter().filter(|found| found.is_none()).count();
        context.expected_hits = (reused - misses) * block_size;
        context.cached_tokens.get_or_insert(context.expected_hits);

        let in_pool = found.iter().filter(|found| matches!(found, Some(Found::InPool(_)))).count();
        self.pool.make_room(claims.iter().map(Range::len).sum::<usize>().saturating_sub(in_pool));
        let table = |claim: &Range<usize>| BlockTable { skipped: claim.start, blocks: Vec::with_capacity(claim.len()) };
        let mut tables: Vec<BlockTable> = claims.iter().map(table).collect();
        let mut checkpoint = Vec::new();
        for (&(group, hash), &found) in needed.iter().zip(&found) {
            let blocks = tables.get_mut(group).map_or(&mut checkpoint, |table| &mut table.blocks);
            blocks.push(self.pool.obtain(hash, found, context.id));
        }
        for (table, claim) in tables.iter_mut().zip(claims) {
            table.blocks.resize_with(claim.len(), || self.pool.allocate(context.id));
        }
        context.tables = Tables::new(tables);
        context.published_blocks = reused;
        context.shared_blocks = if self.indexes_unwritten() { reused } else { 0 };
        context.scheduled = (reused - context.shared_blocks) * block_size;

        if self.has_states() {
            self.admit_states(context, checkpoint, cached_blocks);
        }

        if is_new && is_first_choice {
            let hits = needed.iter().zip(found).filter_map(|(&(_, hash), found)| found.map(|_| hash));
            self.retention.on_admission(context, hits, &mut self.pool);
        }
    }

    /// Moves past the positions of its shared blocks that are written, or that another sequence's row writes.
    pub fn skip_filled(&self, context: &mut Context) {
        let block_size = self.shape.block_size;
        if context.scheduled >= context.shared_blocks * block_size {
            return;
        }
        for index in context.scheduled / block_size..context.shared_blocks {
            let filled = self.pool.filled(shared_block(context, index));
            context.scheduled = index * block_size + filled;
            if filled < block_size {
                break;
            }
        }
    }

    /// Marks `positions` as filled in shared blocks, and returns where the row must end: before a block that is
    /// written already, which others may be reading.
    pub fn claim(&mut self, context: &mut Context, positions: Range<usize>) -> usize {
        let block_size = self.shape.block_size;
        for index in positions.start / block_size..positions.end.div_ceil(block_size).min(context.shared_blocks) {
            let block = shared_block(context, index);
            let block_start = index * block_size;
            if block_start + self.pool.filled(block) > positions.start.max(block_start) {
                return block_start;
            }
            let taken_over = self.pool.fill(block, block_size.min(positions.end - block_start), context.id);
            context.cached_tokens = context.cached_tokens.map(|cached| cached.saturating_sub(taken_over));
        }
        positions.end
    }

    /// Whether a running prompt can find blocks that were not in the index at its admission.
    pub fn has_late_hits(&self) -> bool {
        !self.indexes_unwritten()
    }

    /// Moves a running prompt past the blocks that others have filled since its admission.
    pub fn take_late_hits(&mut self, context: &mut Context) {
        let block_size = self.shape.block_size;
        let from = context.scheduled;
        let mut unneeded = Vec::new();
        let limit = if self.has_states() { self.take_late_checkpoint(context) } else { usize::MAX };
        while let Some(hash) = self.next_hash(context)
            && context.scheduled < limit
            && (0..self.groups.count()).all(|group| self.pool.has(hash.in_group(group)))
        {
            let index = context.scheduled / block_size;
            for group in 0..self.groups.count() {
                let block = self.pool.share(hash.in_group(group)).expect("an indexed block");
                unneeded.extend(context.tables.replace(group, index, block));
            }
            context.scheduled = (index + 1) * block_size;
            context.published_blocks = index + 1;
        }
        if context.scheduled > from {
            unneeded.extend(context.tables.slide(context.scheduled, block_size, &self.groups));
            let skipped = if context.resumed { 0 } else { context.scheduled - from };
            context.cached_tokens = context.cached_tokens.map(|cached| cached + skipped);
        }
        self.free(context.id, unneeded);
    }

    /// Comes before a prompt's chunk is scheduled. False if it should sit the step out, because an earlier prompt of
    /// the step is filling the very block that it needs.
    pub fn before_chunk(&mut self, context: &mut Context) -> bool {
        if self.has_states() {
            return !self.follows_another(context);
        }
        if self.blocks_in_progress.is_empty() {
            return true;
        }
        self.take_late_hits(context);
        self.next_hash(context).is_none_or(|hash| !self.blocks_in_progress.contains(&Some(hash)))
    }

    /// Lets the step's later prompts use the blocks that this chunk fills.
    pub fn after_chunk(&mut self, context: &mut Context) {
        if self.has_late_hits() {
            self.publish(context, context.scheduled.min(context.tokens.len()));
            self.blocks_in_progress.push(self.next_hash(context));
            self.note_blocks_ahead(context);
        }
    }

    /// Offers the index every further block that its first `computed` positions fill.
    pub(super) fn publish(&mut self, context: &mut Context, computed: usize) {
        let block_size = self.shape.block_size;
        if !self.prefix_caching || computed < (context.published_blocks + 1) * block_size {
            return;
        }
        let indices = context.published_blocks..computed / block_size;
        context.hash_blocks(indices.end, block_size);
        context.published_blocks = indices.end;
        let mut filled = SmallVec::<[_; 8]>::with_capacity(indices.len() * self.groups.count());
        for index in indices {
            for group in 0..self.groups.count() {
                let block = context.tables.get(group, index).expect("a block that has just been filled");
                filled.push((block, context.hashes()[index].in_group(group)));
            }
        }
        self.pool.publish_full(&filled);
    }

    fn indexes_unwritten(&self) -> bool {
        self.groups.count() == 1 && !self.groups.frees_blocks() && !self.has_states() && self.two_way == TwoWay::None
    }

    /// Of the block of its next input, if another sequence could fill that for it.
    fn next_hash(&self, context: &Context) -> Option<BlockHash> {
        let index = context.scheduled / self.shape.block_size;
        context.hashes().get(index).copied().filter(|_| index < self.reusable_blocks(context))
    }

    /// The group and the hash of each block that it takes to go on after `blocks` of them. Those of a recurrent state
    /// have the group after the last.
    fn needed(&self, context: &Context, blocks: usize) -> impl Iterator<Item = (usize, BlockHash)> {
        let of_tokens = self.groups.iter().flat_map(move |(group, policy)| {
            let hashes = &context.hashes()[policy.first_needed(blocks)..blocks];
            hashes.iter().map(move |hash| (group, hash.in_group(group)))
        });
        let of_state = context.hashes()[..blocks].last().into_iter().flat_map(|&hash| self.groups.state_hashes(hash));
        of_tokens.chain(of_state.map(|hash| (self.groups.count(), hash)))
    }

    fn held_by_others(&self, context: &Context, reused: usize) -> usize {
        self.pool.prefetch(self.needed(context, reused).map(|(_, hash)| hash));
        self.needed(context, reused).filter(|&(_, hash)| self.pool.is_held(hash)).count()
    }

    /// The leading blocks that it would take through the index now.
    fn reused_blocks(&self, context: &mut Context) -> usize {
        let blocks = self.reusable_blocks(context);
        context.hash_blocks(blocks, self.shape.block_size);
        if self.indexes_unwritten() {
            return blocks;
        }
        let has_checkpoint = |blocks: &usize| {
            self.groups.state_hashes(context.hashes()[blocks - 1]).all(|hash| self.pool.can_find(hash))
        };
        let mut hit = self.cached_blocks(context, blocks);
        // A shorter hit needs other blocks of a window, which may be gone.
        while let shorter = (1..=hit).rfind(has_checkpoint).unwrap_or(0)
            && shorter < hit
        {
            hit = self.cached_blocks(context, shorter);
        }
        hit
    }

    /// The longest hit, up to `limit`, of the layers that are not recurrent.
    fn cached_blocks(&self, context: &Context, limit: usize) -> usize {
        self.groups.longest_hit(limit, |group, index| self.pool.can_find(context.hashes()[index].in_group(group)))
    }
}

fn shared_block(context: &Context, index: usize) -> BlockId {
    context.tables.get(0, index).expect("a block that it took at admission")
}
