//! Arithmetic in a form that the compiler vectorises, with the same bits in every lane and on every CPU.

use super::tile::{F32x16, LANES};
use crate::rounding::ROUNDER;

/// Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
pub const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
/// The Taylor series of `2^x` from its highest power down. The coefficients are `ln(2)^n / n!`.
pub const EXP2_SERIES: [f32; 7] =
    [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 2.402_265e-1, std::f32::consts::LN_2, 1.0];

/// 2 to the power `x`, within 3 parts in 10 million. Exactly 1 at 0, and 0 from -127 down; it stops growing at 127.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let x = larger(x, -127.0);
    let x = if x > 127.0 { 127.0 } else { x };
    let shifted = x + BIASED_ROUNDER;
    let fraction = x - (shifted - BIASED_ROUNDER);
    let [mut series, lower @ ..] = EXP2_SERIES;
    for coefficient in lower {
        series = series * fraction + coefficient;
    }
    series * f32::from_bits(shifted.to_bits() << 23)
}

/// For the body of a loop whose every turn works on whole vectors. The compiler would otherwise vectorise that loop once
/// more, with gathers and scatters, at a tenth of the speed. It leaves a loop with assembly in it alone.
#[inline(always)]
pub fn keep_turns_apart() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is empty.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// A vector from its lanes, in a loop over vectors.
#[inline(always)]
pub fn vector(lane: impl Fn(usize) -> f32) -> F32x16 {
    keep_turns_apart();
    let mut lanes = [0.0; LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

/// The larger of two numbers in one instruction, unlike `f32::max`. `a` if either is NaN.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

/// Combines the lanes pairwise, halving their number each time.
#[inline(always)]
pub fn across(lanes: F32x16, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let eight: [f32; 8] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let four: [f32; 4] = std::array::from_fn(|lane| combine(eight[lane], eight[lane + 4]));
    combine(combine(four[0], four[2]), combine(four[1], four[3]))
}

/// Combines `term` of every value, in 16 running results.
#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for values in whole {
        for (lane, &value) in lanes.iter_mut().zip(values) {
            *lane = combine(*lane, term(value));
        }
    }
    let mut result = across(std::hint::black_box(lanes), &combine);
    for &value in rest {
        result = combine(result, term(value));
    }
    result
}

#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

/// The largest value, passing over NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    largest_of(values, |value| value)
}

#[inline(always)]
pub fn largest_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, f32::NEG_INFINITY, term, larger)
}

#[cfg(test)]
mod tests {
    use super::exp2;

    #[test]
    fn exp2_is_accurate_and_exact_where_attention_needs_it() {
        for step in -12_000..12_000 {
            let x = step as f32 * 0.010_01;
            assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "at {x}");
        }
        assert_eq!([exp2(0.0), exp2(-127.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
