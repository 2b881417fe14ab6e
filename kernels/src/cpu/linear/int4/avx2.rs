//! A block's weights for 8 outputs stay in 8 registers while the rows pass. Its products are summed in 16 bits, which
//! just hold 16 times 15 times 127.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Block, Header, Pass, Piece, Simd, Strip, multiply};
use crate::cpu::tile::F32x16;

#[target_feature(enable = "avx2,fma")]
pub unsafe fn kernel(pass: Pass, strip: &mut Strip) {
    // SAFETY: this function has the same requirement of its caller.
    unsafe { multiply::<Avx2>(pass, strip) }
}

/// Two rows' chains of additions keep the processor busier than one.
const ROWS_AT_ONCE: usize = 2;

/// A block's part for 8 outputs, unpacked.
struct Avx2 {
    codes: [__m256i; 8],
    multiples: __m256,
    zeros: __m256,
    /// Which half of their panel these 8 outputs are.
    half: usize,
}

impl Simd for Avx2 {
    #[inline(always)]
    unsafe fn add_block(sums: &mut [F32x16], rows: &[Piece], header: &Header, block: &Block) {
        for quarter in 0..4 {
            let (sums, last_sums) = sums[quarter / 2 * rows.len()..][..rows.len()].as_chunks_mut::<ROWS_AT_ONCE>();
            let (rows, last_rows) = rows.as_chunks::<ROWS_AT_ONCE>();
            // SAFETY: the caller vouches for AVX2 and FMA.
            unsafe {
                let part = Self::unpack(header, block, quarter);
                for (sums, rows) in sums.iter_mut().zip(rows) {
                    part.add_rows(sums, rows);
                }
                for (sums, row) in last_sums.iter_mut().zip(last_rows) {
                    part.add_rows(std::array::from_mut(sums), std::array::from_ref(row));
                }
            }
        }
    }
}

impl Avx2 {
    #[inline(always)]
    unsafe fn unpack(header: &Header, block: &Block, quarter: usize) -> Self {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let nibble = _mm256_set1_epi8(15);
            let words = _mm256_cvtepu16_epi32(cast(header.as_chunks::<8>().0[quarter]));
            let multiples = _mm256_cvtepi32_ps(_mm256_srli_epi32::<4>(words));
            let zeros = _mm256_cvtepi32_ps(_mm256_and_si256(words, _mm256_set1_epi32(15)));
            let mut codes = [nibble; 8];
            for (line, outputs) in block.iter().enumerate() {
                let both: __m256i = cast(outputs.as_chunks::<8>().0[quarter]);
                codes[2 * line] = _mm256_and_si256(both, nibble);
                codes[2 * line + 1] = _mm256_and_si256(_mm256_srli_epi16::<4>(both), nibble);
            }
            Self { codes, multiples, zeros, half: quarter % 2 }
        }
    }

    #[inline(always)]
    unsafe fn add_rows<const ROWS: usize>(&self, sums: &mut [F32x16; ROWS], rows: &[Piece; ROWS]) {
        // SAFETY: the caller vouches for AVX2 and FMA.
        unsafe {
            let mut pairs = [_mm256_setzero_si256(); ROWS];
            for (word, &codes) in self.codes.iter().enumerate() {
                for (pairs, row) in pairs.iter_mut().zip(rows) {
                    *pairs = _mm256_add_epi16(*pairs, _mm256_maddubs_epi16(codes, _mm256_set1_epi32(row.words[word])));
                }
            }
            for ((sums, row), pairs) in sums.iter_mut().zip(rows).zip(pairs) {
                let dots = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                let centred = _mm256_fnmadd_ps(self.zeros, _mm256_set1_ps(row.sum), dots);
                let scales = _mm256_mul_ps(self.multiples, _mm256_set1_ps(row.scale));
                let sums = &mut sums.as_chunks_mut::<8>().0[self.half];
                *sums = cast(_mm256_fmadd_ps(centred, scales, cast(*sums)));
            }
        }
    }
}
