//! Software prefetches. One core reads memory fastest when it asks for each line well ahead, at an even pace.

use std::ops::Range;

const LINE_BYTES: usize = 64;

/// Addresses to bring into the cache. Nothing reads through them, so they may run past a matrix into the next.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefetch {
    start: usize,
    bytes: usize,
}

impl Prefetch {
    #[inline(always)]
    pub fn of<T>(values: *const [T], range: Range<usize>) -> Self {
        Self { start: values.addr() + range.start * size_of::<T>(), bytes: range.len() * size_of::<T>() }
    }

    pub fn is_empty(self) -> bool {
        self.bytes == 0
    }

    /// Number `index` of `count` equal parts.
    pub fn part(self, index: usize, count: usize) -> Self {
        Self { start: self.start + self.bytes * index / count, bytes: self.bytes / count }
    }

    /// At most so many of its first bytes.
    #[inline(always)]
    pub fn first(self, bytes: usize) -> Self {
        Self { bytes: bytes.min(self.bytes), ..self }
    }

    /// What [`Prefetch::first`] leaves.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Self {
        Self { start: self.start + bytes, bytes: self.bytes.saturating_sub(bytes) }
    }

    #[inline(always)]
    pub fn all(self) {
        (self.start..self.start + self.bytes).step_by(LINE_BYTES).for_each(prefetch_line);
    }
}

/// Spreads the prefetches of some runs evenly over a kernel's turns, so that memory and arithmetic overlap.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher<'a> {
    next: usize,
    end: usize,
    later: &'a [Prefetch],
    bytes_per_turn: isize,
    bytes_due: isize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(runs: &'a [Prefetch], turns: usize) -> Self {
        let bytes: usize = runs.iter().map(|run| run.bytes).sum();
        Self { later: runs, bytes_per_turn: bytes.div_ceil(turns.max(1)) as isize, ..Self::default() }
    }

    #[inline(always)]
    pub fn advance(&mut self, turns: usize) {
        self.bytes_due += turns as isize * self.bytes_per_turn;
        while self.bytes_due > 0 {
            if self.next < self.end {
                prefetch_line(self.next);
                self.next += LINE_BYTES;
                self.bytes_due -= LINE_BYTES as isize;
            } else if let Some(run) = self.later.split_off_first() {
                (self.next, self.end) = (run.start, run.start + run.bytes);
            } else {
                (self.bytes_per_turn, self.bytes_due) = (0, 0);
            }
        }
    }
}

#[inline(always)]
fn prefetch_line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, whatever the address, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _: usize = address;
}
