//! The inputs of latent attention and of the indexer: as slices that threads can share, and as the multiplier takes them.

use std::ops::Range;

use candle_core::Result;

use crate::batch::Segment;
use crate::cpu::memory::{Values, read};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{Multiplier, Panels, STRIP};
use crate::cpu::tile::{Element, F32x16, LANES, TILE};
use crate::{Batch, Columns, PartRotary};

/// Where a layer's lines lie in its cache.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub batch: &'a Batch,
    pub group: usize,
    pub block_size: usize,
    pub block_stride: usize,
    pub len: usize,
}

impl Lines<'_> {
    #[inline(always)]
    pub fn at(self, segment: &Segment, position: usize) -> Range<usize> {
        let block = self.batch.table(segment, self.group).block(position / self.block_size).index();
        let start = block * self.block_stride + position % self.block_size * self.len;
        start..start + self.len
    }
}

pub struct ReadColumns<'a> {
    values: Values<'a, f32>,
    first: usize,
    stride: usize,
    count: usize,
}

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    values: &'a [f32],
    stride: usize,
    count: usize,
}

impl<'a> ReadColumns<'a> {
    pub fn new(columns: Columns<'a>, rows: usize, count: usize) -> Result<Self> {
        let stride = columns.stride(count)?;
        Ok(Self { values: read(columns.tensor, &[rows, stride])?, first: columns.first, stride, count })
    }

    pub fn rows(&self) -> Rows<'_> {
        Rows { values: self.values.get(self.first..).unwrap_or_default(), stride: self.stride, count: self.count }
    }
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.count]
    }
}

pub struct ReadRotary<'a>(ReadColumns<'a>, PartRotary<'a>);

#[derive(Clone, Copy)]
pub struct Rotations<'a> {
    table: Rows<'a>,
    interleaved: bool,
}

impl<'a> ReadRotary<'a> {
    pub fn new(rotary: PartRotary<'a>, rows: usize, rotated: usize) -> Result<Self> {
        let table = ReadColumns {
            values: read(rotary.rotations, &[rows, rotated])?,
            first: 0,
            stride: rotated,
            count: rotated,
        };
        Ok(Self(table, rotary))
    }

    pub fn rotations(&self) -> Rotations<'_> {
        Rotations { table: self.0.rows(), interleaved: self.1.interleaved }
    }
}

impl Rotations<'_> {
    /// Rotates the first of `values` where they lie.
    pub fn rotate(self, values: &mut [f32], row: usize) {
        let (cosines, sines) = self.table.row(row).split_at(self.table.count / 2);
        self.rotate_by(values, |pair| (sines[pair], cosines[pair]));
    }

    /// The same with each pair's own sine and cosine.
    pub fn rotate_by(self, values: &mut [f32], sin_cos: impl Fn(usize) -> (f32, f32)) {
        let half = self.table.count / 2;
        let (step, distance) = if self.interleaved { (2, 1) } else { (1, half) };
        for pair in 0..half {
            let (sine, cosine) = sin_cos(pair);
            let first = values[pair * step];
            let second = values[pair * step + distance];
            values[pair * step] = first * cosine - second * sine;
            values[pair * step + distance] = second * cosine + first * sine;
        }
    }
}

#[inline(always)]
pub fn widen<W: Element>(out: &mut [f32], cached: &[W]) {
    for (out, cached) in out.iter_mut().zip(cached) {
        *out = cached.widen();
    }
}

/// Makes `query` output number `index` of `f32` panels that have `depth` tiles each.
#[inline(always)]
pub fn put_in_lane(panels: &mut [f32], depth: usize, index: usize, query: &[f32], scale: f32) {
    for (lanes, value) in panels[index / LANES * depth * TILE..].as_chunks_mut::<LANES>().0.iter_mut().zip(query) {
        lanes[index % LANES] = value * scale;
    }
}

/// Panels of one length that lie one after another.
pub struct Adjacent<'a> {
    pub values: &'a [f32],
    pub panel_len: usize,
    pub depths: &'a [usize],
}

impl Adjacent<'_> {
    /// Multiplies that many rows of `input` by strip number `index`.
    #[inline(always)]
    pub fn multiply(&self, multiplier: &Multiplier<f32>, out: &mut [F32x16], input: &[f32], rows: usize, index: usize) {
        let starts: [usize; STRIP] = std::array::from_fn(|panel| (index * STRIP + panel) * self.panel_len);
        let panels = Panels { values: self.values, starts: &starts, depths: self.depths };
        multiplier.multiply(out, input, rows, &panels, &mut Prefetcher::default());
    }
}
