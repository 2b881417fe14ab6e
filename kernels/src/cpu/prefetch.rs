use std::ops::Range;

const LINE_BYTES: usize = 64;

/// Addresses to bring into the cache. Nothing reads through them, so they may run past a matrix into the next.
#[derive(Clone, Copy, Default)]
pub struct Prefetch {
    start: usize,
    bytes: usize,
}

impl Prefetch {
    #[inline(always)]
    pub fn of<T>(values: &[T], range: Range<usize>) -> Self {
        Self { start: values.as_ptr().addr() + range.start * size_of::<T>(), bytes: range.len() * size_of::<T>() }
    }

    /// Number `index` of `count` equal parts.
    pub fn part(self, index: usize, count: usize) -> Self {
        Self { start: self.start + self.bytes * index / count, bytes: self.bytes / count }
    }

    /// The first `some` of `count` equal parts, and the rest.
    pub fn split(self, some: usize, count: usize) -> (Self, Self) {
        let bytes = self.bytes * some / count;
        (Self { bytes, ..self }, Self { start: self.start + bytes, bytes: self.bytes - bytes })
    }

    #[inline(always)]
    pub fn all(self) {
        self.over(1).advance();
    }

    /// Spreads the prefetches evenly over a kernel's run, so that memory and arithmetic overlap.
    #[inline(always)]
    pub fn over(self, turns: usize) -> Prefetcher {
        Prefetcher { next: self.start, lines_per_turn: self.bytes.div_ceil(LINE_BYTES * turns) }
    }
}

pub struct Prefetcher {
    next: usize,
    lines_per_turn: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn advance(&mut self) {
        for _ in 0..self.lines_per_turn {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch reads nothing, whatever the address, and SSE is part of x86-64.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(self.next));
            }
            self.next += LINE_BYTES;
        }
    }
}
