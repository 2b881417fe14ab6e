//! The one multiplication kernel: a few rows of input times a strip of tiles.
//!
//! Matmuls, attention scores and attention's weighted sums all go through it. An output is one lane's
//! running sum over the inputs in order, so it has the same bits however many rows go with it.
//!
//! Inputs and outputs are laid out `[16 values][row]`, that is, the rows take turns in pieces of 16.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
mod compressed;
mod portable;

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use half::bf16;

use super::Isa;
use super::compression::SideInfo;
use super::math::vector;
use super::prefetch::Prefetcher;
use super::tile::{Element, F32x16, Kind, LANES, TILE};

/// The fewest panels that one call multiplies by.
pub const STRIP: usize = 2;
pub const STRIP_WIDTH: usize = STRIP * LANES;
/// The most rows that any instruction set takes in one call.
pub const MAX_ROWS: usize = 12;

/// Tile `d` of panel `p` starts at `values[starts[p] + depths[d]]`. The panels make whole strips.
pub struct Panels<'a, W> {
    pub values: &'a [W],
    pub starts: &'a [usize],
    pub depths: &'a [usize],
}

/// A tile's factors from four inputs, which lie together for every element type.
type Quarter<W> = [W; TILE / 4];

type Kernel<W> = unsafe fn(&mut [F32x16], &[f32], &Panels<W>, &mut Prefetcher);
type Widen<W> = unsafe fn(&mut [bf16], &[W]);

/// The kernel for `n` rows is at `n - 1`.
struct Table<W: 'static> {
    kernels: &'static [Kernel<W>],
    widen: Widen<W>,
}

/// The kernels for one instruction set and element type.
#[derive(Clone, Copy)]
pub struct Multiplier<W: 'static> {
    isa: Isa,
    kernels: &'static [Kernel<W>],
    widen: Widen<W>,
    bf16_input: bool,
}

impl<W: Element> Multiplier<W> {
    pub fn new(isa: Isa) -> Self {
        Self::rounding_inputs(isa, W::KIND != Kind::Fp8)
    }

    /// Inputs are rounded to bf16 if that `may_round`, and is quicker.
    pub fn rounding_inputs(isa: Isa, may_round: bool) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(Table { kernels, widen }) = (may_round && isa == Isa::Avx512Bf16).then(avx512::dot).flatten() {
            return Self { isa, kernels, widen, bf16_input: true };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _: bool = may_round;
        let Table { kernels, widen } = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => avx512::kernels(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::kernels(),
            _ => portable::kernels(),
        };
        Self { isa, kernels, widen, bf16_input: false }
    }

    /// The one for what [`Multiplier::widen`] makes. It takes the same inputs, and gives the same bits.
    pub fn widened(&self) -> Multiplier<bf16> {
        Multiplier::rounding_inputs(self.isa, self.bf16_input)
    }

    /// Turns tiles of FP8 into bf16 ones, so that several passes share that work.
    #[inline(always)]
    pub fn widen(&self, out: &mut [bf16], tiles: &[W]) {
        // SAFETY: `Cpu` checked the instruction set.
        unsafe { (self.widen)(out, tiles) }
    }

    pub fn has_bf16_input(&self) -> bool {
        self.bf16_input
    }

    /// Up to this many rows, unpacking weights in registers for each pass is quicker than sharing an unpacked copy. The
    /// CPUs with the bf16 dot product have vector units to spare beside their multipliers.
    pub fn most_rows_without_copy(&self) -> usize {
        if self.bf16_input { 64 } else { 3 * self.max_rows() / 2 }
    }

    pub fn max_rows(&self) -> usize {
        self.kernels.len()
    }

