//! One group's attention over one span: scores, softmax, weighted sum of values.

use std::ops::Range;

use super::Job;
use super::partial::Partial;
use super::softmax::Weigher;
use super::tasks::{Group, SPAN_PAGES};
use crate::cpu::math::vector;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{MAX_ROWS, Multiplier, Panels, STRIP};
use crate::cpu::tile::{Element, F32x16};

/// Some pages of a span, in the cache or in a widened copy.
pub struct Pages<'a, V: 'static> {
    pub multiplier: Multiplier<V>,
    pub memory: &'a [V],
    /// The number of the first within its sequence.
    pub first: usize,
    /// Where each starts in `memory`.
    pub starts: &'a [usize],
}

pub struct SpanWork<'a, W> {
    pub job: &'a Job<'a, W>,
    pub weigher: Weigher,
    /// Where each tile of a page's keys starts, and each of its values.
    pub key_tiles: &'a [usize],
    pub value_tiles: &'a [usize],
    /// `[page][query]`
    pub scores: &'a mut [F32x16],
    /// The multiplier's input: the scores' exponentials.
    pub weights: &'a mut [F32x16],
    /// `[16 dimensions][query]`
    pub sums: &'a mut [F32x16],
}

impl<W: Element> SpanWork<'_, W> {
    /// The lines of its scores, and of its weights.
    pub const SPAN_LEN: usize = SPAN_PAGES * MAX_ROWS;

    /// The prefetcher's turns in [`SpanWork::attend`].
    #[inline(always)]
    pub fn turns(&self, pages: usize, rows: usize) -> usize {
        pages * (self.key_tiles.len() + self.value_tiles.len()) + rows
    }

    /// Merges what the group sees of the pages into its partial result. `queries` is the multiplier's input.
    #[inline(always)]
    pub fn attend<V: Element>(
        &mut self,
        group: &Group,
        queries: &[f32],
        pages: &Pages<V>,
        mut partial: Partial,
        prefetcher: &mut Prefetcher,
    ) {
        let rows = group.queries.len();
        let own = group.pages.start.max(pages.first)..group.pages.end.min(pages.first + pages.starts.len());
        if own.is_empty() {
            return;
        }
        let starts = &pages.starts[own.start - pages.first..own.end - pages.first];
        // A short strip repeats a page, whose second scores nothing reads.
        let mut padded = [starts[0]; SPAN_PAGES];
        padded.iter_mut().zip(starts).for_each(|(padded, &start)| *padded = start);
        let padded = &padded[..starts.len().next_multiple_of(STRIP)];
        let keys = Panels { values: pages.memory, starts: padded, depths: self.key_tiles };
        pages.multiplier.multiply(self.scores, queries, rows, &keys, prefetcher);

        self.hide_unseen_positions(group, own);
        let weights = self.weights.as_flattened_mut();
        let softmax = self.weigher.weigh(weights, &self.scores[..starts.len() * rows], rows, prefetcher);

        let values = Panels { values: pages.memory, starts: self.value_tiles, depths: starts };
        pages.multiplier.multiply(self.sums, weights, rows, &values, prefetcher);
        partial.merge(softmax, self.sums);
    }

    #[inline(always)]
    fn hide_unseen_positions(&mut self, group: &Group, pages: Range<usize>) {
        let rows = group.queries.len();
        for (index, page) in pages.enumerate().filter(|(_, page)| !group.open_pages.contains(page)) {
            let scores = &mut self.scores[index * rows..][..rows];
            if let Some(selected) = &group.selected {
                scores.iter_mut().for_each(|scores| keep(scores, selected[page].1.into()));
                continue;
            }
            let held = self.job.paging.positions(page);
            let slots_before = |position: usize| (1 << (position.clamp(held.start, held.end) - held.start)) - 1;
            for (scores, (token, _)) in scores.iter_mut().zip(group.tokens_and_heads()) {
                let seen = self.job.seen(group.segment, token);
                keep(scores, slots_before(seen.end) & !slots_before(seen.start));
            }
        }
    }
}

/// Hides the scores of the slots whose bits are not set.
#[inline(always)]
fn keep(scores: &mut F32x16, slots: u32) {
    let all = *scores;
    *scores = vector(|slot| if slots & 1 << slot == 0 { f32::NEG_INFINITY } else { all[slot] });
}
