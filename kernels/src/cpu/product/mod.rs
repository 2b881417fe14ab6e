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
mod portable;

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use half::bf16;

use super::Isa;
use super::prefetch::Prefetch;
use super::tile::{Element, F32x16, Kind, LANES, TILE};

/// Panels that one call multiplies by.
pub const STRIP: usize = 2;
pub const STRIP_WIDTH: usize = STRIP * LANES;
/// The most rows that any instruction set takes in one call.
pub const MAX_ROWS: usize = 12;

/// Where a strip's tiles lie: tile `d` of panel `p` starts at `values[panels[p] + depths[d]]`.
pub struct Strip<'a, W> {
    pub values: &'a [W],
    pub panels: [usize; STRIP],
    pub depths: &'a [usize],
    /// What to prefetch during the multiplication.
    pub prefetch: Prefetch,
    /// The starts of further tiles to prefetch, one for each tile that is read.
    pub upcoming: &'a [usize],
    /// Whether to add to the sums that the output has from earlier tiles, and not start from 0.
    pub resumes: bool,
}

/// A tile's factors from four inputs, which lie together for every element type.
type Quarter<W> = [W; TILE / 4];

type Kernel<W> = unsafe fn(&mut [F32x16], &[f32], &Strip<W>);

/// The kernels for one instruction set and element type.
#[derive(Clone, Copy)]
pub struct Multiplier<W: 'static> {
    /// The kernel for `n` rows is at `n - 1`.
    kernels: &'static [Kernel<W>],
    bf16_input: bool,
}

impl<W: Element> Multiplier<W> {
    pub fn new(isa: Isa) -> Self {
        let bf16_input = isa == Isa::Avx512Bf16 && matches!(W::KIND, Kind::Bf16 | Kind::NormalFp8);
        let kernels = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 if bf16_input => avx512::dot_kernels(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => avx512::kernels(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::kernels(),
            _ => portable::kernels(),
        };
        Self { kernels, bf16_input }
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
        let values = &values.map(|value| value * W::INPUT_SCALE);
        if self.bf16_input {
            let piece: &mut [bf16] = bytemuck::cast_slice_mut(&mut input[piece * LANES / 2..][..LANES / 2]);
            for (out, &value) in piece.iter_mut().zip(values) {
                *out = bf16::narrow(value);
            }
        } else {
            input[piece * LANES..][..LANES].copy_from_slice(values);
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

    /// Sets `out[panel * rows + row]` to that row of `input` times that panel.
    #[inline(always)]
    pub fn multiply(&self, out: &mut [F32x16], input: &[f32], rows: usize, strip: &Strip<W>) {
        // SAFETY: the kernels check their bounds, and `Cpu` checked the instruction set.
        unsafe { self.kernels[rows - 1](out, input, strip) }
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

/// Keeps `ROWS` by `PANELS` sums in registers, and walks the strip `PANELS` panels at a time.
#[inline(always)]
unsafe fn multiply<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    out: &mut [F32x16],
    input: &[f32],
    strip: &Strip<W>,
) {
    let words = LANES / S::INPUTS_PER_WORD;
    let input = &input[..strip.depths.len() * ROWS * words];
    let mut prefetcher = strip.prefetch.over(strip.depths.len() * STRIP / PANELS);
    let mut upcoming = strip.upcoming.as_chunks::<PANELS>().0.iter();
    for (panels, out) in
        strip.panels.as_chunks::<PANELS>().0.iter().zip(out[..STRIP * ROWS].chunks_exact_mut(PANELS * ROWS))
    {
        // SAFETY: the caller vouches for the instruction set; all indexing is checked.
        unsafe {
            let mut sums = [[S::splat(0.0); PANELS]; ROWS];
            if strip.resumes {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (panel, sum) in sums.iter_mut().enumerate() {
                        *sum = std::mem::transmute_copy(&out[panel * ROWS + row]);
                    }
                }
            }
            for (depth, input) in strip.depths.iter().zip(input.chunks_exact(ROWS * words)) {
                prefetcher.advance();
                for &start in upcoming.next().into_iter().flatten() {
                    Prefetch::of(strip.values, start..start + TILE).all();
                }
                let tiles: [&[Quarter<W>; 4]; PANELS] = std::array::from_fn(|panel| {
                    strip.values[panels[panel] + depth..].as_chunks().0.first_chunk().expect("a whole tile")
                });
                if S::UNROLLS_TILES {
                    add_quarter::<S, W, ROWS, PANELS>(&mut sums, input, tiles, 0);
                    add_quarter::<S, W, ROWS, PANELS>(&mut sums, input, tiles, 1);
                    add_quarter::<S, W, ROWS, PANELS>(&mut sums, input, tiles, 2);
                    add_quarter::<S, W, ROWS, PANELS>(&mut sums, input, tiles, 3);
                } else {
                    for quarter in 0..4 {
                        add_quarter::<S, W, ROWS, PANELS>(&mut sums, input, tiles, quarter);
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (panel, &sum) in sums.iter().enumerate() {
                    out[panel * ROWS + row] = S::lanes(sum);
                }
            }
        }
    }
}

/// Within a quarter, which part of a 32-bit word is meant is known at compile time.
#[inline(always)]
unsafe fn add_quarter<S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    input: &[f32],
    tiles: [&[Quarter<W>; 4]; PANELS],
    quarter: usize,
) {
    let words = 4 / S::INPUTS_PER_WORD;
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        for word in 0..words {
            let mut factors = [S::splat(0.0); PANELS];
            for panel in 0..PANELS {
                factors[panel] = S::factors(&tiles[panel][quarter], word);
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

/// Defines `$name()`, the table of kernels for 1, 2, ... rows, each with its panels at a time.
macro_rules! kernel_table {
    ($name:ident, $simd:ty, $($features:literal)?, [$($rows:literal x $panels:literal),+]) => {
        pub fn $name<W: Element>() -> &'static [super::Kernel<W>] {
            $(#[target_feature(enable = $features)])?
            unsafe fn kernel<W: Element, const ROWS: usize, const PANELS: usize>(
                out: &mut [F32x16],
                input: &[f32],
                strip: &super::Strip<W>,
            ) {
                // SAFETY: this function has the same requirement of its caller.
                unsafe { super::multiply::<$simd, W, ROWS, PANELS>(out, input, strip) }
            }
            &[$(kernel::<W, $rows, $panels>),+]
        }
    };
}
use kernel_table;
