//! The KV pool: reference-counted blocks, and an index from prefixes to the blocks that end them.

use std::time::Duration;

use paceline_core::{BlockId, CacheShape, SequenceId};

use super::eviction::{EvictionOrder, LastUse};
use super::hash::BlockHash;
use super::host::HostCache;
use super::index::{BlockIndex, Tag};
use crate::prefetch::prefetch;

/// It takes one line of the processor's cache.
#[derive(Default)]
#[repr(align(64))]
struct Block {
    holders: u32,
    /// `Some` while it is in the index.
    tag: Option<Tag>,
    /// For an indexed block, the positions that scheduled steps write.
    filled: u32,
    /// The sequence that counts this block's tokens as computed rather than cached.
    payer: Option<SequenceId>,
    kept_until: Duration,
    /// A draft model has read all its tokens too.
    has_draft: bool,
    /// Its entry in `evictable`, while it has no holder.
    last_use: LastUse,
}

const _: () = assert!(size_of::<Block>() == 64);

/// Where a block with some hash is.
#[derive(Clone, Copy)]
pub enum Found {
    InPool(BlockId),
    OnHost(usize),
}

pub struct BlockPool {
    shape: CacheShape,
    pub host: HostCache,
    /// Whether evicted blocks are copied to host memory, and found there.
    pub offloads: bool,
    /// When a step was last scheduled or a sequence last ended.
    pub now: Duration,
    /// Grows as blocks are first used, so that a large pool costs nothing until then.
    blocks: Vec<Block>,
    /// For each block, the hash that it last had in the index. Few uses of a block need it.
    hashes: Vec<BlockHash>,
    index: BlockIndex,
    empty: Vec<BlockId>,
    /// Indexed blocks without a holder.
    evictable: EvictionOrder<BlockId>,
    held: usize,
}

impl BlockPool {
    pub fn new(shape: CacheShape) -> Self {
        Self {
            shape,
            host: HostCache::new(shape.host_slots),
            offloads: false,
            now: Duration::ZERO,
            blocks: Vec::new(),
            hashes: Vec::new(),
            index: BlockIndex::new(),
            empty: Vec::new(),
            evictable: EvictionOrder::new(shape.blocks),
            held: 0,
        }
    }

