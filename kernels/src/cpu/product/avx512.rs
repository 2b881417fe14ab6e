//! 24 of the 32 registers hold the sums of 12 rows by two panels. The bf16 dot product takes 12 sums to hide its
//! latency, so with it few rows take four panels at a time.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::compressed::{Decompress, compressed_table};
use super::kernel::{Quarter, Simd, Table, kernel_table};
use crate::cpu::compression::{Group, KEPT, Line, SIGN};
use crate::cpu::tile::{Element, F32x16, Fp8, Kind, LANES, NormalFp8};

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
    [1 x 4, 2 x 4, 3 x 4, 4 x 4, 5 x 4, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2]
);
kernel_table!(
    fp8_dot_kernels,
    Avx512<true>,
    "avx512f,avx512bw,avx512vl,avx512bf16,avx512vbmi",
    [1 x 4, 2 x 4, 3 x 4, 4 x 4, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2]
);
compressed_table!(
    compressed_kernels,
    Avx512<false>,
    "avx512f,avx512bw,avx512vl",
    [1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2]
);
compressed_table!(
    compressed_dot_kernels,
    Avx512<true>,
    "avx512f,avx512bw,avx512vl,avx512bf16",
    [1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2]
);

/// The kernels with the bf16 dot product, for the types that become bf16 exactly.
pub(super) fn dot<W: Element>() -> Option<Table<W>> {
    if const { matches!(W::KIND, Kind::Bf16 | Kind::NormalFp8) } {
        Some(dot_kernels())
    } else if const { matches!(W::KIND, Kind::Fp8) } {
        is_x86_feature_detected!("avx512vbmi").then(fp8_dot_kernels)
    } else {
        None
    }
}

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
                return _mm512_castsi512_ps(pairs::<W, DOT>(quarter, word));
            }
            match W::KIND {
                Kind::Bf16 | Kind::NormalFp8 => {
                    let pairs = pairs::<W, DOT>(quarter, word / 2);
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
        // SAFETY: the caller vouches for AVX-512, and with `DOT` for BF16.
        unsafe { if DOT { dot_pairs(sum, a, b) } else { _mm512_fmadd_ps(a, b, sum) } }
    }

    #[inline(always)]
    unsafe fn lanes(vector: __m512) -> F32x16 {
        // SAFETY: both are 16 `f32`.
        unsafe { transmute::<__m512, F32x16>(vector) }
    }
}

/// Assembly keeps the products in their order. The compiler would put those of one sum close together, where each
/// waits for the last.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn dot_pairs(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const DOT: bool> Decompress for Avx512<DOT> {
    #[inline(always)]
    unsafe fn line(group: &Group, line: usize, floor: u16) -> Line {
        // SAFETY: the caller vouches for AVX-512, and any 64 bytes are a vector or a line.
        unsafe {
            let words = transmute::<Group, [__m512i; 3]>(*group);
            let code = match words.get(line) {
                Some(&words) => _mm512_and_si512(words, _mm512_set1_epi16(KEPT as i16)),
                None => {
                    let mantissa = select(0x000F, _mm512_srli_epi16::<11>(words[0]), _mm512_srli_epi16::<7>(words[1]));
                    let size = select(0x00FF, mantissa, _mm512_srli_epi16::<3>(words[2]));
                    let code = select(SIGN, _mm512_add_epi16(words[2], words[2]), size);
                    _mm512_and_si512(code, _mm512_set1_epi16(KEPT as i16))
                }
            };
            transmute::<__m512i, Line>(_mm512_add_epi16(code, _mm512_set1_epi16(floor as i16)))
        }
    }
}

/// In each 16-bit word, the bits of `mask` from `inside` and the others from `outside`.
#[inline(always)]
unsafe fn select(mask: u16, inside: __m512i, outside: __m512i) -> __m512i {
    // SAFETY: the caller vouches for AVX-512.
    unsafe { _mm512_ternarylogic_epi32::<0xE4>(inside, outside, _mm512_set1_epi16(mask as i16)) }
}

/// Looks up both bytes of each code's bf16, and interleaves them.
#[inline(always)]
unsafe fn fp8_pairs(codes: __m512i, pair: usize) -> __m512i {
    // SAFETY: the caller vouches for AVX-512 with VBMI, and any 64 bytes are a vector.
    unsafe {
        let [low, high] = transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(Fp8::BF16_BYTES);
        // Interleaving takes one half of every 16 bytes.
        let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), codes);
        let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
        let high = select(0x8080, codes, _mm512_permutex2var_epi8(high[0], codes, high[1]));
        if pair == 0 { _mm512_unpacklo_epi8(low, high) } else { _mm512_unpackhi_epi8(low, high) }
    }
}

/// The factors from two inputs, in bf16.
#[inline(always)]
unsafe fn pairs<W: Element, const DOT: bool>(quarter: &Quarter<W>, pair: usize) -> __m512i {
    // SAFETY: the caller vouches for AVX-512, and each load is of a slice of at least its size.
    unsafe {
        if W::KIND == Kind::Bf16 {
            return _mm512_loadu_si512(quarter[pair * 2 * LANES..][..2 * LANES].as_ptr().cast());
        }
        let codes = _mm512_loadu_si512(quarter[pair / 2 * 4 * LANES..][..4 * LANES].as_ptr().cast());
        if const { matches!(W::KIND, Kind::Fp8) } {
            return fp8_pairs(codes, pair);
        }
        let spread = match pair % 2 {
            // A multiplication among the dot products would cost a Zen 5 a sixth of them, and two shifts cost nothing.
            0 if DOT => _mm512_srai_epi16::<4>(_mm512_slli_epi16::<8>(codes)),
            0 => _mm512_maddubs_epi16(_mm512_set1_epi16(16), codes),
            _ => _mm512_srai_epi16::<4>(codes),
        };
        _mm512_and_si512(spread, _mm512_set1_epi16(NormalFp8::MASK as i16))
    }
}
