//! Floats that are multiplied as 16-bit integers, of which VNNI takes twice as many in a cycle.
//!
//! Each row of weights and of inputs is scaled to a length of at most [`LENGTH`]. By the Cauchy-Schwarz inequality no sum
//! then leaves 32 bits, so one scale serves a whole row, and the loop does nothing but multiply. The error is about that of
//! `f16`. A strip is its outputs' scales, and then `[pair of inputs][output]`.

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{DType, Result, Tensor};

use super::Shape;
use super::layout::{self, Layout, Rows, Store};
use crate::cpu::Isa;
use crate::cpu::math::{largest_of, sum_of};
use crate::cpu::memory::read;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{MAX_ROWS, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Aligned, F32x16, LANES};
use crate::kernels::even_size;
use crate::rounding::ROUNDER;

/// The root of 2^31, less what rounding can add to a row of [`MOST_INPUTS`].
const LENGTH: f32 = 46_200.0;
const MOST_INPUTS: usize = 1 << 16;
/// The rows of a pass take turns in pieces of this many inputs.
const PIECE: usize = 32;

type Piece = [i16; PIECE];
/// The weights that one piece is multiplied by.
type Block = [[[i16; 2]; STRIP_WIDTH]; PIECE / 2];

#[derive(Clone, Copy)]
pub struct Words {
    isa: Isa,
    inputs: usize,
}

impl Words {
    /// `None` where it would gain nothing.
    pub fn new(isa: Isa, Shape { inputs, .. }: Shape) -> Option<Self> {
        (vnni::is_supported(isa) && inputs <= MOST_INPUTS).then_some(Self { isa, inputs })
    }

    pub fn pack(self, out: &mut [u8], rows: &Tensor) -> Result<()> {
        let rows = rows.to_dtype(DType::F32)?;
        let (scales, blocks) = out.split_at_mut(size_of::<[f32; STRIP_WIDTH]>());
        let (scales, blocks): (&mut [f32], &mut [Block]) = (cast_slice_mut(scales), cast_slice_mut(blocks));
        for (output, row) in read::<f32>(&rows, &[rows.dim(0)?, self.inputs])?.chunks_exact(self.inputs).enumerate() {
            scales[output] = round(row, |depth, piece| {
                blocks[depth].iter_mut().zip(piece.as_chunks().0).for_each(|(line, &pair)| line[output] = pair);
            });
        }
        Ok(())
    }

    fn pieces(self) -> usize {
        self.inputs.div_ceil(PIECE)
    }
}

impl Layout for Words {
    fn strip_bytes(&self) -> usize {
        size_of::<[f32; STRIP_WIDTH]>() + self.pieces() * size_of::<Block>()
    }

    fn pass_rows(&self, rows: usize) -> usize {
        even_size(rows, MAX_ROWS)
    }

    /// A pass has its pieces, and then its rows' scales. A whole line for each keeps the next pass aligned.
    fn packed_len(&self, inputs: usize) -> usize {
        if inputs == 0 { 0 } else { self.pieces() * PIECE / 2 + LANES }
    }

    /// A row has one scale.
    fn packed_together(&self) -> usize {
        self.inputs
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        let (packed, scales) = out.split_at_mut(out.len() - rows.count * LANES);
        let packed: &mut [Piece] = cast_slice_mut(packed);
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (row, scale) in scales[..rows.count].iter_mut().enumerate() {
                    *scale = round(rows.get(row), |depth, piece| packed[depth * rows.count + row] = piece);
                }
            },
        );
    }

    fn multiply(&self, strip: layout::Strip, input: layout::Input, store: &mut Store) {
        let prefetcher = &mut Prefetcher::new(strip.upcoming, input.pass_count() * self.pieces());
        let Aligned(sums) = &mut Aligned([[0.0; LANES]; STRIP * MAX_ROWS]);
        for (rows, packed) in input.passes() {
            let (pieces, scales) = packed.split_at(packed.len() - rows.len() * LANES);
            // SAFETY: this layout exists only where the CPU has VNNI.
            unsafe {
                vnni::multiply(sums, (cast_slice(pieces), &scales[..rows.len()]), parts(strip.bytes), prefetcher)
            };
            store(rows, sums);
        }
    }

    fn unpack_row(&self, out: &mut [f32], strip: layout::Strip, output: usize) -> Result<()> {
        let (blocks, scales) = parts(strip.bytes);
        let words = blocks.as_flattened().iter().flat_map(|line| line[output]);
        let scale = scales.as_flattened()[output];
        out.iter_mut().zip(words).for_each(|(out, word)| *out = f32::from(word) * scale);
        Ok(())
    }
}