    pub fn block_size(&self) -> usize {
        self.shape.block_size
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn available(&self) -> usize {
        self.shape.blocks - self.held
    }

    /// The blocks that can be taken without evicting any.
    pub fn unused(&self) -> usize {
        self.empty.len() + (self.shape.blocks - self.blocks.len())
    }

    /// Prefetches the index's entries for these hashes, and then the blocks that they name.
    pub fn prefetch(&self, hashes: impl Iterator<Item = BlockHash>) {
        let tags: Vec<Tag> = hashes.map(|hash| self.index.tag(hash)).inspect(|&tag| self.index.prefetch(tag)).collect();
        for id in tags.into_iter().filter_map(|tag| self.index.blocks(tag).next()) {
            self.prefetch_block(id);
            prefetch(&self.hashes[id.index()]);
        }
    }

    pub fn prefetch_block(&self, id: BlockId) {
        prefetch(&self.blocks[id.index()].holders);
    }

    pub fn has(&self, hash: BlockHash) -> bool {
        self.indexed(hash).is_some()
    }

    pub fn can_find(&self, hash: BlockHash) -> bool {
        self.has(hash) || (self.offloads && self.host.has(hash))
    }

    /// Whether a block with this hash can be shared without lowering `available`.
    pub fn is_held(&self, hash: BlockHash) -> bool {
        self.indexed(hash).is_some_and(|id| self.blocks[id.index()].holders > 0)
    }

    /// Takes a hold on the block with this hash, if there is one.
    pub fn share(&mut self, hash: BlockHash) -> Option<BlockId> {
        let id = self.indexed(hash)?;
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 {
            self.evictable.remove(block.last_use, block.kept_until);
            self.held += 1;
        }
        block.holders += 1;
        Some(id)
    }

    /// Keeps the block with this hash from being evicted, wherever it is. [`Self::obtain`] must follow.
    pub fn find(&mut self, hash: BlockHash) -> Option<Found> {
        self.share(hash).map(Found::InPool).or_else(|| self.offloads.then(|| self.host.claim(hash))?.map(Found::OnHost))
    }

    /// The indexed block with this hash: the one that was found, or else one that is still to be written.
    pub fn obtain(&mut self, hash: BlockHash, found: Option<Found>, payer: SequenceId) -> BlockId {
        let slot = match found {
            Some(Found::InPool(id)) => return id,
            Some(Found::OnHost(slot)) => Some(slot),
            None => None,
        };
        let id = self.allocate(payer);
        self.publish(id, hash, slot.map_or(0, |_| self.shape.block_size));
        if let Some(slot) = slot {
            self.blocks[id.index()].kept_until = self.host.restore(slot, id);
        }
        id
    }

    /// Evicts what the next `count` allocations would, which is quicker at once.
    pub fn make_room(&mut self, count: usize) {
        let free = self.unused();
        if count > free {
            self.evict(count - free);
        }
    }

    /// Takes an empty block, or else evicts one. The caller has checked `available`.
    pub fn allocate(&mut self, payer: SequenceId) -> BlockId {
        self.make_room(1);
        let id = self.empty.pop().or_else(|| self.first_unused()).expect("an available block");
        self.blocks[id.index()] = Block { holders: 1, payer: Some(payer), ..Block::default() };
        self.held += 1;
        id
    }

    /// Enters full blocks in the index, unless others have their hashes.
    pub fn publish_full(&mut self, blocks: &[(BlockId, BlockHash)]) {
        for &(id, hash) in blocks {
            self.index.prefetch(self.index.tag(hash));
            self.prefetch_block(id);
            prefetch(&self.hashes[id.index()]);
        }
        blocks.iter().for_each(|&(id, hash)| self.publish(id, hash, self.shape.block_size));
    }

    fn publish(&mut self, id: BlockId, hash: BlockHash, filled: usize) {
        if !self.has(hash) {
            let tag = self.index.tag(hash);
            self.index.insert(tag, id);
            self.hashes[id.index()] = hash;
            let block = &mut self.blocks[id.index()];
            block.tag = Some(tag);
            block.filled = filled as u32;
        }
    }

    /// Lets the block with this hash outlive those that are not kept.
    pub fn keep(&mut self, hash: BlockHash, until: Duration) {
        let Some(id) = self.indexed(hash) else { return };
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 {
            self.evictable.remove(block.last_use, block.kept_until);
            block.last_use = self.evictable.put(id, until, self.now);
        }
        block.kept_until = until;
    }

    /// Counts the block with this hash as just used.
    pub fn touch(&mut self, hash: BlockHash) {
        if let Some(id) = self.indexed(hash) {
            self.keep(hash, self.blocks[id.index()].kept_until);
        }
    }

    /// Empties the block with this hash, unless it is held or kept.
    pub fn forget(&mut self, hash: BlockHash) {
        let Some(id) = self.indexed(hash) else { return };
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 && block.kept_until <= self.now {
            self.evictable.remove(block.last_use, block.kept_until);
            self.unindex(id);
            self.empty.push(id);
        }
    }

    pub fn has_draft(&self, id: BlockId) -> bool {
        self.blocks[id.index()].has_draft
    }

    pub fn mark_draft(&mut self, id: BlockId) {
        self.blocks[id.index()].has_draft = true;
    }

    pub fn filled(&self, id: BlockId) -> usize {
        self.blocks[id.index()].filled as usize
    }

    /// Notes that `writer` fills a block up to `filled`. If the block's payer has left, the writer takes
    /// over, and the result is the number of tokens that it thereby pays for.
    pub fn fill(&mut self, id: BlockId, filled: usize, writer: SequenceId) -> usize {
        let block = &mut self.blocks[id.index()];
        let taken_over = if block.payer.is_none() { self.shape.block_size - block.filled as usize } else { 0 };
        block.payer.get_or_insert(writer);
        block.filled = filled as u32;
        taken_over
    }

    /// Gives up blocks from the last to the first, so that a prefix outlives what follows it.
    pub fn release(&mut self, holder: SequenceId, blocks: &[BlockId]) {
        blocks.iter().rev().for_each(|&id| self.prefetch_block(id));
        for &id in blocks.iter().rev() {
            let block = &mut self.blocks[id.index()];
            block.payer.take_if(|payer| *payer == holder);
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            self.held -= 1;
            let unfinished = self.host.cancel_restore(id, self.now) || (block.filled as usize) < self.shape.block_size;
            if unfinished {
                self.unindex(id);
            }
            let block = &mut self.blocks[id.index()];
            if block.tag.is_some() {
                block.last_use = self.evictable.put(id, block.kept_until, self.now);
            } else {
                self.empty.push(id);
            }
        }
    }

    fn indexed(&self, hash: BlockHash) -> Option<BlockId> {
        self.index.blocks(self.index.tag(hash)).find(|id| self.hashes[id.index()] == hash)
    }

    fn unindex(&mut self, id: BlockId) {
        if let Some(tag) = self.blocks[id.index()].tag.take() {
            self.index.remove(tag, id);
        }
    }

    fn first_unused(&mut self) -> Option<BlockId> {
        let id = u32::try_from(self.blocks.len()).ok().filter(|&id| (id as usize) < self.shape.blocks)?;
        self.blocks.push(Block::default());
        self.hashes.push(BlockHash::default());
        Some(BlockId(id))
    }

    /// Each pass goes over all the blocks, so that their cache misses overlap.
    fn evict(&mut self, count: usize) {
        let ids: Vec<BlockId> = (0..count).map_while(|_| self.evictable.take(self.now)).collect();
        ids.iter().for_each(|&id| self.prefetch_block(id));
        for id in &ids {
            self.index.prefetch(self.blocks[id.index()].tag.expect("an indexed block"));
            prefetch(&self.hashes[id.index()]);
        }
        ids.iter().for_each(|&id| self.unindex(id));
        if self.offloads {
            for &id in &ids {
                self.host.save(self.hashes[id.index()], id, self.blocks[id.index()].kept_until, self.now);
            }
        }
        self.empty.extend(ids.iter().rev());
    }
}
