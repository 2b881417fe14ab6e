//! The loops of the multiplication, which each instruction set fills in with its [`Simd`].

use std::sync::atomic::{Ordering, compiler_fence};

use half::bf16;

use super::{Panels, STRIP};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::tile::{Element, F32x16, LANES, TILE};

/// A tile's factors from four inputs, which lie together for every element type.
pub type Quarter<W> = [W; TILE / 4];

pub type Kernel<W> = unsafe fn(&mut [F32x16], &[f32], &Panels<W>, &mut Prefetcher);
pub type Widen<W> = unsafe fn(&mut [bf16], &[W]);

/// The kernel for `n` rows is at `n - 1`.
#[derive(Clone, Copy)]
pub struct Table<W: 'static> {
    pub kernels: &'static [Kernel<W>],
    pub widen: Widen<W>,
    /// The panels that each takes at a time.
    pub panels: &'static [usize],
}

/// 16 lanes of one instruction set. Every method is unsafe to call on a CPU without it.
pub trait Simd {
    /// Has the bits of [`F32x16`].
    type Vector: Copy;
    /// Inputs in one `f32` word, which one `multiply_add` consumes.
    const INPUTS_PER_WORD: usize = 1;
    /// Whether to unroll the four quarters, where each is so short that a loop would cost time.
    const UNROLLS_TILES: bool = false;

    unsafe fn splat(word: f32) -> Self::Vector;
    /// The factors for the quarter's input word number `word`.
    unsafe fn factors<W: Element>(quarter: &Quarter<W>, word: usize) -> Self::Vector;
    unsafe fn multiply_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    unsafe fn lanes(vector: Self::Vector) -> F32x16;
}

#[inline(always)]
pub unsafe fn multiply<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    out: &mut [F32x16],
    input: &[f32],
    panels: &Panels<W>,
    shared_prefetcher: &mut Prefetcher,
) {
    let mut prefetcher = *shared_prefetcher;
    let (whole, rest) = panels.starts.as_chunks::<PANELS>();
    let (out, last_out) = out[..panels.starts.len() * ROWS].split_at_mut(whole.len() * PANELS * ROWS);
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        for (starts, out) in whole.iter().zip(out.chunks_exact_mut(PANELS * ROWS)) {
            walk::<S, W, ROWS, PANELS>(out, input, panels, starts, &mut prefetcher);
        }
        if const { PANELS > STRIP }
            && let Some(starts) = rest.first_chunk()
        {
            walk::<S, W, ROWS, STRIP>(last_out, input, panels, starts, &mut prefetcher);
        }
    }
    *shared_prefetcher = prefetcher;
}

/// Keeps `ROWS` by `PANELS` sums in registers over all depths.
#[inline(always)]
unsafe fn walk<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    out: &mut [F32x16],
    input: &[f32],
    &Panels { values, depths, .. }: &Panels<W>,
    starts: &[usize; PANELS],
    prefetcher: &mut Prefetcher,
) {
    let words = LANES / S::INPUTS_PER_WORD;
    // SAFETY: the caller vouches for the instruction set; all indexing is checked.
    unsafe {
        let mut sums = [[S::splat(0.0); PANELS]; ROWS];
        for (depth, input) in depths.iter().zip(input[..depths.len() * ROWS * words].chunks_exact(ROWS * words)) {
            let mut tiles = [values.as_chunks().0.first_chunk().expect("a whole tile"); PANELS];
            for (tile, start) in tiles.iter_mut().zip(starts) {
                *tile = values[start + depth..].as_chunks().0.first_chunk().expect("a whole tile");
            }
            add_tiles::<S, W, ROWS, PANELS>(&mut sums, input, tiles, prefetcher);
        }
        store::<S, ROWS, PANELS>(out, &sums);
    }
}

#[inline(always)]
pub unsafe fn store<S: Simd, const ROWS: usize, const PANELS: usize>(
    out: &mut [F32x16],
    sums: &[[S::Vector; PANELS]; ROWS],
) {
    let out = &mut out[..PANELS * ROWS];
    for (row, sums) in sums.iter().enumerate() {
        for (panel, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller vouches for the instruction set.
            out[panel * ROWS + row] = unsafe { S::lanes(sum) };
        }
    }
}

