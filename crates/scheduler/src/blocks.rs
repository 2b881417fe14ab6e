//! The KV pool: reference-counted blocks, and an index from prefixes to the blocks that end them.

use std::hint::black_box;
use std::time::Duration;

use ahash::RandomState;
use hashbrown::HashTable;
use paceline_core::{BlockId, CacheShape, SequenceId};

use crate::host::Host;
use crate::key::Key;
use crate::shelf::{Place, Shelf};

#[derive(Default)]
struct Block {
    holders: usize,
    key: Option<Key>,
    /// Of an indexed block, the positions that planned steps write.
    filled: usize,
    /// The sequence that counts this block's tokens as computed rather than cached.
    payer: Option<SequenceId>,
    kept_until: Duration,
    /// Its entry in `evictable`, while it has no holder.
    place: Place,
}

/// Where a block with some key is.
#[derive(Clone, Copy)]
pub enum Found {
    InPool(BlockId),
    OnHost(usize),
}

pub struct BlockPool {
    pub shape: CacheShape,
    pub prefix_caching: bool,
    pub host: Host,
    /// Whether copies are made and brought back now.
    pub offloads: bool,
    /// The time of the latest plan or end.
    pub now: Duration,
    /// Only those that have been used, since the rest take no memory on the device either.
    blocks: Vec<Block>,
    /// The blocks that have a key, by its hash. Without the keys themselves, it is small enough to stay in the cache.
    index: HashTable<(u32, BlockId)>,
    /// Seeded, so that no one can make up prompts whose keys collide in the index.
    hasher: RandomState,
    empty: Vec<BlockId>,
    /// Indexed blocks without a holder.
    evictable: Shelf<BlockId>,
    held: usize,
}

/// The table reads both ends of a hash.
fn spread(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}

impl BlockPool {
    pub fn new(shape: CacheShape, prefix_caching: bool) -> Self {
        let (now, blocks, index, hasher, empty) = Default::default();
        let (host, evictable) = (Host::new(shape.host_slots), Shelf::new(shape.blocks));
        Self { shape, prefix_caching, host, offloads: false, now, blocks, index, hasher, empty, evictable, held: 0 }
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

    pub fn has(&self, key: Key) -> bool {
        self.indexed(key).is_some()
    }

    pub fn can_find(&self, key: Key) -> bool {
        self.has(key) || (self.offloads && self.host.has(key))
    }

    /// Whether a block with this key can be shared without lowering `available`.
    pub fn is_held(&self, key: Key) -> bool {
        self.indexed(key).is_some_and(|id| self.blocks[id.index()].holders > 0)
    }

    /// Takes a hold on the block with this key, if there is one.
    pub fn share(&mut self, key: Key) -> Option<BlockId> {
        let id = self.indexed(key)?;
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 {
            self.evictable.remove(block.place);
            self.held += 1;
        }
        block.holders += 1;
        Some(id)
    }

    /// Keeps the block with this key from being evicted, wherever it is. [`Self::obtain`] must follow.
    pub fn find(&mut self, key: Key) -> Option<Found> {
        self.share(key).map(Found::InPool).or_else(|| self.offloads.then(|| self.host.claim(key))?.map(Found::OnHost))
    }

    /// The indexed block with this key: the one that was found, or else one that is still to be written.
    pub fn obtain(&mut self, key: Key, found: Option<Found>, payer: SequenceId) -> BlockId {
        let slot = match found {
            Some(Found::InPool(id)) => return id,
            Some(Found::OnHost(slot)) => Some(slot),
            None => None,
        };
        let id = self.allocate(payer);
        self.publish(id, key, slot.map_or(0, |_| self.shape.block_size));
        if let Some(slot) = slot {
            self.blocks[id.index()].kept_until = self.host.restore(slot, id);
        }
        id
    }

    /// Evicts what the next `count` allocations would, which is quicker at once.
    pub fn make_room(&mut self, count: usize) {
        let free = self.empty.len() + (self.shape.blocks - self.blocks.len());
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

    /// Enters a block in the index, unless another has its key.
    pub fn publish(&mut self, id: BlockId, key: Key, filled: usize) {
        if !self.has(key) {
            self.index.insert_unique(spread(self.tag(key)), (self.tag(key), id), |&(tag, _)| spread(tag));
            let block = &mut self.blocks[id.index()];
            (block.key, block.filled) = (Some(key), filled);
        }
    }

    /// Lets the block with this key outlive those that are not kept.
    pub fn keep(&mut self, key: Key, until: Duration) {
        let Some(id) = self.indexed(key) else { return };
        let block = &mut self.blocks[id.index()];
        block.kept_until = until;
        if block.holders == 0 {
            self.evictable.remove(block.place);
            block.place = self.evictable.put(id, until, self.now);
        }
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
        // Read first in a short loop, in which the waits for their memory overlap.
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
            if let Some(key) = block.key.take_if(|_| unfinished) {
                self.unindex(key, id);
            }
            let block = &mut self.blocks[id.index()];
            if block.key.is_some() {
                block.place = self.evictable.put(id, block.kept_until, self.now);
            } else {
                self.empty.push(id);
            }
        }
    }

    fn tag(&self, key: Key) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    fn indexed(&self, key: Key) -> Option<BlockId> {
        let tag = self.tag(key);
        let matches = |&(own, id): &(u32, BlockId)| own == tag && self.blocks[id.index()].key == Some(key);
        self.index.find(spread(tag), matches).map(|&(_, id)| id)
    }

    fn unindex(&mut self, key: Key, id: BlockId) {
        let entry = self.index.find_entry(spread(self.tag(key)), |&(_, own)| own == id);
        entry.expect("an indexed block").remove();
    }

    fn first_unused(&mut self) -> Option<BlockId> {
        let id = u32::try_from(self.blocks.len()).ok().filter(|&id| (id as usize) < self.shape.blocks)?;
        self.blocks.push(Block::default());
        Some(BlockId(id))
    }

    /// In short passes over all of them, so that the waits for their memory overlap.
    fn evict(&mut self, count: usize) {
        let ids: Vec<BlockId> = (0..count).map_while(|_| self.evictable.take(self.now)).collect();
        let keys: Vec<Key> = ids.iter().map(|id| self.blocks[id.index()].key.expect("an indexed block")).collect();
        ids.iter().zip(&keys).for_each(|(&id, &key)| self.unindex(key, id));
        if self.offloads {
            for (&id, &key) in ids.iter().zip(&keys) {
                self.host.save(key, id, self.blocks[id.index()].kept_until, self.now);
            }
        }
        self.empty.extend(ids.iter().rev());
    }
}
