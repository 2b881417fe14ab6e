//! The unit in which weights, keys and values are stored: a tile of 16 inputs by 16 outputs.
//!
//! A tile has one line of 16 outputs for each input, so a matmul multiplies whole lines by one
//! broadcast input and never sums across lanes. bf16 tiles interleave two inputs' lines, as the bf16
//! dot product wants them; other instruction sets part them with a shift and a mask.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::e4m3;

pub const LANES: usize = 16;
pub const TILE: usize = LANES * LANES;

pub type F32x16 = [f32; LANES];

/// Starts on a cache line, so that no vector lies across two.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    F32,
    F16,
    Bf16,
    Fp8,
    NormalFp8,
}

/// A type that weights or the KV cache are stored in.
pub trait Element: Pod + Send + Sync {
    const KIND: Kind;
    /// A value is this many times what `widen` and the kernels read.
    const UNIT: f32 = 1.0;
    /// What inputs are multiplied by, to keep their products with that within `f32`'s range.
    const INPUT_SCALE: f32 = 1.0;

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;

    /// Where in a tile the factor from `input` to `output` lies.
    #[inline(always)]
    fn place(input: usize, output: usize) -> usize {
        match Self::KIND {
            Kind::F32 | Kind::F16 => input * LANES + output,
            Kind::Bf16 | Kind::Fp8 => (input / 2 * LANES + output) * 2 + input % 2,
            // The low bytes of 16-bit words make a line of bf16 pairs, and the high bytes the next.
            Kind::NormalFp8 => (input / 4 * LANES + output) * 4 + input % 2 * 2 + input / 2 % 2,
        }
    }
}

macro_rules! element {
    ($type:ty, $kind:ident, $narrow:expr) => {
        impl Element for $type {
            const KIND: Kind = Kind::$kind;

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

element!(bf16, Bf16, nearest_bf16);
element!(f16, F16, f16::from_f32);
element!(f32, F32, std::convert::identity);

/// As `bf16::from_f32`, but without branches, so that it vectorises.
#[inline(always)]
fn nearest_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { u32::MAX } else { rounded } >> 16) as u16)
}

/// An E4M3 code. With a 0 between its sign and exponent it is the f16 of a 256th of its value, which SIMD can widen.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fp8(pub u8);

impl Fp8 {
    /// For each code without its sign, the low and the high byte of what [`Element::widen`] gives, as a bf16.
    #[cfg(target_arch = "x86_64")]
    pub const BF16_BYTES: [[u8; 128]; 2] = {
        let mut tables = [[0; 128]; 2];
        let mut code = 0;
        while code < 128 {
            [_, _, tables[0][code], tables[1][code]] = (e4m3::decode(code as u8) / Self::UNIT).to_le_bytes();
            code += 1;
        }
        tables
    };
}

impl Element for Fp8 {
    const KIND: Kind = Kind::Fp8;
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

/// An E4M3 code that is not subnormal. With four zeros between its sign and exponent it is the bf16 of 2^-120 times
/// its value, which takes SIMD half the work of [`Fp8`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct NormalFp8(u8);

impl NormalFp8 {
    /// The bits of that bf16.
    pub const MASK: u16 = 0x87F0;

    /// Rounds a subnormal code to 0 or the smallest normal one.
    #[inline(always)]
    pub fn new(code: u8) -> Self {
        Self(if code & 0x78 == 0 { (code + 4) & 0x88 } else { code })
    }
}

impl Element for NormalFp8 {
    const KIND: Kind = Kind::NormalFp8;
    const UNIT: f32 = (1u128 << 120) as f32;
    const INPUT_SCALE: f32 = (1u128 << 90) as f32;

    fn narrow(value: f32) -> Self {
        Self::new(e4m3::encode(value))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits((i32::from(self.0 as i8) << 20) as u32 & u32::from(Self::MASK) << 16)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_the_half_crate_rounds_it() {
        for bits in (0..=u32::MAX).step_by(0x8000).flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let (ours, theirs) = (nearest_bf16(f32::from_bits(bits)), bf16::from_f32(f32::from_bits(bits)));
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:x}");
        }
    }

    #[test]
    fn only_subnormal_codes_move() {
        for code in 0..=u8::MAX {
            let moved = (NormalFp8::new(code).widen() * NormalFp8::UNIT - e4m3::decode(code)).abs();
            assert!(moved <= if code & 0x7F < 8 { 1.0 / 128.0 } else { 0.0 }, "{code}");
        }
    }
}
