//! 16 floats in registers, for loops that the compiler would not vectorise well by itself.

use std::array::from_fn;

use crate::cpu::math::{across, larger};
use crate::cpu::tile::{F32x16, LANES};

/// # Safety
/// Each method needs the type's instruction set.
#[allow(clippy::missing_safety_doc)]
pub trait Lanes: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(line: &F32x16) -> Self;
    unsafe fn store(self, line: &mut F32x16);
    unsafe fn times(self, other: Self) -> Self;
    /// `self * other + sum`
    unsafe fn multiply_add(self, other: Self, sum: Self) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn minus(self, other: Self) -> Self;
    /// As [`larger`].
    unsafe fn larger(self, other: Self) -> Self;
    /// The floats whose exponent fields are the lowest bits of these.
    unsafe fn low_bits_as_exponent(self) -> Self;
    unsafe fn largest(self) -> f32;
    unsafe fn sum(self) -> f32;
}

impl Lanes for F32x16 {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn load(line: &F32x16) -> Self {
        *line
    }

    #[inline(always)]
    unsafe fn store(self, line: &mut F32x16) {
        *line = self;
    }

    #[inline(always)]
    unsafe fn times(self, other: Self) -> Self {
        from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    unsafe fn multiply_add(self, other: Self, sum: Self) -> Self {
        from_fn(|lane| self[lane] * other[lane] + sum[lane])
    }

    #[inline(always)]
    unsafe fn plus(self, other: Self) -> Self {
        from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn minus(self, other: Self) -> Self {
        from_fn(|lane| self[lane] - other[lane])
    }

    #[inline(always)]
    unsafe fn larger(self, other: Self) -> Self {
        from_fn(|lane| larger(self[lane], other[lane]))
    }

    #[inline(always)]
    unsafe fn low_bits_as_exponent(self) -> Self {
        self.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        across(self, larger)
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        across(self, |a, b| a + b)
    }
}

#[cfg(target_arch = "x86_64")]
pub use self::x86::{Avx2, Avx512};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{F32x16, Lanes};

    pub type Avx2 = [__m256; 2];
    pub type Avx512 = __m512;

    impl Lanes for Avx2 {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe { [_mm256_set1_ps(value); 2] }
        }

        #[inline(always)]
        unsafe fn load(line: &F32x16) -> Self {
            // SAFETY: the caller vouches for AVX2, and a line has two halves of this size.
            unsafe { [_mm256_loadu_ps(line.as_ptr()), _mm256_loadu_ps(line[8..].as_ptr())] }
        }

        #[inline(always)]
        unsafe fn store(self, line: &mut F32x16) {
            // SAFETY: as for a load.
            unsafe {
                _mm256_storeu_ps(line.as_mut_ptr(), self[0]);
                _mm256_storeu_ps(line[8..].as_mut_ptr(), self[1]);
            }
        }

        #[inline(always)]
        unsafe fn times(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe { [_mm256_mul_ps(self[0], other[0]), _mm256_mul_ps(self[1], other[1])] }
        }

        #[inline(always)]
        unsafe fn multiply_add(self, other: Self, sum: Self) -> Self {
            // SAFETY: the caller vouches for AVX2 with FMA.
            unsafe { [_mm256_fmadd_ps(self[0], other[0], sum[0]), _mm256_fmadd_ps(self[1], other[1], sum[1])] }
        }

        #[inline(always)]
        unsafe fn plus(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe { [_mm256_add_ps(self[0], other[0]), _mm256_add_ps(self[1], other[1])] }
        }

        #[inline(always)]
        unsafe fn minus(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe { [_mm256_sub_ps(self[0], other[0]), _mm256_sub_ps(self[1], other[1])] }
        }

        #[inline(always)]
        unsafe fn larger(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe { [_mm256_max_ps(other[0], self[0]), _mm256_max_ps(other[1], self[1])] }
        }

        #[inline(always)]
        unsafe fn low_bits_as_exponent(self) -> Self {
            // SAFETY: the caller vouches for AVX2.
            unsafe {
                let (low, high) = (_mm256_castps_si256(self[0]), _mm256_castps_si256(self[1]));
                [_mm256_castsi256_ps(_mm256_slli_epi32::<23>(low)), _mm256_castsi256_ps(_mm256_slli_epi32::<23>(high))]
            }
        }

        #[inline(always)]
        unsafe fn largest(self) -> f32 {
            // SAFETY: the caller vouches for AVX2.
            unsafe {
                let eight = _mm256_max_ps(self[0], self[1]);
                let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
            }
        }

        #[inline(always)]
        unsafe fn sum(self) -> f32 {
            // SAFETY: the caller vouches for AVX2.
            unsafe {
                let eight = _mm256_add_ps(self[0], self[1]);
                let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
        }
    }

    impl Lanes for Avx512 {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        unsafe fn load(line: &F32x16) -> Self {
            // SAFETY: the caller vouches for AVX-512, and a line has this size.
            unsafe { _mm512_loadu_ps(line.as_ptr()) }
        }

        #[inline(always)]
        unsafe fn store(self, line: &mut F32x16) {
            // SAFETY: as for a load.
            unsafe { _mm512_storeu_ps(line.as_mut_ptr(), self) }
        }

        #[inline(always)]
        unsafe fn times(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_mul_ps(self, other) }
        }

        #[inline(always)]
        unsafe fn multiply_add(self, other: Self, sum: Self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_fmadd_ps(self, other, sum) }
        }

        #[inline(always)]
        unsafe fn plus(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_add_ps(self, other) }
        }

        #[inline(always)]
        unsafe fn minus(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_sub_ps(self, other) }
        }

        #[inline(always)]
        unsafe fn larger(self, other: Self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_max_ps(other, self) }
        }

        #[inline(always)]
        unsafe fn low_bits_as_exponent(self) -> Self {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self))) }
        }

        #[inline(always)]
        unsafe fn largest(self) -> f32 {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_reduce_max_ps(self) }
        }

        #[inline(always)]
        unsafe fn sum(self) -> f32 {
            // SAFETY: the caller vouches for AVX-512.
            unsafe { _mm512_reduce_add_ps(self) }
        }
    }
}
