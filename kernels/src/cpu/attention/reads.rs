//! Where a task reads the cache. Pages lie apart, so the hardware cannot guess the next, and the task prefetches them in
//! the order in which it uses them: a span's keys for one head, and then its values.

use std::ops::Range;

use super::tasks::SPAN_PAGES;
use crate::cpu::paging::Paging;
use crate::cpu::prefetch::{Prefetch, load};
use crate::cpu::tile::Element;

/// How far ahead pages are asked for that only one group reads.
const LEAD_BYTES: usize = 16 << 10;

/// One head's pages of a span, as far as a task sees them.
#[derive(Clone, Default)]
pub struct PageStarts {
    pub pages: Range<usize>,
    pub starts: [usize; SPAN_PAGES],
}

impl PageStarts {
    #[inline(always)]
    pub fn in_cache(&self) -> &[usize] {
        &self.starts[..self.pages.len()]
    }

    #[inline(always)]
    pub fn of_next_head(&self, paging: Paging) -> Self {
        Self { pages: self.pages.clone(), starts: self.starts.map(|start| start + paging.head_len()) }
    }
}

/// How far the prefetches run ahead of the reads, in halves of pages. A half is a page's keys or its values.
pub struct Lead<'a, W> {
    cache: &'a [W],
    half_len: usize,
    halves: usize,
}

impl<'a, W: Element> Lead<'a, W> {
    /// For a span that so many `groups` read in turn. The first of several would overtake a lead of less than a span.
    #[inline(always)]
    pub fn new(cache: &'a [W], paging: Paging, groups: usize) -> Self {
        let half_len = paging.values_offset();
        let halves = if groups == 1 { LEAD_BYTES.div_ceil(half_len * size_of::<W>()) } else { usize::MAX };
        Self { cache, half_len, halves: halves.min(2 * SPAN_PAGES) }
    }

    /// Reads what an earlier task would have prefetched of these pages.
    #[inline(always)]
    pub fn load(&self, pages: &PageStarts) {
        self.halves_of(pages).take(self.halves).for_each(|half| load(&self.cache[half]));
    }

    /// What to prefetch while `pages` are read.
    #[inline(always)]
    pub fn runs(&self, pages: &PageStarts, next: &PageStarts) -> [Prefetch; 2 * SPAN_PAGES] {
        let halves = self.halves_of(pages).skip(self.halves).chain(self.halves_of(next).take(self.halves));
        let mut runs = [Prefetch::default(); 2 * SPAN_PAGES];
        halves.enumerate().for_each(|(index, half)| runs[index] = Prefetch::of(self.cache, half));
        runs
    }

    #[inline(always)]
    fn halves_of(&self, pages: &PageStarts) -> impl Iterator<Item = Range<usize>> {
        let (starts, len) = (pages.in_cache(), self.half_len);
        let keys = starts.iter().map(move |&start| start..start + len);
        keys.chain(starts.iter().map(move |&start| start + len..start + 2 * len))
    }
}
