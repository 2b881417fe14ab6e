//! A block's weights for 8 outputs stay in 8 registers while the rows pass. Its products are summed in 16 bits, which
//! just hold 16 times 15 times 127.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Block, Header, Piece, Simd, Strip, multiply};
use crate::cpu::tile::Lanes;

#[target_feature(enable = "avx2,fma")]
pub unsafe fn kernel(input: &[Piece], rows: usize, strip: &Strip, store: &dyn Fn(&[Lanes])) {
    // SAFETY: this function has the same requirement of its caller.
    unsafe { multiply::<Avx2>(input, rows, strip, store) }
}

struct Avx2;

impl Simd for Avx2 {
    #[inline(always)]
    unsafe fn add_block(sums: &mut [Lanes], rows: &[Piece], header: &Header, block: &Block) {
        for (eighth, words) in header.as_chunks::<8>().0.iter().enumerate() {
            // SAFETY: the caller vouches for AVX2 and FMA.
            unsafe {
                let (nibble, words) = (_mm256_set1_epi8(15), _mm256_cvtepu16_epi32(cast(*words)));
                let multiples = _mm256_cvtepi32_ps(_mm256_srli_epi32::<4>(words));
                let zeros = _mm256_cvtepi32_ps(_mm256_and_si256(words, _mm256_set1_epi32(15)));
                let mut codes = [nibble; 8];
                for (line, outputs) in block.iter().enumerate() {
                    let both: __m256i = cast(outputs.as_chunks::<8>().0[eighth]);
                    codes[2 * line] = _mm256_and_si256(both, nibble);
                    codes[2 * line + 1] = _mm256_and_si256(_mm256_srli_epi16::<4>(both), nibble);
                }
                for (sums, row) in sums[eighth / 2 * rows.len()..][..rows.len()].iter_mut().zip(rows) {
                    let mut pairs = _mm256_setzero_si256();
                    for (codes, &word) in codes.iter().zip(&row.words) {
                        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(*codes, _mm256_set1_epi32(word)));
                    }
                    let dots = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    let centred = _mm256_fnmadd_ps(zeros, _mm256_set1_ps(row.sum), dots);
                    let scales = _mm256_mul_ps(multiples, _mm256_set1_ps(row.scale));
                    let sums = &mut sums.as_chunks_mut::<8>().0[eighth % 2];
                    *sums = cast(_mm256_fmadd_ps(centred, scales, cast(*sums)));
                }
            }
        }
    }
}
