//! The KV pool: reference-counted blocks, and an index from prefixes to the blocks that end them.
//!
//! A prompt's blocks enter the index before they are written, so that requests that arrive together
//! find them. Any holder may then write the next positions, and the others skip what is written.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use paceline_core::{BlockId, CacheShape, SequenceId, TokenId};

/// A cryptographic hash of a cache salt and every token up to the end of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    pub fn root(cache_salt: &str) -> Self {
        Self(blake3::hash(cache_salt.as_bytes()).into())
    }

    pub fn child(self, tokens: impl Iterator<Item = TokenId>) -> Self {
        let bytes: Vec<u8> = tokens.flat_map(|token| token.0.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }
}

#[derive(Default)]
struct Block {
    holders: usize,
    key: Option<Key>,
    /// Of an indexed block, the positions that planned steps write.
    filled: usize,
    /// The sequence that counts this block's tokens as computed rather than cached.
    payer: Option<SequenceId>,
    /// Its entry in `evictable`, while it has no holder.
    released: u64,
}

pub struct BlockPool {
    shape: CacheShape,
    /// Only those that have been used, since the rest take no memory on the device either.
    blocks: Vec<Block>,
    index: HashMap<Key, BlockId>,
    empty: Vec<BlockId>,
    /// Indexed blocks without a holder, in the order of their release.
    evictable: BTreeMap<u64, BlockId>,
    releases: u64,
    held: usize,
}

impl BlockPool {
    pub fn new(shape: CacheShape) -> Self {
        let (blocks, index, empty, evictable) = Default::default();
        Self { shape, blocks, index, empty, evictable, releases: 0, held: 0 }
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
        self.index.contains_key(&key)
    }

    /// Whether a block with this key can be shared without lowering `available`.
    pub fn is_held(&self, key: Key) -> bool {
        self.index.get(&key).is_some_and(|id| self.blocks[id.index()].holders > 0)
    }

    /// Takes a hold on the block with this key, if there is one.
    pub fn share(&mut self, key: Key) -> Option<BlockId> {
        let id = *self.index.get(&key)?;
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 {
            self.evictable.remove(&block.released);
            self.held += 1;
        }
        block.holders += 1;
        Some(id)
    }

    /// Takes an empty block, or else evicts one. The caller has checked `available`.
    pub fn allocate(&mut self, payer: SequenceId) -> BlockId {
        let id = self.empty.pop().or_else(|| self.first_unused()).or_else(|| self.evict()).expect("an available block");
        self.blocks[id.index()] = Block { holders: 1, payer: Some(payer), ..Block::default() };
        self.held += 1;
        id
    }

    /// Enters a block in the index, unless another has its key.
    pub fn publish(&mut self, id: BlockId, key: Key, filled: usize) {
        if let Entry::Vacant(entry) = self.index.entry(key) {
            entry.insert(id);
            let block = &mut self.blocks[id.index()];
            (block.key, block.filled) = (Some(key), filled);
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

    /// Gives up a block table from its end, so that a prefix outlives what follows it.
    pub fn release(&mut self, holder: SequenceId, table: &[BlockId]) {
        for &id in table.iter().rev() {
            let block = &mut self.blocks[id.index()];
            block.payer.take_if(|payer| *payer == holder);
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            self.held -= 1;
            if let Some(unfinished) = block.key.take_if(|_| block.filled < self.shape.block_size) {
                self.index.remove(&unfinished);
            }
            if block.key.is_some() {
                self.releases += 1;
                block.released = self.releases;
                self.evictable.insert(self.releases, id);
            } else {
                self.empty.push(id);
            }
        }
    }

    fn first_unused(&mut self) -> Option<BlockId> {
        let id = u32::try_from(self.blocks.len()).ok().filter(|&id| (id as usize) < self.shape.blocks)?;
        self.blocks.push(Block::default());
        Some(BlockId(id))
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first()?;
        self.index.remove(&self.blocks[id.index()].key?);
        Some(id)
    }
}
