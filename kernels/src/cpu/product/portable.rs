use super::{Quarter, Simd, kernel_table};
use crate::cpu::tile::{Element, Lanes};

kernel_table!(kernels, Portable, , [1 x 1, 2 x 1, 3 x 1, 4 x 1]);

struct Portable;

impl Simd for Portable {
    type Vector = Lanes;

    #[inline(always)]
    unsafe fn splat(word: f32) -> Lanes {
        [word; _]
    }

    #[inline(always)]
    unsafe fn factors<W: Element>(quarter: &Quarter<W>, word: usize) -> Lanes {
        std::array::from_fn(|lane| quarter[W::place(word, lane)].widen())
    }

    #[inline(always)]
    unsafe fn multiply_add(a: Lanes, b: Lanes, sum: Lanes) -> Lanes {
        std::array::from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    unsafe fn lanes(vector: Lanes) -> Lanes {
        vector
    }
}
