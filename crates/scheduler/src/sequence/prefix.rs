//! How a sequence comes by the blocks that others have computed, or are computing.
//!
//! Where all layers see the whole context, a prompt's blocks enter the index at admission, before they are written.
//! Any holder may then write the next positions, and the others skip what is written.
//!
//! A window's blocks come and go, so a model with windows indexes a block only once a planned step fills it. Prompts
//! that are read together swap their own blocks for those as they appear.

use std::ops::Range;

use paceline_core::{BlockId, BlockTable, CacheShape};

use super::Sequence;
use crate::blocks::{BlockPool, Found};
use crate::key::Key;
use crate::tables::Tables;

pub struct Prefix {
    /// For forecasts: the tokens that it is expected not to compute, and the blocks of those that others hold.
    pub expected_hits: usize,
    pub held_hits: usize,
    /// It has been preempted, so what it finds may be its own work.
    pub resumed: bool,
    /// The key before its first block, then that of each full block so far.
    keys: Vec<Key>,
    /// Leading blocks that other sequences may be filling too.
    shared_blocks: usize,
    /// Leading blocks that the index has been offered.
    published_blocks: usize,
}

impl Prefix {
    pub fn new(root: Key) -> Self {
        Self { expected_hits: 0, held_hits: 0, resumed: false, keys: vec![root], shared_blocks: 0, published_blocks: 0 }
    }

    /// Of the blocks that it has, or has looked for.
    pub fn keys(&self) -> &[Key] {
        &self.keys[1..]
    }

    /// The group and the key of each block that it takes to go on after `blocks` of them.
    fn needed(&self, blocks: usize, shape: CacheShape) -> impl Iterator<Item = (usize, Key)> {
        (0..shape.groups.count()).flat_map(move |group| {
            let keys = &self.keys()[shape.first_needed(group, blocks)..blocks];
            keys.iter().map(move |key| (group, key.in_group(group)))
        })
    }

    /// The most of its first `blocks` after which it can go on.
    fn longest_hit(&self, blocks: usize, pool: &BlockPool) -> usize {
        let (shape, groups) = (pool.shape, pool.shape.groups);
        let found = |key: &Key, mut groups: Range<usize>| groups.all(|group| pool.can_find(key.in_group(group)));
        let mut hit = self.keys()[..blocks].iter().take_while(|key| found(key, 0..groups.full)).count();
        while groups.sliding > 0
            && let Some(gap) = (shape.first_needed(groups.full, hit)..hit)
                .rfind(|&index| !found(&self.keys()[index], groups.full..groups.count()))
        {
            hit = gap;
        }
        hit
    }
}

pub fn shares_unwritten(pool: &BlockPool) -> bool {
    pool.shape.groups.count() == 1 && pool.shape.groups.sliding == 0
}

impl Sequence {
    /// Ahead of its admission, so that no step waits for it.
    pub fn hash_prompt(&mut self, pool: &BlockPool) {
        self.hash_blocks(self.shareable_blocks(pool), pool.block_size());
    }

    /// Looks its prompt up in the index. A later choice will also find what the first has put there.
    pub fn expect_hits(&mut self, pool: &BlockPool) {
        let (blocks, held) = if self.reports_prompt {
            let reused = self.reused_blocks(pool);
            let missing = self.prefix.needed(reused, pool.shape).filter(|&(_, key)| !pool.can_find(key)).count();
            (reused - missing, self.held_by_others(reused, pool))
        } else {
            (self.shareable_blocks(pool), self.shareable_blocks(pool) * pool.shape.groups.full)
        };
        (self.prefix.expected_hits, self.prefix.held_hits) = (blocks * pool.block_size(), held);
    }

    /// How many of the pool's available blocks `take_blocks` would use.
    pub fn blocks_needed(&mut self, pool: &BlockPool) -> usize {
        let reused = self.reused_blocks(pool);
        let claimed = (0..pool.shape.groups.count()).map(|group| self.first_claim(group, reused, pool.shape).len());
        claimed.sum::<usize>() - self.held_by_others(reused, pool)
    }

    /// Takes its first blocks, from the index where it can. Returns the keys of those that were there.
    pub fn take_blocks(&mut self, pool: &mut BlockPool) -> Vec<Key> {
        let (id, shape, reused) = (self.rank.id, pool.shape, self.reused_blocks(pool));
        let claims: Vec<_> = (0..shape.groups.count()).map(|group| self.first_claim(group, reused, shape)).collect();
        // Every hit is held before anything is allocated, which might evict one.
        let looked_up: Vec<_> =
            self.prefix.needed(reused, shape).map(|(group, key)| (group, key, pool.find(key))).collect();
        let hits: Vec<Key> = looked_up.iter().filter_map(|&(_, key, found)| found.map(|_| key)).collect();
        self.prefix.expected_hits = (reused - (looked_up.len() - hits.len())) * shape.block_size;
        self.cached_tokens.get_or_insert(self.prefix.expected_hits);

        let in_pool = looked_up.iter().filter(|(_, _, found)| matches!(found, Some(Found::InPool(_)))).count();
        pool.make_room(claims.iter().map(Range::len).sum::<usize>() - in_pool);
        let table = |claim: &Range<usize>| BlockTable { skipped: claim.start, blocks: Vec::with_capacity(claim.len()) };
        let mut tables: Vec<BlockTable> = claims.iter().map(table).collect();
        for (group, key, found) in looked_up {
            tables[group].blocks.push(pool.obtain(key, found, id));
        }
        for (table, claim) in tables.iter_mut().zip(claims) {
            table.blocks.resize_with(claim.len(), || pool.allocate(id));
        }
        self.tables = Tables::new(tables);
        self.prefix.published_blocks = reused;
        (self.prefix.shared_blocks, self.planned) =
            if shares_unwritten(pool) { (reused, 0) } else { (0, reused * shape.block_size) };
        hits
    }

