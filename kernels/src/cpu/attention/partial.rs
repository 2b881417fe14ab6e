//! A group's attention over some spans, not yet normalised.

use super::softmax::Softmax;
use crate::cpu::math::{exp2, larger, vector};
use crate::cpu::paging::Paging;
use crate::cpu::tile::{F32x16, LANES};

pub struct Partial<'a> {
    tops: &'a mut F32x16,
    totals: &'a mut F32x16,
    /// The values, summed with the softmax's weights: `[16 dimensions][query]`.
    sums: &'a mut [F32x16],
    rows: usize,
}

impl<'a> Partial<'a> {
    /// The lines of memory that one for so many queries takes.
    pub fn len(paging: Paging, rows: usize) -> usize {
        2 + rows * paging.padded_head() / LANES
    }

    /// `memory` may be longer.
    #[inline(always)]
    pub fn of(memory: &'a mut [F32x16], paging: Paging, rows: usize) -> Self {
        let [tops, totals, sums @ ..] = &mut memory[..Self::len(paging, rows)] else { unreachable!("it has a header") };
        Self { tops, totals, sums, rows }
    }

    #[inline(always)]
    pub fn clear(self) {
        Softmax { tops: *self.tops, totals: *self.totals } = Softmax::EMPTY;
        self.sums.fill([0.0; LANES]);
    }

    /// Adds a later span. Merging into a cleared partial copies the span exactly, and a query that sees none of the span
    /// keeps what it has.
    #[inline(always)]
    pub fn merge(&mut self, span: Softmax, sums: &[F32x16]) {
        let mut own = Softmax { tops: *self.tops, totals: *self.totals };
        let [mut own_scales, mut other_scales] = [[0.0; LANES]; 2];
        for query in 0..LANES {
            let top = larger(own.tops[query], span.tops[query]);
            own_scales[query] = exp2(own.tops[query] - top);
            other_scales[query] = exp2(span.tops[query] - top);
            own.tops[query] = top;
            own.totals[query] = own.totals[query] * own_scales[query] + span.totals[query] * other_scales[query];
        }
        (*self.tops, *self.totals) = (own.tops, own.totals);
        let sums = &sums[..self.sums.len()];
        for (query, (own_scale, other_scale)) in own_scales.into_iter().zip(other_scales).take(self.rows).enumerate() {
            let mut at = query;
            while at < sums.len() {
                let (own, other) = (self.sums[at], sums[at]);
                self.sums[at] = vector(|lane| own[lane] * own_scale + other[lane] * other_scale);
                at += self.rows;
            }
        }
    }

    #[inline(always)]
    pub fn merge_partial(&mut self, later: &Partial) {
        self.merge(Softmax { tops: *later.tops, totals: *later.totals }, later.sums);
    }

    /// Writes a query's result, times `unit`. A `sink` is a score without a value.
    #[inline(always)]
    pub fn normalise(&self, out: &mut [f32], query: usize, sink: Option<f32>, unit: f32) {
        let scale = unit / (self.totals[query] + sink.map_or(0.0, |sink| exp2(sink - self.tops[query])));
        let (whole, rest) = out.as_chunks_mut::<LANES>();
        for (panel, out) in whole.iter_mut().enumerate() {
            let sums = self.sums[panel * self.rows + query];
            *out = vector(|lane| sums[lane] * scale);
        }
        for (lane, out) in rest.iter_mut().enumerate() {
            *out = self.sums[whole.len() * self.rows + query][lane] * scale;
        }
    }
}
