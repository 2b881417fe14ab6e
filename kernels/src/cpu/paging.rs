//! The layout of one layer's KV cache: `[block][kv head][page]`.
//!
//! A page holds 16 positions of one head: first the keys, as a panel from the head's dimensions to the
//! positions, then the values, as one tile from the positions to each 16 dimensions. Attention can thus
//! multiply by both where they lie. A block size that 16 does not divide leaves its last page part empty.

use super::product::STRIP_WIDTH;
use super::tile::LANES;
use crate::Heads;
use crate::batch::Table;

#[derive(Clone, Copy, Debug)]
pub struct Paging {
    pub heads: Heads,
    block_size: usize,
    pages_per_block: usize,
    /// The values from the start of one block to the start of the next.
    stride: usize,
}

impl Paging {
    pub fn new(heads: Heads, block_size: usize) -> Self {
        let paging = Self { heads, block_size, pages_per_block: block_size.div_ceil(LANES), stride: 0 };
        paging.with_stride(paging.block_len())
    }

    /// Spaces the blocks out, in a cache whose blocks are larger than this layer needs.
    pub fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The head size, padded to whole strips.
    pub fn padded_head(self) -> usize {
        self.heads.size.next_multiple_of(STRIP_WIDTH)
    }

    /// Where a page's values start, after its keys.
    pub fn values_offset(self) -> usize {
        self.padded_head() * LANES
    }

    pub fn page_len(self) -> usize {
        2 * self.values_offset()
    }

    /// One head's part of a block.
    pub fn head_len(self) -> usize {
        self.pages_per_block * self.page_len()
    }

    pub fn block_len(self) -> usize {
        self.heads.kv * self.head_len()
    }

    /// Whether every page holds 16 positions.
    pub fn has_full_pages(self) -> bool {
        self.block_size.is_multiple_of(LANES)
    }

    /// Whether a page is followed by the next head's for the same positions.
    pub fn has_heads_side_by_side(self) -> bool {
        self.pages_per_block == 1
    }

    /// The page of a sequence that holds `position`, and its slot there.
    pub fn locate(self, position: usize) -> (usize, usize) {
        let in_block = position % self.block_size;
        (position / self.block_size * self.pages_per_block + in_block / LANES, in_block % LANES)
    }

    /// The positions that a page of a sequence holds.
    pub fn positions(self, page: usize) -> std::ops::Range<usize> {
        let block_start = page / self.pages_per_block * self.block_size;
        let start = block_start + page % self.pages_per_block * LANES;
        start..(start + LANES).min(block_start + self.block_size)
    }

    /// Where in the cache a page of the sequence with this `table` starts.
    pub fn page_start(self, table: Table, kv_head: usize, page: usize) -> usize {
        let block = table.block(page / self.pages_per_block).index();
        block * self.stride + (kv_head * self.pages_per_block + page % self.pages_per_block) * self.page_len()
    }
}
