//! A whole block stays in 16 registers while the rows pass, several at a time, since each dot product waits for the
//! one before it. Without VNNI, products are summed in 16 bits, as with [AVX2](super::avx2).

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Block, Header, Pass, Piece, Simd, Strip, ZERO_BIAS, multiply};
use crate::cpu::product::STRIP;
use crate::cpu::tile::{F32x16, LANES};

const ROWS_AT_ONCE: usize = 4;

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
pub unsafe fn vnni_kernel(pass: Pass, strip: &mut Strip) {
    // SAFETY: this function has the same requirement of its caller.
    unsafe { multiply::<Avx512<true>>(pass, strip) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
pub unsafe fn kernel(pass: Pass, strip: &mut Strip) {
    // SAFETY: this function has the same requirement of its caller.
    unsafe { multiply::<Avx512<false>>(pass, strip) }
}

/// A block, unpacked. With VNNI the codes have their zero points taken off, which spares each row a multiplication.
struct Avx512<const VNNI: bool> {
    codes: [[__m512i; STRIP]; 8],
    multiples: [__m512; STRIP],
    zeros: [__m512; STRIP],
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    #[inline(always)]
    unsafe fn add_block(sums: &mut [F32x16], rows: &[Piece], header: &Header, block: &Block) {
        let (first, second) = sums.split_at_mut(rows.len());
        let (first, last_first) = first.as_chunks_mut::<ROWS_AT_ONCE>();
        let (second, last_second) = second[..rows.len()].as_chunks_mut::<ROWS_AT_ONCE>();
        let (rows, last_rows) = rows.as_chunks::<ROWS_AT_ONCE>();
        // SAFETY: the caller vouches for the instruction set.
        unsafe {
            let block = Self::unpack(header, block);
            for ((first, second), rows) in first.iter_mut().zip(second).zip(rows) {
                block.add_rows([first, second], rows);
            }
            for ((first, second), row) in last_first.iter_mut().zip(last_second).zip(last_rows) {
                block.add_rows([std::array::from_mut(first), std::array::from_mut(second)], std::array::from_ref(row));
            }
        }
    }
}

impl<const VNNI: bool> Avx512<VNNI> {
    #[inline(always)]
    unsafe fn unpack(header: &Header, block: &Block) -> Self {
        // SAFETY: the caller vouches for AVX-512, and any 64 bytes are a vector.
        unsafe {
            let nibble = _mm512_set1_epi8(15);
            let blank = [_mm512_setzero_ps(); STRIP];
            let mut unpacked = Self { codes: [[nibble; STRIP]; 8], multiples: blank, zeros: blank };
            for (panel, words) in header.as_chunks::<LANES>().0.iter().enumerate() {
                let words = _mm512_cvtepu16_epi32(bytemuck::cast(*words));
                unpacked.multiples[panel] = _mm512_cvtepi32_ps(_mm512_srli_epi32::<4>(words));
                unpacked.zeros[panel] = _mm512_cvtepi32_ps(_mm512_and_si512(words, _mm512_set1_epi32(15)));
                // `ZERO_BIAS - zero` in each byte of an output's word, which is the complement of the nibble.
                let shifts = match VNNI {
                    true => {
                        let lowest_bytes = _mm512_set4_epi32(0x0C0C_0C0C, 0x0808_0808, 0x0404_0404, 0);
                        _mm512_andnot_si512(_mm512_shuffle_epi8(words, lowest_bytes), _mm512_set1_epi8(ZERO_BIAS as i8))
                    }
                    false => _mm512_setzero_si512(),
                };
                for (line, outputs) in block.iter().enumerate() {
                    let both = transmute::<[[u8; 4]; LANES], __m512i>(outputs.as_chunks().0[panel]);
                    unpacked.codes[2 * line][panel] = _mm512_add_epi8(_mm512_and_si512(both, nibble), shifts);
                    unpacked.codes[2 * line + 1][panel] =
                        _mm512_add_epi8(_mm512_and_si512(_mm512_srli_epi16::<4>(both), nibble), shifts);
                }
            }
            unpacked
        }
    }

    #[inline(always)]
    unsafe fn add_rows<const ROWS: usize>(&self, sums: [&mut [F32x16; ROWS]; STRIP], rows: &[Piece; ROWS]) {
        // SAFETY: the caller vouches for the instruction set, and a vector is 16 `f32`.
        unsafe {
            let mut dots = [[_mm512_setzero_si512(); STRIP]; ROWS];
            if VNNI {
                for (dots, piece) in dots.iter_mut().zip(rows) {
                    *dots = [_mm512_set1_epi32(piece.unbias); STRIP];
                }
            }
            for word in 0..self.codes.len() {
                for row in 0..ROWS {
                    let bytes = _mm512_set1_epi32(rows[row].words[word]);
                    for (dots, &codes) in dots[row].iter_mut().zip(&self.codes[word]) {
                        *dots = match VNNI {
                            true => _mm512_dpbusd_epi32(*dots, codes, bytes),
                            false => _mm512_add_epi16(*dots, _mm512_maddubs_epi16(codes, bytes)),
                        };
                    }
                }
            }
            for (row, piece) in rows.iter().enumerate() {
                let sum = _mm512_set1_ps(piece.sum);
                let scale = _mm512_set1_ps(piece.scale);
                for panel in 0..STRIP {
                    let dots = dots[row][panel];
                    let centred = match VNNI {
                        true => _mm512_cvtepi32_ps(dots),
                        false => {
                            let dots = _mm512_cvtepi32_ps(_mm512_madd_epi16(dots, _mm512_set1_epi16(1)));
                            _mm512_fnmadd_ps(self.zeros[panel], sum, dots)
                        }
                    };
                    let before = transmute::<F32x16, __m512>(sums[panel][row]);
                    let after = _mm512_fmadd_ps(centred, _mm512_mul_ps(self.multiples[panel], scale), before);
                    sums[panel][row] = transmute::<__m512, F32x16>(after);
                }
            }
        }
    }
}