fn parts(strip: &[u8]) -> Strip<'_> {
    let (scales, blocks) = strip.split_at(size_of::<[f32; STRIP_WIDTH]>());
    (cast_slice(blocks), cast_slice(scales))
}

/// Calls `put` with each piece of the row and its number. Returns what a word is worth, which is NaN if any value is.
#[inline(always)]
fn round(row: &[f32], mut put: impl FnMut(usize, Piece)) -> f32 {
    let length = sum_of(row, |value| value * value).sqrt();
    let peak = largest_of(row, f32::abs);
    let unit = if peak * LENGTH > length * f32::from(i16::MAX) { peak / f32::from(i16::MAX) } else { length / LENGTH };
    let factor = if unit.is_normal() { unit.recip() } else { 0.0 };
    let words = |values: &[f32; PIECE]| std::array::from_fn(|at| (values[at] * factor + ROUNDER).to_bits() as i16);
    let (whole, rest) = row.as_chunks();
    for (depth, values) in whole.iter().enumerate() {
        put(depth, words(values));
    }
    if !rest.is_empty() {
        put(whole.len(), words(&std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0))));
    }
    unit
}

/// Some rows or a strip, with the scale of each row or output.
type Input<'a> = (&'a [Piece], &'a [f32]);
type Strip<'a> = (&'a [Block], &'a [F32x16]);

#[cfg(target_arch = "x86_64")]
mod vnni {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{F32x16, Input, Isa, PIECE, Prefetcher, STRIP, Strip};

    pub fn is_supported(isa: Isa) -> bool {
        matches!(isa, Isa::Avx512 | Isa::Avx512Bf16) && is_x86_feature_detected!("avx512vnni")
    }

    /// Sets `out[panel * rows + row]`.
    ///
    /// # Safety
    /// [`is_supported`] must hold.
    pub unsafe fn multiply(out: &mut [F32x16], input: Input, strip: Strip, prefetcher: &mut Prefetcher) {
        macro_rules! by_rows {
            ($($rows:literal)+) => { [$(kernel::<$rows> as unsafe fn(&mut [F32x16], Input, Strip, &mut Prefetcher)),+] };
        }
        // SAFETY: the caller vouches for the instruction set.
        unsafe { by_rows!(1 2 3 4 5 6 7 8 9 10 11 12)[input.1.len() - 1](out, input, strip, prefetcher) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    fn kernel<const ROWS: usize>(
        out: &mut [F32x16],
        (input, units): Input,
        (blocks, scales): Strip,
        prefetcher: &mut Prefetcher,
    ) {
        let mut sums = [[_mm512_setzero_si512(); STRIP]; ROWS];
        for (block, pieces) in blocks.iter().zip(input.as_chunks::<ROWS>().0) {
            prefetcher.advance(1);
            // Unrolled, the loop would need more registers than there are.
            for (pair, &weights) in block.iter().enumerate().take(std::hint::black_box(PIECE / 2)) {
                // SAFETY: any bits are a vector, and the sizes are equal.
                let weights: [__m512i; STRIP] = unsafe { transmute(weights) };
                for (sums, piece) in sums.iter_mut().zip(pieces) {
                    let values = _mm512_set1_epi32(bytemuck::cast(piece.as_chunks::<2>().0[pair]));
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = dot(*sum, weights, values);
                    }
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (panel, &sum) in sums.iter().enumerate() {
                // SAFETY: both are 16 `f32`.
                unsafe {
                    let scale = _mm512_mul_ps(transmute::<F32x16, __m512>(scales[panel]), _mm512_set1_ps(units[row]));
                    out[panel * ROWS + row] =
                        transmute::<__m512, F32x16>(_mm512_mul_ps(_mm512_cvtepi32_ps(sum), scale));
                }
            }
        }
    }

    /// The compiler would split the intrinsic into a multiplication and an addition, at half the speed.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn dot(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod vnni {
    use super::{F32x16, Input, Isa, Prefetcher, Strip};

    pub fn is_supported(_: Isa) -> bool {
        false
    }

    pub unsafe fn multiply(_: &mut [F32x16], _: Input, _: Strip, _: &mut Prefetcher) {
        unreachable!("there is no such layout on this CPU")
    }
}
