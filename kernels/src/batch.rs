use std::ops::Range;

use paceline_core::{BlockId, TokenId};

/// The tokens of one forward pass, without padding, and where each sequence's keys and values lie.
#[derive(Debug, Default)]
pub struct Batch {
    tokens: Vec<TokenId>,
    segments: Vec<Segment>,
    blocks: Vec<BlockId>,
}

/// Consecutive tokens of one sequence.
#[derive(Debug)]
pub(crate) struct Segment {
    pub rows: Range<usize>,
    pub position: usize,
    blocks: Range<usize>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.segments.clear();
        self.blocks.clear();
    }

    /// Adds `tokens`, which start at `position` of a sequence whose block table is `blocks`.
    pub fn push(&mut self, tokens: &[TokenId], position: usize, blocks: &[BlockId]) {
        self.segments.push(Segment {
            rows: self.tokens.len()..self.tokens.len() + tokens.len(),
            position,
            blocks: self.blocks.len()..self.blocks.len() + blocks.len(),
        });
        self.tokens.extend(tokens);
        self.blocks.extend(blocks);
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub(crate) fn block_table(&self, segment: &Segment) -> &[BlockId] {
        &self.blocks[segment.blocks.clone()]
    }
}

impl Segment {
    /// Each token's row in the batch and position in the sequence.
    pub fn rows_and_positions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rows.clone().zip(self.position..)
    }
}
