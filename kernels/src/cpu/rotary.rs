//! From a row of projections to the heads that attention takes: norms and rotary position embeddings.

use super::prefetch::Prefetch;
use super::rowwise::{Scaling, norm_factor};
use crate::{Batch, Heads, PositionScaling, QkvLayout};

/// Rows of projections lie too far apart for the hardware to prefetch, so their readers do, this far ahead.
pub const ROWS_AHEAD: usize = 4;

/// `frequencies` has `half` for one axis, or for each of three.
pub fn fill_rotations(out: &mut [f32], frequencies: &[f32], half: usize, scaling: PositionScaling, batch: &Batch) {
    for (row, place) in batch.segments().iter().flat_map(|segment| segment.rows_and_places()) {
        let (cosines, sines) = out[2 * half * row..][..2 * half].split_at_mut(half);
        let scale = scaling.at(place[0] as usize);
        for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
            let axes = frequencies[pair..].iter().step_by(half).zip(place);
            let (sin, cos) = axes.map(|(frequency, along)| along as f32 * frequency).sum::<f32>().sin_cos();
            *sine = sin * scale;
            *cosine = cos * scale;
        }
    }
}

/// What happens to a query or a key.
#[derive(Clone, Copy)]
pub struct Turning<'a> {
    pub norm: Option<Scaling<'a>>,
    /// For each row, `rotated / 2` cosines and as many sines.
    pub rotations: &'a [f32],
    pub rotated: usize,
    pub interleaved: bool,
}

impl Turning<'_> {
    #[inline(always)]
    pub fn apply(self, out: &mut [f32], head: &[f32], row: usize) {
        match self.norm {
            Some(norm) => norm.apply(out, head, |out, value| *out = value),
            None => out.copy_from_slice(head),
        }
        let (cosines, sines) = self.rotations[row * self.rotated..][..self.rotated].split_at(self.rotated / 2);
        let angles = cosines.iter().zip(sines);
        if self.interleaved {
            for ([first, second], (cosine, sine)) in out.as_chunks_mut().0.iter_mut().zip(angles) {
                turn(first, second, *cosine, *sine);
            }
        } else {
            let (firsts, seconds) = out.split_at_mut(self.rotated / 2);
            for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(angles) {
                turn(first, second, *cosine, *sine);
            }
        }
    }
}

#[inline(always)]
fn turn(first: &mut f32, second: &mut f32, cosine: f32, sine: f32) {
    (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
}

/// A batch's queries, keys and values, with what is done to each head.
#[derive(Clone, Copy)]
pub struct Projections<'a> {
    pub qkv: &'a [f32],
    pub heads: Heads,
    pub layout: QkvLayout,
    pub queries: Turning<'a>,
    pub keys: Turning<'a>,
    pub value_epsilon: Option<f32>,
    pub sinks: Option<&'a [f32]>,
}

impl Projections<'_> {
    #[inline(always)]
    pub fn rotated_query(&self, out: &mut [f32], row: usize, head: usize, scale: f32) {
        self.queries.apply(out, self.head(row, head * self.layout.query_stride(self.heads)), row);
        out.iter_mut().for_each(|value| *value *= scale);
    }

    #[inline(always)]
    pub fn gate(&self, row: usize, head: usize) -> Option<&[f32]> {
        self.layout.gated.then(|| self.head(row, (2 * head + 1) * self.heads.size))
    }

    #[inline(always)]
    pub fn rotated_key(&self, out: &mut [f32], row: usize, kv_head: usize) {
        self.keys.apply(out, self.head(row, self.layout.keys_at(self.heads) + kv_head * self.heads.size), row);
    }

    /// With the factor that norms it.
    #[inline(always)]
    pub fn value(&self, row: usize, kv_head: usize) -> (&[f32], f32) {
        let value = self.head(row, self.layout.values_at(self.heads) + kv_head * self.heads.size);
        (value, self.value_epsilon.map_or(1.0, |epsilon| norm_factor(value, epsilon)))
    }

    /// The row may lie past the last.
    #[inline(always)]
    pub fn prefetch_key_or_value(&self, row: usize, kv_head: usize, is_value: bool) {
        let first = if is_value { self.layout.values_at(self.heads) } else { self.layout.keys_at(self.heads) };
        self.prefetch(row, first + kv_head * self.heads.size);
    }

    #[inline(always)]
    pub fn prefetch_query(&self, row: usize, head: usize) {
        self.prefetch(row, head * self.layout.query_stride(self.heads));
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, column: usize) {
        let start = row * self.layout.width(self.heads) + column;
        Prefetch::of(self.qkv, start..start + self.heads.size).all();
    }

    #[inline(always)]
    fn head(&self, row: usize, column: usize) -> &[f32] {
        &self.qkv[row * self.layout.width(self.heads) + column..][..self.heads.size]
    }
}
