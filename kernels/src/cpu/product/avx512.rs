//! 24 of the 32 registers hold the sums of 12 rows by two panels.

use std::arch::x86_64::*;

use super::{Quarter, Simd, kernel_table};
use crate::cpu::tile::{Element, F32x16, Kind, LANES, NormalFp8};

kernel_table!(
    kernels,
    Avx512<false>,
    "avx512f,avx512bw,avx512vl",
    [1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2]
);
kernel_table!(
    dot_kernels,
    Avx512<true>,
    "avx512f,avx512bw,avx512vl,avx512bf16",
    [1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2]
);

/// With `DOT`, factors and inputs stay pairs of bf16, and the bf16 dot product multiplies them.
struct Avx512<const DOT: bool>;

impl<const DOT: bool> Simd for Avx512<DOT> {
    type Vector = __m512;
    const INPUTS_PER_WORD: usize = if DOT { 2 } else { 1 };

    #[inline(always)]
    unsafe fn splat(word: f32) -> __m512 {
        // SAFETY: the caller vouches for AVX-512.
        unsafe { _mm512_set1_ps(word) }
    }

    #[inline(always)]
    unsafe fn factors<W: Element>(quarter: &Quarter<W>, word: usize) -> __m512 {
        // SAFETY: the caller vouches for AVX-512, and each load is of a slice of at least its size.
        unsafe {
            if DOT {
                return _mm512_castsi512_ps(pairs(quarter, word));
            }
            match W::KIND {
                Kind::Bf16 | Kind::NormalFp8 => {
                    let pairs = pairs(quarter, word / 2);
                    _mm512_castsi512_ps(match word % 2 {
                        0 => _mm512_slli_epi32::<16>(pairs),
                        _ => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xFFFF)),
                    })
                }
                Kind::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(quarter[W::place(word, 0)..][..LANES].as_ptr().cast())),
                Kind::Fp8 => _mm512_cvtph_ps(super::avx2::fp8_as_f16(quarter, word)),
                _ => _mm512_loadu_ps(quarter[W::place(word, 0)..][..LANES].as_ptr().cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512, b: __m512, sum: __m512) -> __m512 {
        use std::mem::transmute;
        // SAFETY: the caller vouches for AVX-512, and with `DOT` for BF16. Any bits are valid bf16.
        unsafe {
            if DOT {
                _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
            } else {
                _mm512_fmadd_ps(a, b, sum)
            }
        }
    }

    #[inline(always)]
    unsafe fn lanes(vector: __m512) -> F32x16 {
        // SAFETY: both are 16 `f32`.
        unsafe { std::mem::transmute::<__m512, F32x16>(vector) }
    }
}

/// The factors from two inputs, in bf16.
#[inline(always)]
unsafe fn pairs<W: Element>(quarter: &Quarter<W>, pair: usize) -> __m512i {
    // SAFETY: the caller vouches for AVX-512, and each load is of a slice of at least its size.
    unsafe {
        if W::KIND != Kind::NormalFp8 {
            return _mm512_loadu_si512(quarter[pair * 2 * LANES..][..2 * LANES].as_ptr().cast());
        }
        let codes = _mm512_loadu_si512(quarter[pair / 2 * 4 * LANES..][..4 * LANES].as_ptr().cast());
        let spread = match pair % 2 {
            0 => _mm512_maddubs_epi16(_mm512_set1_epi16(16), codes),
            _ => _mm512_srai_epi16::<4>(codes),
        };
        _mm512_and_si512(spread, _mm512_set1_epi16(NormalFp8::MASK as i16))
    }
}