    /// Cuts `rows` into the fewest groups that fit in registers, of nearly equal size.
    pub fn row_groups(&self, rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<W> {
        let groups = rows.div_ceil(self.kernels.len());
        (0..groups).map(move |group| rows * group / groups..rows * (group + 1) / groups)
    }

    /// The `f32` words that 16 inputs take.
    #[inline(always)]
    pub fn piece_len(&self) -> usize {
        if self.bf16_input { LANES / 2 } else { LANES }
    }

    /// Stores `values` as piece number `piece` of an input.
    #[inline(always)]
    pub fn put(&self, input: &mut [f32], piece: usize, values: &F32x16) {
        let values = *values;
        let values = vector(|lane| values[lane] * W::INPUT_SCALE);
        if self.bf16_input {
            let mut rounded = [bf16::ZERO; LANES];
            for lane in 0..LANES {
                rounded[lane] = bf16::narrow(values[lane]);
            }
            input.as_chunks_mut::<{ LANES / 2 }>().0[piece] = bytemuck::cast(rounded);
        } else {
            input.as_chunks_mut().0[piece] = values;
        }
    }

    /// Stores `values`, zero-padded to whole pieces, as one of an input's `rows`.
    #[inline(always)]
    pub fn put_row(&self, input: &mut [f32], row: usize, rows: usize, values: &[f32]) {
        let (whole, rest) = values.as_chunks();
        for (depth, values) in whole.iter().enumerate() {
            self.put(input, depth * rows + row, values);
        }
        if !rest.is_empty() {
            let mut padded = [0.0; LANES];
            padded[..rest.len()].copy_from_slice(rest);
            self.put(input, whole.len() * rows + row, &padded);
        }
    }

    /// Sets `out[panel * rows + row]` to that row of `input` times that panel. Each tile is a turn of the prefetcher.
    #[inline(always)]
    pub fn multiply(
        &self,
        out: &mut [F32x16],
        input: &[f32],
        rows: usize,
        panels: &Panels<W>,
        prefetcher: &mut Prefetcher,
    ) {
        // SAFETY: the kernels check their bounds, and `Cpu` checked the instruction set.
        unsafe { self.kernels[rows - 1](out, input, panels, prefetcher) }
    }
}

/// The kernels for a compressed strip. They take the inputs of a [`Multiplier`] of bf16.
#[derive(Clone, Copy)]
pub struct CompressedMultiplier(&'static [compressed::Kernel]);

impl CompressedMultiplier {
    /// Without SIMD, decompressing would cost more than it saves.
    pub fn new(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Some(Self(avx512::compressed_dot_kernels())),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Some(Self(avx512::compressed_kernels())),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Some(Self(avx2::compressed_kernels())),
            _ => None,
        }
    }

    pub fn max_rows(self) -> usize {
        self.0.len()
    }

    /// As [`Multiplier::multiply`].
    #[inline(always)]
    pub fn multiply(
        self,
        out: &mut [F32x16],
        input: &[f32],
        rows: usize,
        (words, side_info): (&[u16], &SideInfo),
        prefetcher: &mut Prefetcher,
    ) {
        // SAFETY: the kernels check their bounds, and `Cpu` checked the instruction set.
        unsafe { self.0[rows - 1](out, input, words, side_info, prefetcher) }
    }
}

/// 16 lanes of one instruction set. Every method is unsafe to call on a CPU without it.
trait Simd {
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
unsafe fn multiply<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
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
unsafe fn store<S: Simd, const ROWS: usize, const PANELS: usize>(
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
unsafe fn add_tiles<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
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
unsafe fn add_quarter<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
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
unsafe fn widen<S: Simd, W: Element>(out: &mut [bf16], tiles: &[W]) {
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
        pub(super) fn $name<W: Element>() -> super::Table<W> {
            $(#[target_feature(enable = $features)])?
            unsafe fn kernel<W: Element, const ROWS: usize, const PANELS: usize>(
                out: &mut [F32x16],
                input: &[f32],
                panels: &super::Panels<W>,
                prefetcher: &mut crate::cpu::prefetch::Prefetcher,
            ) {
                // SAFETY: this function has the same requirement of its caller.
                unsafe { super::multiply::<$simd, W, ROWS, PANELS>(out, input, panels, prefetcher) }
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn widen<W: Element>(out: &mut [half::bf16], tiles: &[W]) {
                // SAFETY: as above.
                unsafe { super::widen::<$simd, W>(out, tiles) }
            }
            super::Table { kernels: &[$(kernel::<W, $rows, $panels>),+], widen }
        }
    };
}
use kernel_table;
