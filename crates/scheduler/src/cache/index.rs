//! The table from short tags of hashes to the blocks that may have them.
//!
//! It is far larger than the processor's caches. With linear probing an entry is nearly always in the one line that its
//! tag names, so the lines of many tags can be fetched at once.

use std::num::NonZeroU32;

use ahash::RandomState;
use paceline_core::BlockId;

use super::hash::BlockHash;
use crate::prefetch::prefetch;

const FIRST_SLOTS: usize = 16;

/// Different hashes may have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(NonZeroU32);

pub struct BlockIndex {
    /// A power of two, and at most half of them in use.
    slots: Vec<Option<(Tag, BlockId)>>,
    len: usize,
    /// Seeded, so that no one can make up prompts whose hashes collide here.
    hasher: RandomState,
}

impl BlockIndex {
    pub fn new() -> Self {
        Self { slots: vec![None; FIRST_SLOTS], len: 0, hasher: RandomState::new() }
    }

    pub fn tag(&self, hash: BlockHash) -> Tag {
        Tag(NonZeroU32::new(self.hasher.hash_one(hash) as u32).unwrap_or(NonZeroU32::MAX))
    }

    pub fn prefetch(&self, tag: Tag) {
        prefetch(&self.slots[self.home(tag)]);
    }

    pub fn blocks(&self, tag: Tag) -> impl Iterator<Item = BlockId> {
        let entries = self.probe(self.home(tag)).map_while(|slot| self.slots[slot]);
        entries.filter(move |&(own, _)| own == tag).map(|(_, id)| id)
    }

    pub fn insert(&mut self, tag: Tag, id: BlockId) {
        self.len += 1;
        if 2 * self.len > self.slots.len() {
            let larger = vec![None; 2 * self.slots.len()];
            std::mem::replace(&mut self.slots, larger).into_iter().flatten().for_each(|(tag, id)| self.place(tag, id));
        }
        self.place(tag, id);
    }

    pub fn remove(&mut self, tag: Tag, id: BlockId) {
        self.len -= 1;
        let is_own = |&slot: &usize| self.slots[slot].expect("an indexed block") == (tag, id);
        let mut hole = self.probe(self.home(tag)).find(is_own).expect("an endless probe");
        // A search ends at an empty slot, so the entries that it would reach only past the hole move back.
        let mask = self.slots.len() - 1;
        let distance = |from: usize, to: usize| to.wrapping_sub(from) & mask;
        for slot in self.probe(hole + 1) {
            let Some((later, _)) = self.slots[slot] else { break };
            if distance(self.home(later), slot) >= distance(hole, slot) {
                self.slots[hole] = self.slots[slot];
                hole = slot;
            }
        }
        self.slots[hole] = None;
    }

    fn place(&mut self, tag: Tag, id: BlockId) {
        let slot = self.probe(self.home(tag)).find(|&slot| self.slots[slot].is_none()).expect("an empty slot");
        self.slots[slot] = Some((tag, id));
    }

    fn home(&self, tag: Tag) -> usize {
        tag.0.get() as usize & (self.slots.len() - 1)
    }

    /// The slots from `first` on, round and round.
    fn probe(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        let mask = self.slots.len() - 1;
        (first..).map(move |slot| slot & mask)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_finds_just_the_blocks_of_a_tag_among_collisions_and_round_its_end() {
        let mut rng = StdRng::seed_from_u64(0);
        let tags = [1, 2, 3, 7, 65, 129, u32::MAX - 64, u32::MAX - 1, u32::MAX];
        let tags = tags.map(|tag| Tag(NonZeroU32::new(tag).unwrap()));
        let tag_of = |id: BlockId| tags[id.index() % tags.len()];
        for blocks in [4, 12, 60] {
            let mut index = BlockIndex::new();
            let mut plain = BTreeSet::new();
            for _ in 0..1000 {
                let id = BlockId(rng.random_range(0..blocks));
                if plain.remove(&id) {
                    index.remove(tag_of(id), id);
                } else {
                    index.insert(tag_of(id), id);
                    plain.insert(id);
                }
                for tag in tags {
                    let mut found: Vec<_> = index.blocks(tag).collect();
                    found.sort_unstable();
                    assert_eq!(found, Vec::from_iter(plain.iter().copied().filter(|&id| tag_of(id) == tag)));
                }
            }
        }
    }
}
