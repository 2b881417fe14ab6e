//! Software prefetches. One core reads memory fastest when it asks for each line well ahead, at an even pace.
//! Bursts of 32 lines cost a Zen 5 a third of its bandwidth.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::Pod;

use super::isa::is_amd;
use super::math::keep_turns_apart;

const LINE_BYTES: usize = 64;
/// A [`Prefetcher`] asks for this much at a time, which spares it instructions.
const PIECE_BYTES: usize = 4 * LINE_BYTES;

/// Addresses to bring into the cache. Nothing reads through them, so they may run past a matrix into the next.
#[derive(Clone, Copy, Default)]
pub struct Prefetch {
    start: usize,
    bytes: usize,
    is_non_temporal: bool,
}

impl Prefetch {
    #[inline(always)]
    pub fn of<T>(values: *const [T], range: Range<usize>) -> Self {
        Self {
            start: values.addr() + range.start * size_of::<T>(),
            bytes: (range.end - range.start) * size_of::<T>(),
            is_non_temporal: false,
        }
    }

    /// For values that are read once, soon after. On AMD's cores they then push less else out of the caches, which
    /// makes a decoding step a few percent quicker. It has not been measured on Intel's.
    #[inline(always)]
    pub fn for_one_use(self) -> Self {
        static IS_AMD: LazyLock<bool> = LazyLock::new(is_amd);
        Self { is_non_temporal: *IS_AMD, ..self }
    }

    /// At most so many of its first bytes.
    #[inline(always)]
    pub fn first(self, bytes: usize) -> Self {
        Self { bytes: bytes.min(self.bytes), ..self }
    }

    /// What [`Prefetch::first`] leaves.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Self {
        Self { start: self.start + bytes, bytes: self.bytes.saturating_sub(bytes), ..self }
    }

    #[inline(always)]
    pub fn all(self) {
        for line in 0..self.bytes.div_ceil(LINE_BYTES) {
            prefetch_line(self.start + line * LINE_BYTES, Level::Second);
        }
    }
}

/// Spreads the prefetches of some runs evenly over a kernel's turns, so that memory and arithmetic overlap.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher<'a> {
    next: usize,
    end: usize,
    is_non_temporal: bool,
    later: &'a [Prefetch],
    bytes_per_quarter: isize,
    bytes_due: isize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(runs: &'a [Prefetch], turns: usize) -> Self {
        let bytes: usize = runs.iter().map(|run| run.bytes).sum();
        let even = bytes.div_ceil(turns.max(1));
        // Pieces that come at regular turns keep the branch predictable.
        let bytes_per_turn = if (1..LINE_BYTES * 2).contains(&even) { even.next_power_of_two() } else { even };
        Self { later: runs, bytes_per_quarter: bytes_per_turn.div_ceil(4) as isize, ..Self::default() }
    }

    #[inline(always)]
    pub fn advance(&mut self, turns: usize) {
        self.advance_quarters(4 * turns);
    }

    #[inline(always)]
    pub fn advance_quarters(&mut self, quarters: usize) {
        self.bytes_due += quarters as isize * self.bytes_per_quarter;
        while self.bytes_due > 0 {
            if self.next < self.end {
                let lines = (0..PIECE_BYTES / LINE_BYTES).map(|line| self.next + line * LINE_BYTES);
                if self.is_non_temporal {
                    lines.for_each(|line| prefetch_line(line, Level::NonTemporal));
                } else {
                    lines.for_each(|line| prefetch_line(line, Level::Second));
                }
                self.next += PIECE_BYTES;
                self.bytes_due -= PIECE_BYTES as isize;
            } else if let Some(run) = self.later.split_off_first() {
                (self.next, self.end, self.is_non_temporal) = (run.start, run.start + run.bytes, run.is_non_temporal);
            } else {
                (self.bytes_per_quarter, self.bytes_due) = (0, 0);
            }
        }
    }
}

/// Brings as many lines as `value` has, from so many bytes after it, into L1.
#[inline(always)]
pub fn lift<T>(value: &T, ahead: usize) {
    let start = std::ptr::from_ref(value).addr() + ahead;
    (0..size_of::<T>() / LINE_BYTES).for_each(|line| prefetch_line(start + line * LINE_BYTES, Level::First));
}

/// Brings many values into the cache, and waits for them.
#[inline(always)]
pub fn load<T: Pod>(values: &[T]) {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    std::hint::black_box(bytes.as_chunks::<LINE_BYTES>().0.iter().fold(0, |all, line| {
        keep_turns_apart();
        all | line[0]
    }));
}

/// The cache that a line goes into.
enum Level {
    First,
    Second,
    /// The first, and no other afterwards.
    NonTemporal,
}

#[inline(always)]
fn prefetch_line(address: usize, level: Level) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, whatever the address, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = std::ptr::without_provenance(address);
        match level {
            Level::First => _mm_prefetch::<_MM_HINT_T0>(address),
            Level::Second => _mm_prefetch::<_MM_HINT_T1>(address),
            Level::NonTemporal => _mm_prefetch::<_MM_HINT_NTA>(address),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _: (usize, Level) = (address, level);
}
