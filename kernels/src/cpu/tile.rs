//! The unit in which weights, keys and values are stored: a tile of 16 inputs by 16 outputs.
//!
//! A tile has one line of 16 outputs for each input, so a matmul multiplies whole lines by one
//! broadcast input and never sums across lanes. bf16 tiles interleave two inputs' lines, as the bf16
//! dot product wants them; other instruction sets part them with a shift and a mask.

use candle_core::{CpuStorage, WithDType};
use half::{bf16, f16};

pub const LANES: usize = 16;
pub const TILE: usize = LANES * LANES;

pub type Lanes = [f32; LANES];

/// A type that weights and the KV cache are stored in.
pub trait Element: WithDType + bytemuck::Pod {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
    fn values_mut(storage: &mut CpuStorage) -> Option<&mut [Self]>;

    /// Where in a tile the factor from `input` to `output` lies.
    #[inline(always)]
    fn place(input: usize, output: usize) -> usize {
        if Self::DTYPE == candle_core::DType::BF16 {
            (input / 2 * LANES + output) * 2 + input % 2
        } else {
            input * LANES + output
        }
    }
}

macro_rules! element {
    ($type:ty, $variant:ident, $narrow:expr) => {
        impl Element for $type {
            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                f32::from(self)
            }

            fn values_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
                if let CpuStorage::$variant(values) = storage { Some(values) } else { None }
            }
        }
    };
}

element!(bf16, BF16, bf16::from_f32);
element!(f16, F16, f16::from_f32);
element!(f32, F32, std::convert::identity);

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
