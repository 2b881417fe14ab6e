//! 16 lanes are two registers, so 12 of the 16 registers hold the sums of 6 rows by one panel.

use std::arch::x86_64::*;

use super::compressed::{Decompress, compressed_table};
use super::kernel::{Quarter, Simd, kernel_table};
use crate::cpu::compression::{Group, KEPT, Line, SIGN};
use crate::cpu::tile::{Element, F32x16, Kind, NormalFp8};

kernel_table!(kernels, Avx2, "avx2,fma,f16c", [1 x 2, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]);
compressed_table!(compressed_kernels, Avx2, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1, 4 x 1]);

struct Avx2;

impl Simd for Avx2 {
    type Vector = [__m256; 2];
    const UNROLLS_TILES: bool = true;

    #[inline(always)]
    unsafe fn splat(word: f32) -> [__m256; 2] {
        // SAFETY: the caller vouches for AVX2.
        [unsafe { _mm256_set1_ps(word) }; 2]
    }

    #[inline(always)]
    unsafe fn factors<W: Element>(quarter: &Quarter<W>, word: usize) -> [__m256; 2] {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            if W::KIND == Kind::Fp8 {
                let halves = fp8_as_f16(quarter, word);
                return [
                    _mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)),
                ];
            }
            [eight_factors(quarter, word, 0), eight_factors(quarter, word, 8)]
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [__m256; 2], b: [__m256; 2], sum: [__m256; 2]) -> [__m256; 2] {
        // SAFETY: the caller vouches for FMA.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], sum[0]), _mm256_fmadd_ps(a[1], b[1], sum[1])] }
    }

    #[inline(always)]
    unsafe fn lanes(vector: [__m256; 2]) -> F32x16 {
        bytemuck::cast(vector)
    }
}

impl Decompress for Avx2 {
    #[inline(always)]
    unsafe fn line(group: &Group, line: usize, floor: u16) -> Line {
        let words: [[__m256i; 2]; 3] = bytemuck::cast(*group);
        let mut halves = words[0];
        for (half, weights) in halves.iter_mut().enumerate() {
            // SAFETY: the caller vouches for AVX2.
            unsafe {
                let code = match words.get(line) {
                    Some(words) => masked(words[half], KEPT),
                    None => {
                        let first = masked(_mm256_srli_epi16::<11>(words[0][half]), 0x000F);
                        let second = masked(_mm256_srli_epi16::<7>(words[1][half]), 0x00F0);
                        let third = masked(_mm256_srli_epi16::<3>(words[2][half]), 0x0700);
                        let sign = masked(_mm256_slli_epi16::<1>(words[2][half]), SIGN);
                        _mm256_or_si256(_mm256_or_si256(first, second), _mm256_or_si256(third, sign))
                    }
                };
                *weights = _mm256_add_epi16(code, _mm256_set1_epi16(floor as i16));
            }
        }
        bytemuck::cast(halves)
    }
}

#[inline(always)]
unsafe fn masked(words: __m256i, mask: u16) -> __m256i {
    // SAFETY: the caller vouches for AVX2.
    unsafe { _mm256_and_si256(words, _mm256_set1_epi16(mask as i16)) }
}

/// One line of an FP8 tile.
#[inline(always)]
pub unsafe fn fp8_as_f16<W: Element>(quarter: &Quarter<W>, word: usize) -> __m256i {
    // SAFETY: the caller vouches for AVX2, and the load is of a slice of at least its size.
    unsafe {
        let pairs = _mm256_loadu_si256(quarter[W::place(word & !1, 0)..][..32].as_ptr().cast());
        let on_top = if word.is_multiple_of(2) { _mm256_slli_epi16::<8>(pairs) } else { pairs };
        _mm256_and_si256(_mm256_srai_epi16::<1>(on_top), _mm256_set1_epi16(0xBF80u16 as i16))
    }
}

#[inline(always)]
unsafe fn eight_factors<W: Element>(quarter: &Quarter<W>, word: usize, lane: usize) -> __m256 {
    // SAFETY: the caller vouches for AVX2 and F16C, and each load is of a slice of just its size.
    unsafe {
        match W::KIND {
            Kind::Bf16 | Kind::NormalFp8 => {
                let pairs = eight_pairs(quarter, word / 2, lane);
                _mm256_castsi256_ps(match word % 2 {
                    0 => _mm256_slli_epi32::<16>(pairs),
                    _ => _mm256_and_si256(pairs, _mm256_set1_epi32(!0xFFFF)),
                })
            }
            Kind::F16 => _mm256_cvtph_ps(_mm_loadu_si128(quarter[W::place(word, lane)..][..8].as_ptr().cast())),
            _ => _mm256_loadu_ps(quarter[W::place(word, lane)..][..8].as_ptr().cast()),
        }
    }
}

/// The factors from two inputs, in bf16.
#[inline(always)]
unsafe fn eight_pairs<W: Element>(quarter: &Quarter<W>, pair: usize, lane: usize) -> __m256i {
    // SAFETY: the caller vouches for AVX2, and each load is of a slice of just its size.
    unsafe {
        if W::KIND == Kind::Bf16 {
            return _mm256_loadu_si256(quarter[W::place(2 * pair, lane)..][..16].as_ptr().cast());
        }
        let codes = _mm256_loadu_si256(quarter[W::place(pair / 2 * 4, lane)..][..32].as_ptr().cast());
        let spread = match pair % 2 {
            0 => _mm256_maddubs_epi16(_mm256_set1_epi16(16), codes),
            _ => _mm256_srai_epi16::<4>(codes),
        };
        _mm256_and_si256(spread, _mm256_set1_epi16(NormalFp8::MASK as i16))
    }
}
