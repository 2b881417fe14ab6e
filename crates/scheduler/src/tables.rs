//! The blocks that a sequence holds: a table for each group of layers.

use std::ops::Range;

use paceline_core::{BlockId, BlockTable, CacheShape, SequenceId};

use crate::blocks::BlockPool;

/// Empty while the sequence does not run.
#[derive(Default)]
pub struct Tables(pub Vec<BlockTable>);

fn end(table: &BlockTable) -> usize {
    table.skipped + table.blocks.len()
}

impl Tables {
    pub fn held(&self) -> usize {
        self.0.iter().map(|table| table.blocks.len()).sum()
    }

    pub fn get(&self, group: usize, index: usize) -> Option<BlockId> {
        self.0[group].blocks.get(index.checked_sub(self.0[group].skipped)?).copied()
    }

    /// Puts a block at `index`, which is at most the table's end, and returns the one that was there.
    pub fn replace(&mut self, group: usize, index: usize, block: BlockId) -> Option<BlockId> {
        let table = &mut self.0[group];
        match table.blocks.get_mut(index - table.skipped) {
            Some(own) => return Some(std::mem::replace(own, block)),
            None => table.blocks.push(block),
        }
        None
    }

    /// The blocks that it lacks if every table is to reach `blocks`.
    pub fn missing(&self, blocks: usize) -> usize {
        self.0.iter().map(|table| blocks.saturating_sub(end(table))).sum()
    }

    /// Grows every table towards `wanted` positions, and returns how many of them it then has room for. It leaves
    /// `spare` blocks available.
    pub fn grow(&mut self, wanted: usize, spare: usize, pool: &mut BlockPool, holder: SequenceId) -> usize {
        let mut reach = self.0.iter().map(end).min().unwrap_or(0);
        while reach * pool.block_size() < wanted && self.missing(reach + 1) + spare <= pool.available() {
            for table in self.0.iter_mut().filter(|table| end(table) == reach) {
                table.blocks.push(pool.allocate(holder));
            }
            reach += 1;
        }
        wanted.min(reach * pool.block_size())
    }

    /// Takes out the blocks that no token from `position` on sees. The window of its block's first token stays, since
    /// that is where a later request, or this one after a preemption, can go on.
    pub fn slide(&mut self, position: usize, shape: CacheShape) -> Vec<BlockId> {
        let mut unseen = Vec::new();
        for (group, table) in self.0.iter_mut().enumerate().skip(shape.groups.full) {
            let count = shape.first_needed(group, position / shape.block_size).saturating_sub(table.skipped);
            unseen.extend(table.blocks.drain(..count).rev());
            table.skipped += count;
        }
        unseen
    }

    /// What a row with these inputs reads and writes.
    pub fn for_row(&self, inputs: Range<usize>, shape: CacheShape) -> Vec<BlockTable> {
        let part = |(group, table): (usize, &BlockTable)| {
            let skipped = shape.groups.first_seen(group, inputs.start) / shape.block_size;
            let blocks = &table.blocks[skipped - table.skipped..inputs.end.div_ceil(shape.block_size) - table.skipped];
            BlockTable { skipped, blocks: blocks.to_vec() }
        };
        self.0.iter().enumerate().map(part).collect()
    }

    /// Empties it. The blocks are in the order of their positions.
    pub fn take(&mut self) -> Vec<BlockId> {
        let places = (0..self.0.iter().map(end).max().unwrap_or(0))
            .flat_map(|index| (0..self.0.len()).map(move |group| (group, index)));
        let blocks = places.filter_map(|(group, index)| self.get(group, index)).collect();
        self.0.clear();
        blocks
    }
}
