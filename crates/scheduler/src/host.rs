//! Copies of evicted blocks in host memory. They are made, and brought back, at the start of the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ahash::HashMap;
use paceline_core::{BlockCopy, BlockId};

use crate::key::Key;
use crate::shelf::{Place, Shelf};

struct Slot {
    key: Key,
    kept_until: Duration,
    place: Option<Place>,
}

/// A slot is on the shelf, claimed for a restore, or spare.
pub struct Host {
    capacity: usize,
    slots: Vec<Slot>,
    index: HashMap<Key, usize>,
    shelf: Shelf<usize>,
    /// Slots whose block is back in the pool. They are reused first, and until then they save a second copying.
    spare: BTreeSet<usize>,
    saves: BTreeMap<usize, BlockId>,
    restores: BTreeMap<BlockId, usize>,
}

impl Host {
    pub fn new(capacity: usize) -> Self {
        let (slots, index, spare, saves, restores) = Default::default();
        Self { capacity, slots, index, shelf: Shelf::new(capacity), spare, saves, restores }
    }

    pub fn usage(&self) -> f64 {
        self.slots.len() as f64 / self.capacity.max(1) as f64
    }

    pub fn has(&self, key: Key) -> bool {
        self.index.contains_key(&key)
    }

    pub fn save(&mut self, key: Key, block: BlockId, kept_until: Duration, now: Duration) {
        let Some(slot) = self.claim(key).or_else(|| self.vacate(key, block, now)) else { return };
        self.slots[slot].kept_until = kept_until;
        self.shelve(slot, now);
    }

    /// Saves come before restores in a step, so no save may take this slot until the step is planned.
    pub fn claim(&mut self, key: Key) -> Option<usize> {
        let slot = *self.index.get(&key)?;
        match self.slots[slot].place.take() {
            Some(place) => self.shelf.remove(place),
            None => _ = self.spare.remove(&slot),
        }
        Some(slot)
    }

    /// For a slot that was claimed. Returns until when its block is kept.
    pub fn restore(&mut self, slot: usize, block: BlockId) -> Duration {
        self.restores.insert(block, slot);
        self.slots[slot].kept_until
    }

    /// Whether the block was still to be restored.
    pub fn cancel_restore(&mut self, block: BlockId, now: Duration) -> bool {
        self.restores.remove(&block).map(|slot| self.shelve(slot, now)).is_some()
    }

    pub fn pending_copies(&self) -> usize {
        self.saves.len() + self.restores.len()
    }

    /// The next step's saves and restores.
    pub fn take_copies(&mut self) -> (Vec<BlockCopy>, Vec<BlockCopy>) {
        let (saves, restores) = (std::mem::take(&mut self.saves), std::mem::take(&mut self.restores));
        self.spare.extend(restores.values());
        (
            saves.into_iter().map(|(slot, block)| BlockCopy { block, slot }).collect(),
            restores.into_iter().map(|(block, slot)| BlockCopy { block, slot }).collect(),
        )
    }

    fn shelve(&mut self, slot: usize, now: Duration) {
        self.slots[slot].place = Some(self.shelf.put(slot, self.slots[slot].kept_until, now));
    }

    /// Finds a slot for a new copy, unless all are claimed.
    fn vacate(&mut self, key: Key, block: BlockId, now: Duration) -> Option<usize> {
        let slot = if self.slots.len() < self.capacity {
            self.slots.push(Slot { key, kept_until: Duration::ZERO, place: None });
            self.slots.len() - 1
        } else {
            let slot = self.spare.pop_first().or_else(|| self.shelf.take(now))?;
            self.index.remove(&std::mem::replace(&mut self.slots[slot].key, key));
            slot
        };
        self.index.insert(key, slot);
        self.saves.insert(slot, block);
        Some(slot)
    }
}
