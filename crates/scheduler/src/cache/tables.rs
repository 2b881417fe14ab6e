//! The blocks that a sequence holds: a table for each group of layers.

use std::sync::Arc;

use paceline_core::{BlockId, BlockTable, SequenceId};

use super::groups::Groups;
use super::pool::BlockPool;
use crate::prefetch::{prefetch, prefetch_counts};

/// A copy of a longer table takes long enough for the processor to read ahead by itself.
const PREFETCHED_BLOCKS: usize = 128;

/// Empty while the sequence does not run. Its rows share the tables, which saves a copy in every step.
#[derive(Default)]
pub struct Tables {
    /// Copied before a change if a step in flight has them.
    groups: Arc<[BlockTable]>,
    /// The end of the shortest table.
    reach: usize,
    /// The block that the windows last slid to.
    slid_to: usize,
}

fn end(table: &BlockTable) -> usize {
    table.skipped + table.blocks.len()
}

/// As [`Arc::make_mut`], but a copy has room for one more block in each table.
fn unshared(groups: &mut Arc<[BlockTable]>) -> &mut [BlockTable] {
    let copy = |table: &BlockTable| {
        let mut blocks = Vec::with_capacity(table.blocks.len() + 1);
        blocks.extend_from_slice(&table.blocks);
        BlockTable { skipped: table.skipped, blocks }
    };
    if Arc::strong_count(groups) > 1 {
        *groups = groups.iter().map(copy).collect();
    }
    Arc::make_mut(groups)
}

impl Tables {
    pub fn new(groups: Vec<BlockTable>) -> Self {
        Self { reach: groups.iter().map(end).min().unwrap_or(0), groups: groups.into(), slid_to: 0 }
    }

    pub fn held(&self) -> usize {
        self.groups.iter().map(|table| table.blocks.len()).sum()
    }

    pub fn get(&self, group: usize, index: usize) -> Option<BlockId> {
        let table = self.groups.get(group)?;
        table.blocks.get(index.checked_sub(table.skipped)?).copied()
    }

    pub fn prefetch(&self) {
        prefetch_counts(&self.groups);
    }

    /// For tables that are about to be copied.
    pub fn prefetch_blocks(&self) {
        for BlockTable { blocks, .. } in self.groups.iter() {
            prefetch(&blocks[blocks.len().saturating_sub(PREFETCHED_BLOCKS)..]);
        }
    }

    pub fn share(&self) -> Arc<[BlockTable]> {
        Arc::clone(&self.groups)
    }

    /// Puts a block at `index`, which is at most the table's end, and returns the one that was there.
    pub fn replace(&mut self, group: usize, index: usize, block: BlockId) -> Option<BlockId> {
        let table = &mut unshared(&mut self.groups)[group];
        match table.blocks.get_mut(index - table.skipped) {
            Some(own) => return Some(std::mem::replace(own, block)),
            None => table.blocks.push(block),
        }
        self.reach = self.groups.iter().map(end).min().unwrap_or(0);
        None
    }

    /// The blocks that it lacks if every table is to reach `blocks`.
    pub fn missing(&self, blocks: usize) -> usize {
        if blocks <= self.reach { 0 } else { self.groups.iter().map(|table| blocks.saturating_sub(end(table))).sum() }
    }

    /// Grows every table towards `wanted` positions, and returns how many of them it then has room for. It leaves
    /// `spare` blocks available.
    pub fn grow(&mut self, wanted: usize, spare: usize, pool: &mut BlockPool, holder: SequenceId) -> usize {
        while self.reach * pool.block_size() < wanted && self.missing(self.reach + 1) + spare <= pool.available() {
            for table in unshared(&mut self.groups).iter_mut().filter(|table| end(table) == self.reach) {
                table.blocks.push(pool.allocate(holder));
            }
            self.reach += 1;
        }
        wanted.min(self.reach * pool.block_size())
    }

    /// Takes out the blocks that no token from `position` on sees. The window of its block's first token stays, since
    /// that is where a later request, or this one after a preemption, can go on.
    pub fn slide(&mut self, position: usize, block_size: usize, groups: &Groups) -> Vec<BlockId> {
        let mut unseen = Vec::new();
        if !groups.frees_blocks() || position < (self.slid_to + 1) * block_size {
            return unseen;
        }
        self.slid_to = position / block_size;
        for (table, (_, policy)) in unshared(&mut self.groups).iter_mut().zip(groups.iter()) {
            let count = policy.first_needed(self.slid_to).saturating_sub(table.skipped);
            unseen.extend(table.blocks.drain(..count).rev());
            table.skipped += count;
        }
        unseen
    }

    /// Empties it. The blocks are in the order of their positions.
    pub fn take(&mut self) -> Vec<BlockId> {
        let tables = std::mem::take(self);
        let mut blocks = Vec::with_capacity(tables.held());
        for index in 0..tables.groups.iter().map(end).max().unwrap_or(0) {
            blocks.extend((0..tables.groups.len()).filter_map(|group| tables.get(group, index)));
        }
        blocks
    }
}
