//! The unit in which weights, keys and values are stored: a tile of 16 inputs by 16 outputs.
//!
//! A tile has one line of 16 outputs for each input, so a matmul multiplies whole lines by one
//! broadcast input and never sums across lanes. bf16 and FP8 tiles interleave two inputs' lines, as the
//! bf16 dot product wants them; other instruction sets part them with a shift and a mask.

use bytemuck::{Pod, Zeroable};
use candle_core::DType;
use half::{bf16, f16};

use crate::e4m3;

pub const LANES: usize = 16;
pub const TILE: usize = LANES * LANES;

pub type Lanes = [f32; LANES];

/// A type that weights and the KV cache are stored in.
pub trait Element: Pod + Send + Sync {
    const KIND: DType;
    /// A value is this many times what `widen` and the kernels read.
    const UNIT: f32 = 1.0;

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;

    /// Where in a tile the factor from `input` to `output` lies.
    #[inline(always)]
    fn place(input: usize, output: usize) -> usize {
        if matches!(Self::KIND, DType::BF16 | DType::F8E4M3) {
            (input / 2 * LANES + output) * 2 + input % 2
        } else {
            input * LANES + output
        }
    }
}

macro_rules! element {
    ($type:ty, $kind:ident, $narrow:expr) => {
        impl Element for $type {
            const KIND: DType = DType::$kind;

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                f32::from(self)
            }
        }
    };
}

element!(bf16, BF16, bf16::from_f32);
element!(f16, F16, f16::from_f32);
element!(f32, F32, std::convert::identity);

/// An E4M3 code. With a 0 between its sign and exponent it is the f16 of a 256th of its value, which SIMD can widen.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fp8(pub u8);

impl Element for Fp8 {
    const KIND: DType = DType::F8E4M3;
    const UNIT: f32 = 256.0;

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self(e4m3::encode(value))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        e4m3::decode(self.0) / Self::UNIT
    }
}

/// Evaluates `$body`, a candle `Result`, with `$name` as the [`Element`] of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            candle_core::DType::BF16 => {
                type $name = half::bf16;
                $body
            }
            candle_core::DType::F16 => {
                type $name = half::f16;
                $body
            }
            candle_core::DType::F32 => {
                type $name = f32;
                $body
            }
            other => Err(candle_core::Error::msg(format!("there are no kernels for {other:?}"))),
        }
    };
}
pub(crate) use with_element;

/// As [`with_element`], for the types of the KV cache.
macro_rules! with_cache_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        if $dtype == candle_core::DType::F8E4M3 {
            type $name = crate::cpu::tile::Fp8;
            $body
        } else {
            crate::cpu::tile::with_element!($dtype, $name => $body)
        }
    };
}
pub(crate) use with_cache_element;
