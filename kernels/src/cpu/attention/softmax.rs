//! A span's softmax, without the division by its total. Scores are in units of log 2.

use crate::cpu::Isa;
use crate::cpu::lanes::Lanes;
use crate::cpu::math::{BIASED_ROUNDER, EXP2_SERIES};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::MAX_ROWS;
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
            prefetcher,
            #[inline(always)]
            |x| exp2(x),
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
    prefetcher: &mut Prefetcher,
    exp2: impl Fn(L) -> L,
    put: impl Fn(&mut [f32; WORDS], L),
) -> Softmax {
    let out = &mut out.as_chunks_mut::<WORDS>().0[..scores.len()];
    let mut softmax = Softmax::EMPTY;
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        for row in 0..rows {
            let mut tops = [L::splat(f32::MIN); 2];
            let mut at = row;
            while at + rows < scores.len() {
                tops = [tops[0].larger(L::load(&scores[at])), tops[1].larger(L::load(&scores[at + rows]))];
                at += 2 * rows;
            }
            if let Some(last) = scores.get(at) {
                tops[0] = tops[0].larger(L::load(last));
            }
            softmax.tops[row] = tops[0].larger(tops[1]).largest();
        }
        let mut totals = [L::splat(0.0); MAX_ROWS];
        for (row, all) in totals[..rows].iter_mut().enumerate() {
            prefetcher.advance(1);
            let (top, mut totals) = (L::splat(softmax.tops[row]), *all);
            let mut at = row;
            while at < scores.len() {
                let weights = exp2(L::load(&scores[at]).minus(top));
                totals = totals.plus(weights);
                put(&mut out[at], weights);
                at += rows;
            }
            *all = totals;
        }
        for (total, totals) in softmax.totals.iter_mut().zip(&totals[..rows]) {
            *total = totals.sum();
        }
    }
    softmax
}

/// As [`crate::cpu::math::exp2`], for `x` up to 0.
#[inline(always)]
unsafe fn exp2<L: Lanes>(x: L) -> L {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let x = x.larger(L::splat(-127.0));
        let shifted = x.plus(L::splat(BIASED_ROUNDER));
        let fraction = x.minus(shifted.minus(L::splat(BIASED_ROUNDER)));
        let mut sum = L::splat(EXP2_SERIES[0]);
        for &coefficient in &EXP2_SERIES[1..] {
            sum = sum.multiply_add(fraction, L::splat(coefficient));
        }
        sum.times(shifted.low_bits_as_exponent())
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{F32x16, LANES, Prefetcher, Softmax, in_floats, weigh};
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

    /// The cubic that is 1 at 0 and nearest to `2^x` up to 1. It errs by a fortieth of what rounding to bf16 may.
    const CUBIC: [f32; 4] = [0.077_068_3, 0.227_643_6, 0.695_117_1, 1.0];

    /// Every CPU with the bf16 instructions has the DQ ones.
    #[inline]
    #[target_feature(enable = "avx512f,avx512dq")]
    fn rough_exp2(x: Avx512) -> Avx512 {
        let above_floor = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
        let mut sum = _mm512_set1_ps(CUBIC[0]);
        for &coefficient in &CUBIC[1..] {
            sum = _mm512_fmadd_ps(sum, above_floor, _mm512_set1_ps(coefficient));
        }
        _mm512_scalef_ps(sum, x)
    }

    #[target_feature(enable = "avx512f,avx512dq,avx512bf16")]
    pub unsafe fn bf16(out: &mut [f32], scores: &[F32x16], rows: usize, prefetcher: &mut Prefetcher) -> Softmax {
        // SAFETY: this function has the instruction set, and 16 bf16 fill 8 words.
        unsafe {
            weigh::<Avx512, { LANES / 2 }>(
                out,
                scores,
                rows,
                prefetcher,
                #[inline(always)]
                |x| rough_exp2(x),
                #[inline(always)]
                |out, weights| *out = std::mem::transmute::<__m256bh, [f32; LANES / 2]>(_mm512_cvtneps_pbh(weights)),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn weights_are_powers_of_the_distance_to_the_top_and_unseen_scores_weigh_nothing() {
        let score = |at: usize| if at % 7 == 3 { f32::NEG_INFINITY } else { 5.0 - at as f32 * 0.173 };
        let scores: Vec<F32x16> = (0..5).map(|page| std::array::from_fn(|slot| score(page * LANES + slot))).collect();
        for isa in Isa::supported() {
            let in_bf16 = isa == Isa::Avx512Bf16;
            let mut out = vec![0.0; 5 * LANES];
            let softmax = Weigher::new(isa, in_bf16).weigh(&mut out, &scores, 1, &mut Prefetcher::default());
            let expected: Vec<f32> = scores.as_flattened().iter().map(|score| (score - 5.0).exp2()).collect();
            let weight = |at: usize| if in_bf16 { bytemuck::cast_slice::<_, bf16>(&out)[at].to_f32() } else { out[at] };
            let (rounding, series) = if in_bf16 { (1.0 / 256.0, 1e-4) } else { (0.0, 1e-6) };
            for (at, &expected) in expected.iter().enumerate() {
                assert!((weight(at) - expected).abs() <= (rounding + series) * expected, "{isa} {at}");
            }
            assert!((softmax.totals[0] / expected.iter().sum::<f32>() - 1.0).abs() <= series, "{isa}");
            assert_eq!((softmax.tops[0], weight(0)), (5.0, 1.0));
        }
    }
}
