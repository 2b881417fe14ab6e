//! Copies of evicted blocks in host memory. They are made, and brought back, at the start of the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ahash::HashMap;
use paceline_core::{BlockCopy, BlockId};

use super::eviction::{EvictionOrder, LastUse};
use super::hash::BlockHash;

struct Slot {
    hash: BlockHash,
    kept_until: Duration,
    last_use: Option<LastUse>,
}

/// A slot is evictable, claimed for a restore, or spare.
pub struct HostCache {
    capacity: usize,
    slots: Vec<Slot>,
    index: HashMap<BlockHash, usize>,
    evictable: EvictionOrder<usize>,
    /// Slots whose block is back in the pool. They are reused first; until then, evicting that block needs no copy.
    spare: BTreeSet<usize>,
    saves: BTreeMap<usize, BlockId>,
    restores: BTreeMap<BlockId, usize>,
}

impl HostCache {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            slots: Vec::new(),
            index: HashMap::default(),
            evictable: EvictionOrder::new(capacity),
            spare: BTreeSet::new(),
            saves: BTreeMap::new(),
            restores: BTreeMap::new(),
        }
    }

    pub fn usage(&self) -> f64 {
        self.slots.len() as f64 / self.capacity.max(1) as f64
    }

    pub fn has(&self, hash: BlockHash) -> bool {
        self.index.contains_key(&hash)
    }

    pub fn save(&mut self, hash: BlockHash, block: BlockId, kept_until: Duration, now: Duration) {
        let Some(slot) = self.claim(hash).or_else(|| self.vacate(hash, block, now)) else { return };
        self.slots[slot].kept_until = kept_until;
        self.make_evictable(slot, now);
    }

    /// Saves come before restores in a step, so no save may take this slot until the step is planned.
    pub fn claim(&mut self, hash: BlockHash) -> Option<usize> {
        let slot = *self.index.get(&hash)?;
        match self.slots[slot].last_use.take() {
            Some(last_use) => self.evictable.remove(last_use, self.slots[slot].kept_until),
            None => _ = self.spare.remove(&slot),
        }
        Some(slot)
    }

    /// For a slot that was claimed. Returns the time until which its block is kept.
    pub fn restore(&mut self, slot: usize, block: BlockId) -> Duration {
        self.restores.insert(block, slot);
        self.slots[slot].kept_until
    }

    /// Whether the block was still to be restored.
    pub fn cancel_restore(&mut self, block: BlockId, now: Duration) -> bool {
        self.restores.remove(&block).map(|slot| self.make_evictable(slot, now)).is_some()
    }

    pub fn pending_copies(&self) -> usize {
        self.saves.len() + self.restores.len()
    }

    /// The next step's saves and restores.
    pub fn take_copies(&mut self) -> (Vec<BlockCopy>, Vec<BlockCopy>) {
        let saves = std::mem::take(&mut self.saves);
        let restores = std::mem::take(&mut self.restores);
        self.spare.extend(restores.values());
        (
            saves.into_iter().map(|(slot, block)| BlockCopy { block, slot }).collect(),
            restores.into_iter().map(|(block, slot)| BlockCopy { block, slot }).collect(),
        )
    }

    fn make_evictable(&mut self, slot: usize, now: Duration) {
        self.slots[slot].last_use = Some(self.evictable.put(slot, self.slots[slot].kept_until, now));
    }

    /// Finds a slot for a new copy, unless all are claimed.
    fn vacate(&mut self, hash: BlockHash, block: BlockId, now: Duration) -> Option<usize> {
        let slot = if self.slots.len() < self.capacity {
            self.slots.push(Slot { hash, kept_until: Duration::ZERO, last_use: None });
            self.slots.len() - 1
        } else {
            let slot = self.spare.pop_first().or_else(|| self.evictable.take(now))?;
            self.index.remove(&std::mem::replace(&mut self.slots[slot].hash, hash));
            slot
        };
        self.index.insert(hash, slot);
        self.saves.insert(slot, block);
        Some(slot)
    }
}
