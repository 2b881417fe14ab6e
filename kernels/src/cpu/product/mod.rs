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
mod kernel;
mod portable;

use std::ops::Range;

use half::bf16;

use self::kernel::Table;
use super::Isa;
use super::compression::SideInfo;
use super::math::vector;
use super::prefetch::Prefetcher;
use super::tile::{Element, F32x16, LANES};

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

/// The kernels for one instruction set and element type.
#[derive(Clone, Copy)]
pub struct Multiplier<W: 'static> {
    isa: Isa,
    table: Table<W>,
    bf16_input: bool,
}

impl<W: Element> Multiplier<W> {
    pub fn new(isa: Isa) -> Self {
        Self::rounding_inputs(isa, true)
    }

    /// Inputs are rounded to bf16 if that `may_round`, and is quicker.
    pub fn rounding_inputs(isa: Isa, may_round: bool) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(table) = (may_round && isa == Isa::Avx512Bf16).then(avx512::dot).flatten() {
            return Self { isa, table, bf16_input: true };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _: bool = may_round;
        let table = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => avx512::kernels(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::kernels(),
            _ => portable::kernels(),
        };
        Self { isa, table, bf16_input: false }
    }

    /// The one for what [`Multiplier::widen`] makes. It takes the same inputs, and gives the same bits.
    pub fn widened(&self) -> Multiplier<bf16> {
        Multiplier::rounding_inputs(self.isa, self.bf16_input)
    }

    /// Turns tiles of FP8 into bf16 ones, so that several passes share that work.
    #[inline(always)]
    pub fn widen(&self, out: &mut [bf16], tiles: &[W]) {
        // SAFETY: `Cpu` checked the instruction set.
        unsafe { (self.table.widen)(out, tiles) }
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
        self.table.kernels.len()
    }

    /// Whether that many rows are one pass, which takes both panels of a strip together.
    pub fn reads_strip_once(&self, rows: usize) -> bool {
        self.table.panels.get(rows - 1).is_some_and(|&panels| panels >= STRIP)
    }

    /// Cuts `rows` into the fewest groups that fit in registers, of nearly equal size.
    pub fn row_groups(&self, rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<W> {
        let groups = rows.div_ceil(self.table.kernels.len());
        (0..groups).map(move |group| rows * group / groups..rows * (group + 1) / groups)
    }

    /// The `f32` words that 16 inputs take.
    #[inline(always)]
    pub fn piece_len(&self) -> usize {
        if self.bf16_input { LANES / 2 } else { LANES }
    }

    /// Stores `values` as piece number `piece` of an input.
    #[inline(always)]
    fn put(&self, input: &mut [f32], piece: usize, values: &F32x16) {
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
        unsafe { self.table.kernels[rows - 1](out, input, panels, prefetcher) }
    }
}

/// The kernels for a compressed strip, each with its panels at a time. They take the inputs of a [`Multiplier`] of bf16.
#[derive(Clone, Copy)]
pub struct CompressedMultiplier(&'static [(compressed::Kernel, usize)]);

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

    /// As [`Multiplier::reads_strip_once`].
    pub fn reads_strip_once(self, rows: usize) -> bool {
        self.0.get(rows - 1).is_some_and(|&(_, panels)| panels >= STRIP)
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
        unsafe { self.0[rows - 1].0(out, input, words, side_info, prefetcher) }
    }
}
