use super::kernel::{Quarter, Simd, kernel_table};
use crate::cpu::tile::{Element, F32x16};

kernel_table!(kernels, Portable, , [1 x 1, 2 x 1, 3 x 1, 4 x 1]);

struct Portable;

impl Simd for Portable {
    type Vector = F32x16;

    #[inline(always)]
    unsafe fn splat(word: f32) -> F32x16 {
        [word; _]
    }

    #[inline(always)]
    unsafe fn factors<W: Element>(quarter: &Quarter<W>, word: usize) -> F32x16 {
        std::array::from_fn(|lane| quarter[W::place(word, lane)].widen())
    }

    #[inline(always)]
    unsafe fn multiply_add(a: F32x16, b: F32x16, sum: F32x16) -> F32x16 {
        std::array::from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    unsafe fn lanes(vector: F32x16) -> F32x16 {
        vector
    }
}
