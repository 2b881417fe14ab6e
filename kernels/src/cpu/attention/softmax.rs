//! A span's softmax, without the division by its total. Scores are in units of log 2.

use crate::cpu::Isa;
use crate::cpu::lanes::Lanes;
use crate::cpu::math::{EXP2_SERIES, ROUNDER};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::tile::{F32x16, LANES};

/// Each lane is one query.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub tops: F32x16,
    /// The sums of `2^(score - top)`.
    pub totals: F32x16,
}

impl Softmax {
    /// The tops are finite, so that a query that sees nothing gets weights of 0, not NaN.
    pub const EMPTY: Self = Self { tops: [f32::MIN; LANES], totals: [0.0; LANES] };
}

type Kernel = unsafe fn(&mut [f32], &[F32x16], usize, &mut Prefetcher) -> Softmax;

#[derive(Clone, Copy)]
pub struct Weigher(Kernel);

impl Weigher {
    /// `in_bf16` needs the instruction set with the bf16 dot product.
    pub fn new(isa: Isa, in_bf16: bool) -> Self {
        assert!(!in_bf16 || isa == Isa::Avx512Bf16);
        Self(match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 if in_bf16 => x86::bf16,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => x86::avx512,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => x86::avx2,
            _ => in_floats::<F32x16>,
        })
    }

    /// Makes a multiplier's input of that many rows' scores, which are `[page][row]`. Each row is a turn of the prefetcher.
    #[inline(always)]
    pub fn weigh(self, weights: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
        // SAFETY: `Cpu` checked the instruction set.
        unsafe { self.0(weights, scores, rows, prefetcher) }
    }
}

#[inline(always)]
unsafe fn in_floats<L: Lanes>(out: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        weigh::<L, LANES>(
            out,
            scores,
            rows,
            &EXP2_SERIES,
            prefetcher,
            #[inline(always)]
            |out, weights| weights.store(out),
        )
    }
}

/// `put` stores 16 weights in `WORDS` words.
#[inline(always)]
unsafe fn weigh<L: Lanes, const WORDS: usize>(
    out: &mut [f32],
    scores: &[F32x16],
    rows: usize,
    series: &[f32],
    prefetcher: &mut Prefetcher,
    put: impl Fn(&mut [f32; WORDS], L),
) -> Softmax {
    let out = &mut out.as_chunks_mut::<WORDS>().0[..scores.len()];
    let mut softmax = Softmax::EMPTY;
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        for (row, top) in softmax.tops[..rows].iter_mut().enumerate() {
            let mut tops = L::splat(*top);
            let mut at = row;
            while at < scores.len() {
                tops = tops.larger(L::load(&scores[at]));
                at += rows;
            }
            *top = tops.largest();
        }
        for (row, (&top, total)) in softmax.tops[..rows].iter().zip(&mut softmax.totals).enumerate() {
            prefetcher.advance(1);
            let mut totals = L::splat(0.0);
            let mut at = row;
            while at < scores.len() {
                let weights = exp2(L::load(&scores[at]).minus(L::splat(top)), series);
                totals = totals.plus(weights);
                put(&mut out[at], weights);
                at += rows;
            }
            *total = totals.sum();
        }
    }
    softmax
}

/// As [`crate::cpu::math::exp2`], for `x` up to 0.
#[inline(always)]
unsafe fn exp2<L: Lanes>(x: L, series: &[f32]) -> L {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let x = x.larger(L::splat(-127.0));
        let shifted = x.plus(L::splat(ROUNDER));
        let fraction = x.minus(shifted.minus(L::splat(ROUNDER)));
        let mut sum = L::splat(series[0]);
        for &coefficient in &series[1..] {
            sum = sum.multiply_add(fraction, L::splat(coefficient));
        }
        sum.times(shifted.low_bits_as_exponent())
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256bh, _mm512_cvtneps_pbh};

    use super::{EXP2_SERIES, F32x16, LANES, Prefetcher, Softmax, in_floats, weigh};
    use crate::cpu::lanes::{Avx2, Avx512};

    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn avx2(out: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
        // SAFETY: this function has the instruction set.
        unsafe { in_floats::<Avx2>(out, scores, rows, prefetcher) }
    }

    #[target_feature(enable = "avx512f")]
    pub unsafe fn avx512(out: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
        // SAFETY: this function has the instruction set.
        unsafe { in_floats::<Avx512>(out, scores, rows, prefetcher) }
    }

    /// Without the two highest powers, the series errs by a thirtieth of what rounding to bf16 does.
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub unsafe fn bf16(out: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
        // SAFETY: this function has the instruction set, and 16 bf16 fill 8 words.
        unsafe {
            weigh::<Avx512, { LANES / 2 }>(
                out,
                scores,
                rows,
                &EXP2_SERIES[2..],
                prefetcher,
                #[inline(always)]
                |out, weights| *out = std::mem::transmute::<__m256bh, [f32; LANES / 2]>(_mm512_cvtneps_pbh(weights)),
            )
        }
    }
}