#[inline(always)]
pub unsafe fn add_tiles<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    input: &[f32],
    tiles: [&[Quarter<W>; 4]; PANELS],
    prefetcher: &mut Prefetcher,
) {
    // Few rows by many panels are bound by memory, and a whole depth's prefetches would be too long a burst.
    let prefetches_by_quarter = PANELS > STRIP;
    if !prefetches_by_quarter {
        prefetcher.advance(PANELS);
    }
    let quarters = |quarter: usize| std::array::from_fn(|panel| &tiles[panel][quarter]);
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        if S::UNROLLS_TILES {
            add_quarter::<S, W, ROWS, PANELS>(sums, input, quarters(0), 0);
            add_quarter::<S, W, ROWS, PANELS>(sums, input, quarters(1), 1);
            add_quarter::<S, W, ROWS, PANELS>(sums, input, quarters(2), 2);
            add_quarter::<S, W, ROWS, PANELS>(sums, input, quarters(3), 3);
        } else {
            for quarter in 0..4 {
                if prefetches_by_quarter {
                    prefetcher.advance_quarters(PANELS);
                }
                add_quarter::<S, W, ROWS, PANELS>(sums, input, quarters(quarter), quarter);
            }
        }
    }
}

/// Within a quarter, which part of a 32-bit word is meant is known at compile time.
#[inline(always)]
pub unsafe fn add_quarter<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    input: &[f32],
    quarters: [&Quarter<W>; PANELS],
    quarter: usize,
) {
    let words = 4 / S::INPUTS_PER_WORD;
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        for word in 0..words {
            let mut factors = [S::splat(0.0); PANELS];
            for panel in 0..PANELS {
                factors[panel] = S::factors(quarters[panel], word);
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let value = S::splat(input[(4 * row + quarter) * words + word]);
                for panel in 0..PANELS {
                    sums[panel] = S::multiply_add(factors[panel], value, sums[panel]);
                }
            }
            if S::UNROLLS_TILES && ROWS > 4 {
                // The compiler would keep the next word's factors, for which no register is left.
                compiler_fence(Ordering::SeqCst);
            }
        }
    }
}

/// Every FP8 value is a bf16, so nothing is rounded.
#[inline(always)]
pub unsafe fn widen<S: Simd, W: Element>(out: &mut [bf16], tiles: &[W]) {
    let out: &mut [[[u32; LANES]; 2]] = bytemuck::cast_slice_mut(out);
    for (out, quarter) in out.iter_mut().zip(tiles.as_chunks().0) {
        let mut lines = [[0; LANES]; 2];
        for (pair, line) in lines.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the instruction set.
            unsafe {
                if S::INPUTS_PER_WORD == 2 {
                    *line = bytemuck::cast(S::lanes(S::factors::<W>(quarter, pair)));
                } else {
                    let even = S::lanes(S::factors::<W>(quarter, 2 * pair));
                    let odd = S::lanes(S::factors::<W>(quarter, 2 * pair + 1));
                    *line = std::array::from_fn(|lane| even[lane].to_bits() >> 16 | odd[lane].to_bits());
                }
            }
        }
        *out = lines;
    }
}

/// Defines `$name()`, the table of kernels for 1, 2, ... rows, each with its panels at a time.
macro_rules! kernel_table {
    ($name:ident, $simd:ty, $($features:literal)?, [$($rows:literal x $panels:literal),+]) => {
        pub(super) fn $name<W: Element>() -> super::kernel::Table<W> {
            $(#[target_feature(enable = $features)])?
            unsafe fn kernel<W: Element, const ROWS: usize, const PANELS: usize>(
                out: &mut [F32x16],
                input: &[f32],
                panels: &super::Panels<W>,
                prefetcher: &mut crate::cpu::prefetch::Prefetcher,
            ) {
                // SAFETY: this function has the same requirement of its caller.
                unsafe { super::kernel::multiply::<$simd, W, ROWS, PANELS>(out, input, panels, prefetcher) }
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn widen<W: Element>(out: &mut [half::bf16], tiles: &[W]) {
                // SAFETY: as above.
                unsafe { super::kernel::widen::<$simd, W>(out, tiles) }
            }
            super::kernel::Table { kernels: &[$(kernel::<W, $rows, $panels>),+], widen, panels: &[$($panels),+] }
        }
    };
}
pub(super) use kernel_table;
