//! A step's weights for one vector of outputs stay in 8 registers while the rows pass. The two instruction sets differ
//! only in the width of a vector, so one text serves both.

use super::DOUBLED;

/// The table, for each 128 bits of a vector.
static TABLES: [[i8; 16]; 4] = [DOUBLED; 4];

/// # Safety
/// Any bits must be a `T`.
#[inline(always)]
unsafe fn load<T>(bytes: &[u8]) -> T {
    // SAFETY: the slice has that many bytes.
    unsafe { bytes[..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
}

/// The module that uses this names its types and intrinsics.
macro_rules! kernel {
    ($features:literal) => {
        use super::super::{DEPTH, LINE_BYTES, Piece, Strip};
        use super::{TABLES, load};
        use crate::cpu::product::{STRIP, STRIP_WIDTH};
        use crate::cpu::tile::{F32x16, LANES};
        use crate::fp4_scales::SCALE_REBIAS;

        const OUTPUTS: usize = size_of::<Floats>() / size_of::<f32>();

        #[target_feature(enable = $features)]
        pub unsafe fn kernel<const IS_FP4: bool>(sums: &mut [F32x16], input: &[Piece], strip: &mut Strip) {
            let rows = sums.len() / STRIP;
            strip.for_steps::<IS_FP4>(
                input,
                rows,
                #[inline(always)]
                |header, step, pieces| {
                    for first in (0..STRIP_WIDTH / OUTPUTS).map(|vector| vector * OUTPUTS) {
                        // SAFETY: this function has the instruction set.
                        unsafe {
                            let (weights, scales) =
                                if IS_FP4 { fp4(header, step, first) } else { int8(header, step, first) };
                            for (sums, piece) in sums[first / LANES * rows..].iter_mut().zip(pieces) {
                                add_row(&mut sums[first % LANES..][..OUTPUTS], piece, &weights, scales);
                            }
                        }
                    }
                },
            );
        }

        /// The weights of each pair of inputs, and the scales, for the outputs from `first` on.
        #[inline(always)]
        unsafe fn fp4(header: &[u8], step: &[u8], first: usize) -> ([Words; DEPTH / 2], Floats) {
            // SAFETY: the caller vouches for the instruction set, and any bits are a vector.
            unsafe {
                let table: Words = load(bytemuck::cast_slice(&TABLES));
                let mut weights = [table; DEPTH / 2];
                for line in 0..2 {
                    let codes: Words = load(&step[line * LINE_BYTES + 4 * first..]);
                    for (nibble, codes) in [codes, shift_right_16::<4>(codes)].into_iter().enumerate() {
                        let bytes = look_up(table, and(codes, splat(0x0F0F_0F0F)));
                        weights[4 * line + 2 * nibble] = shift_left_16::<8>(bytes);
                        weights[4 * line + 2 * nibble + 1] = and(bytes, splat(!0x00FF_00FF));
                    }
                }
                let scales = shift_left_32::<20>(widen_8(load(&header[first..])));
                (weights, as_floats(add_32(scales, splat(SCALE_REBIAS as i32))))
            }
        }

        #[inline(always)]
        unsafe fn int8(header: &[u8], step: &[u8], first: usize) -> ([Words; DEPTH / 2], Floats) {
            // SAFETY: the caller vouches for the instruction set, and any bits are a vector.
            unsafe {
                let zeros = widen_8(load(&header[2 * STRIP_WIDTH + first..]));
                let zeros = add_32(zeros, shift_left_32::<16>(zeros));
                let mut weights = [zeros; DEPTH / 2];
                for line in 0..4 {
                    let codes: Words = load(&step[line * LINE_BYTES + 4 * first..]);
                    weights[2 * line] = subtract_16(and(codes, splat(0x00FF_00FF)), zeros);
                    weights[2 * line + 1] = subtract_16(shift_right_16::<8>(codes), zeros);
                }
                (weights, to_floats(widen_16(load(&header[2 * first..]))))
            }
        }

        /// `sums` has one vector.
        #[inline(always)]
        unsafe fn add_row(sums: &mut [f32], piece: &Piece, weights: &[Words; DEPTH / 2], scales: Floats) {
            // SAFETY: the caller vouches for the instruction set and for the length.
            unsafe {
                let mut dots = dot_pairs(weights[0], splat(piece.pairs[0]));
                for pair in 1..DEPTH / 2 {
                    dots = add_32(dots, dot_pairs(weights[pair], splat(piece.pairs[pair])));
                }
                let sums = sums.as_mut_ptr().cast::<Floats>();
                let scales = multiply(scales, splat_float(piece.scale));
                sums.write_unaligned(multiply_add(to_floats(dots), scales, sums.read_unaligned()));
            }
        }
    };
}

pub mod avx2 {
    use std::arch::x86_64::{
        __m256 as Floats, __m256i as Words, _mm256_add_epi32 as add_32, _mm256_and_si256 as and,
        _mm256_castsi256_ps as as_floats, _mm256_cvtepi32_ps as to_floats, _mm256_cvtepu8_epi32 as widen_8,
        _mm256_cvtepu16_epi32 as widen_16, _mm256_fmadd_ps as multiply_add, _mm256_madd_epi16 as dot_pairs,
        _mm256_mul_ps as multiply, _mm256_set1_epi32 as splat, _mm256_set1_ps as splat_float,
        _mm256_shuffle_epi8 as look_up, _mm256_slli_epi16 as shift_left_16, _mm256_slli_epi32 as shift_left_32,
        _mm256_srli_epi16 as shift_right_16, _mm256_sub_epi16 as subtract_16,
    };

    kernel!("avx2,fma");
}

pub mod avx512 {
    use std::arch::x86_64::{
        __m512 as Floats, __m512i as Words, _mm512_add_epi32 as add_32, _mm512_and_si512 as and,
        _mm512_castsi512_ps as as_floats, _mm512_cvtepi32_ps as to_floats, _mm512_cvtepu8_epi32 as widen_8,
        _mm512_cvtepu16_epi32 as widen_16, _mm512_fmadd_ps as multiply_add, _mm512_madd_epi16 as dot_pairs,
        _mm512_mul_ps as multiply, _mm512_set1_epi32 as splat, _mm512_set1_ps as splat_float,
        _mm512_shuffle_epi8 as look_up, _mm512_slli_epi16 as shift_left_16, _mm512_slli_epi32 as shift_left_32,
        _mm512_srli_epi16 as shift_right_16, _mm512_sub_epi16 as subtract_16,
    };

    kernel!("avx512f,avx512bw,avx512vl");
}