    /// Moves past the positions that the cache has, or that other sequences' rows write.
    pub fn skip_filled(&mut self, pool: &BlockPool) {
        let block_size = pool.block_size();
        for index in self.planned / block_size..self.prefix.shared_blocks {
            let filled = pool.filled(self.shared_block(index));
            self.planned = index * block_size + filled;
            if filled < block_size {
                break;
            }
        }
    }

    /// With windows: moves past the blocks that others have filled, and returns those that it no longer needs.
    pub fn catch_up(&mut self, pool: &mut BlockPool) -> Vec<BlockId> {
        let (shape, from, mut unneeded) = (pool.shape, self.planned, Vec::new());
        while let Some(key) = self.next_key(pool)
            && (0..shape.groups.count()).all(|group| pool.has(key.in_group(group)))
        {
            let index = self.planned / shape.block_size;
            for group in 0..shape.groups.count() {
                let block = pool.share(key.in_group(group)).expect("an indexed block");
                unneeded.extend(self.tables.replace(group, index, block));
            }
            (self.planned, self.prefix.published_blocks) = ((index + 1) * shape.block_size, index + 1);
        }
        if self.planned > from {
            unneeded.extend(self.tables.slide(self.planned, shape));
            let skipped = if self.prefix.resumed { 0 } else { self.planned - from };
            self.cached_tokens = self.cached_tokens.map(|cached| cached + skipped);
        }
        unneeded
    }

    /// Of the block of its next input, if another sequence could fill that for it.
    pub fn next_key(&self, pool: &BlockPool) -> Option<Key> {
        let index = self.planned / pool.block_size();
        self.prefix.keys().get(index).copied().filter(|_| index < self.shareable_blocks(pool))
    }

    /// Offers the index every further block that its first `computed` positions fill.
    pub fn publish(&mut self, computed: usize, pool: &mut BlockPool) {
        let block_size = pool.block_size();
        while pool.prefix_caching && (self.prefix.published_blocks + 1) * block_size <= computed {
            let index = self.prefix.published_blocks;
            self.hash_blocks(index + 1, block_size);
            for group in 0..pool.shape.groups.count() {
                let block = self.tables.get(group, index).expect("a block that has just been filled");
                pool.publish(block, self.prefix.keys()[index].in_group(group), block_size);
            }
            self.prefix.published_blocks += 1;
        }
    }

    /// Marks `positions` as filled in shared blocks, and returns where the row must end: before a
    /// block that is written already, which others may be reading.
    pub(super) fn claim_shared(&mut self, positions: Range<usize>, pool: &mut BlockPool) -> usize {
        let block_size = pool.block_size();
        for index in positions.start / block_size..positions.end.div_ceil(block_size).min(self.prefix.shared_blocks) {
            let (block, block_start) = (self.shared_block(index), index * block_size);
            if block_start + pool.filled(block) > positions.start.max(block_start) {
                return block_start;
            }
            let taken_over = pool.fill(block, block_size.min(positions.end - block_start), self.rank.id);
            self.cached_tokens = self.cached_tokens.map(|cached| cached.saturating_sub(taken_over));
        }
        positions.end
    }

    /// The blocks that it takes at admission: for all its tokens, so that two prompts never get stuck half read, or in
    /// a sliding group for one window.
    fn first_claim(&self, group: usize, reused: usize, shape: CacheShape) -> Range<usize> {
        let (first, end) = (shape.first_needed(group, reused), self.len().div_ceil(shape.block_size));
        first..if group < shape.groups.full { end } else { end.min(first + shape.window_blocks()) }
    }

    fn shared_block(&self, index: usize) -> BlockId {
        self.tables.get(0, index).expect("a block that it took at admission")
    }

    fn held_by_others(&self, reused: usize, pool: &BlockPool) -> usize {
        self.prefix.needed(reused, pool.shape).filter(|&(_, key)| pool.is_held(key)).count()
    }

    /// The leading blocks that it would take from the index now.
    fn reused_blocks(&mut self, pool: &BlockPool) -> usize {
        let blocks = self.shareable_blocks(pool);
        self.hash_blocks(blocks, pool.block_size());
        if shares_unwritten(pool) { blocks } else { self.prefix.longest_hit(blocks, pool) }
    }

    /// The blocks that it need not compute itself. Logits come only from computing, so
    /// that leaves out its last token, and a prompt that is still to be scored.
    fn shareable_blocks(&self, pool: &BlockPool) -> usize {
        if pool.prefix_caching && self.unscored.0.is_empty() { (self.len() - 1) / pool.block_size() } else { 0 }
    }

    fn hash_blocks(&mut self, blocks: usize, block_size: usize) {
        self.prefix.keys.reserve(blocks.saturating_sub(self.prefix.keys().len()));
        for index in self.prefix.keys().len()..blocks {
            let key = self.prefix.keys[index].child(self.text.parts(index * block_size..(index + 1) * block_size));
            self.prefix.keys.push(key);
        }
    }
}
