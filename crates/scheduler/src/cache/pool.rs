//! The KV pool: reference-counted blocks, and an index from prefixes to the blocks that end them.

use std::hint::black_box;
use std::time::Duration;

use ahash::RandomState;
use hashbrown::HashTable;
use paceline_core::{BlockId, CacheShape, SequenceId};

use super::eviction::{EvictionKey, EvictionOrder};
use super::hash::BlockHash;
use super::host::HostCache;

#[derive(Default)]
struct Block {
    holders: usize,
    hash: Option<BlockHash>,
    /// For an indexed block, the positions that scheduled steps write.
    filled: usize,
    /// The sequence that counts this block's tokens as computed rather than cached.
    payer: Option<SequenceId>,
    kept_until: Duration,
    /// A draft model has read all its tokens too.
    has_draft: bool,
    /// Its entry in `evictable`, while it has no holder.
    eviction_key: EvictionKey,
}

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
    /// The indexed blocks, by a short tag of their hash. That keeps the table small enough for the processor's cache.
    index: HashTable<(u32, BlockId)>,
    /// Seeded, so that no one can make up prompts whose hashes collide in the index.
    hasher: RandomState,
    empty: Vec<BlockId>,
    /// Indexed blocks without a holder.
    evictable: EvictionOrder<BlockId>,
    held: usize,
}

/// The blocks of the same tokens in this many groups, or as many of one state, come and go together. Their tags differ
/// only in the lowest bits, so their entries share a line of the processor's cache.
const NEIGHBOURS: u64 = 8;

/// The table takes an entry's place from the low bits of this, and tells neighbours apart by the high ones.
fn spread(tag: u32) -> u64 {
    u64::from(tag.wrapping_mul(0x9e37_79b9)) << 32 | u64::from(tag)
}

impl BlockPool {
    pub fn new(shape: CacheShape) -> Self {
        Self {
            shape,
            host: HostCache::new(shape.host_slots),
            offloads: false,
            now: Duration::ZERO,
            blocks: Vec::new(),
            index: HashTable::new(),
            hasher: RandomState::new(),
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
            self.evictable.remove(block.eviction_key);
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

    /// Enters a block in the index, unless another has its hash.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash, filled: usize) {
        if !self.has(hash) {
            self.index.insert_unique(spread(self.tag(hash)), (self.tag(hash), id), |&(tag, _)| spread(tag));
            let block = &mut self.blocks[id.index()];
            block.hash = Some(hash);
            block.filled = filled;
        }
    }

    /// Lets the block with this hash outlive those that are not kept.
    pub fn keep(&mut self, hash: BlockHash, until: Duration) {
        let Some(id) = self.indexed(hash) else { return };
        let block = &mut self.blocks[id.index()];
        block.kept_until = until;
        if block.holders == 0 {
            self.evictable.remove(block.eviction_key);
            block.eviction_key = self.evictable.put(id, until, self.now);
        }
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
            block.hash = None;
            self.evictable.remove(block.eviction_key);
            self.unindex(hash, id);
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
        self.blocks[id.index()].filled
    }

    /// Notes that `writer` fills a block up to `filled`. If the block's payer has left, the writer takes
    /// over, and the result is the number of tokens that it thereby pays for.
    pub fn fill(&mut self, id: BlockId, filled: usize, writer: SequenceId) -> usize {
        let block = &mut self.blocks[id.index()];
        let taken_over = if block.payer.is_none() { self.shape.block_size - block.filled } else { 0 };
        block.payer.get_or_insert(writer);
        block.filled = filled;
        taken_over
    }

    /// Gives up blocks from the last to the first, so that a prefix outlives what follows it.
    pub fn release(&mut self, holder: SequenceId, blocks: &[BlockId]) {
        // A short loop touches them all first, so that their cache misses overlap.
        black_box(blocks.iter().map(|id| self.blocks[id.index()].holders).max());
        for &id in blocks.iter().rev() {
            let block = &mut self.blocks[id.index()];
            block.payer.take_if(|payer| *payer == holder);
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            self.held -= 1;
            let unfinished = self.host.cancel_restore(id, self.now) || block.filled < self.shape.block_size;
            if let Some(hash) = block.hash.take_if(|_| unfinished) {
                self.unindex(hash, id);
            }
            let block = &mut self.blocks[id.index()];
            if block.hash.is_some() {
                block.eviction_key = self.evictable.put(id, block.kept_until, self.now);
            } else {
                self.empty.push(id);
            }
        }
    }

    fn tag(&self, hash: BlockHash) -> u32 {
        (self.hasher.hash_one(hash.short() / NEIGHBOURS).wrapping_mul(NEIGHBOURS) + hash.short() % NEIGHBOURS) as u32
    }

    fn indexed(&self, hash: BlockHash) -> Option<BlockId> {
        let tag = self.tag(hash);
        let matches = |&(own, id): &(u32, BlockId)| own == tag && self.blocks[id.index()].hash == Some(hash);
        self.index.find(spread(tag), matches).map(|&(_, id)| id)
    }

    fn unindex(&mut self, hash: BlockHash, id: BlockId) {
        let entry = self.index.find_entry(spread(self.tag(hash)), |&(_, own)| own == id);
        entry.expect("an indexed block").remove();
    }

    fn first_unused(&mut self) -> Option<BlockId> {
        let id = u32::try_from(self.blocks.len()).ok().filter(|&id| (id as usize) < self.shape.blocks)?;
        self.blocks.push(Block::default());
        Some(BlockId(id))
    }

    /// Each pass goes over all the blocks, so that their cache misses overlap.
    fn evict(&mut self, count: usize) {
        let ids: Vec<BlockId> = (0..count).map_while(|_| self.evictable.take(self.now)).collect();
        let hashes: Vec<BlockHash> =
            ids.iter().map(|id| self.blocks[id.index()].hash.expect("an indexed block")).collect();
        ids.iter().zip(&hashes).for_each(|(&id, &hash)| self.unindex(hash, id));
        if self.offloads {
            for (&id, &hash) in ids.iter().zip(&hashes) {
                self.host.save(hash, id, self.blocks[id.index()].kept_until, self.now);
            }
        }
        self.empty.extend(ids.iter().rev());
    }
}
