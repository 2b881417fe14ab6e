//! What each width of weights provides, so that one driver can multiply by all.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::Format;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::tile::F32x16;
use crate::kernels::pieces;

/// How a matrix's strips are stored, and multiplied on one instruction set.
pub trait Layout: Send + Sync {
    fn strip_bytes(&self) -> usize;

    /// The rows of each pass over a strip, of that many in all. The last pass may have fewer.
    fn pass_rows(&self, rows: usize) -> usize;

    /// Whether that many rows go through a strip only once, from front to back.
    fn reads_strip_once(&self, rows: usize) -> bool {
        rows <= self.pass_rows(rows)
    }

    /// The `f32` words that a row's first so many inputs take when they are packed.
    fn packed_len(&self, inputs: usize) -> usize;

    /// A row can be packed in parts that start at multiples of this.
    fn packed_together(&self) -> usize {
        Format::ALIGNMENT
    }

    /// Packs such a part of one pass's rows.
    fn pack_input(&self, out: &mut [f32], rows: Rows);

    /// The working memory that [`Layout::multiply`] needs, in `f32` words.
    fn room_len(&self) -> usize {
        0
    }

    /// Calls `store` with each pass's rows and their sums, `[panel][row]`.
    fn multiply(&self, strip: Strip, input: Input, store: &mut Store);

    /// Gives the weights of one of a strip's outputs.
    fn unpack_row(&self, _out: &mut [f32], _strip: Strip, _output: usize) -> Result<()> {
        bail!("an embedding table must be in floats or FP8")
    }
}

pub type Store<'a> = dyn FnMut(Range<usize>, &[F32x16]) + 'a;

pub struct Strip<'a> {
    pub index: usize,
    pub bytes: &'a [u8],
    /// To prefetch during all the passes together.
    pub upcoming: &'a [Prefetch],
    pub room: &'a mut [f32],
    /// Where each depth of a strip of tiles starts.
    pub depths: &'a [usize],
}

/// Some columns of a matmul's input.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub width: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn get(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }

    /// Rows lie apart, so the hardware is late for each. The row may lie past the last.
    #[inline(always)]
    pub fn prefetch(self, row: usize, columns: Range<usize>) {
        Prefetch::of(self.values, row * self.stride + columns.start..row * self.stride + columns.end).all();
    }
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub packed: &'a [f32],
    pub rows: usize,
    pub pass_rows: usize,
    pub packed_len: usize,
}

impl<'a> Input<'a> {
    #[inline(always)]
    pub fn pass_count(self) -> usize {
        self.rows.div_ceil(self.pass_rows)
    }

    /// Each pass's rows, and those packed.
    #[inline(always)]
    pub fn passes(self) -> impl Iterator<Item = (Range<usize>, &'a [f32])> {
        pieces(self.rows, self.pass_rows)
            .map(move |rows| (rows.clone(), &self.packed[rows.start * self.packed_len..rows.end * self.packed_len]))
    }
}
