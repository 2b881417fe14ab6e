//! Floating-point arithmetic. The `.approx` forms are computed to full precision.

use super::decoder::{Decoder, Type};
use crate::Result;
use crate::machine::Op;
use crate::number::{Float, Rounding, sum_for_rounding};

/// Rounds the bits of an `f32` to the nearest `bf16`.
pub fn to_bf16(raw: u64) -> u64 {
    let raw = raw as u32;
    (if f32::from_bits(raw).is_nan() { 0x7fff } else { raw.wrapping_add(0x7fff + (raw >> 16 & 1)) >> 16 }).into()
}

/// How an instruction reads its operands and rounds its result.
#[derive(Clone, Copy)]
pub struct Format {
    pub float: Float,
    pub rounding: Rounding,
    pub flush: bool,
    pub saturate: bool,
}

impl Format {
    #[inline(always)]
    pub fn read(self, raw: u64) -> f64 {
        self.float.decode(if self.flush { self.float.flush(raw) } else { raw })
    }

    #[inline(always)]
    pub fn round(self, value: f64) -> u64 {
        let value = if !self.saturate {
            value
        } else if value > 0.0 {
            value.min(1.0)
        } else {
            0.0
        };
        let raw = self.float.encode(value, self.rounding);
        if self.flush { self.float.flush(raw) } else { raw }
    }
}

/// Any format and modifiers, by way of `f64`.
fn general<const N: usize>(
    d: &mut Decoder,
    (format, packed): (Format, bool),
    f: impl Fn([f64; N]) -> f64 + Copy + Send + Sync + 'static,
) -> Result<Op> {
    let one = move |raw: [u64; N]| format.round(f(raw.map(|raw| format.read(raw))));
    if packed {
        d.map(move |raw: [u64; N]| one(raw) | one(raw.map(|raw| raw >> 16)) << 16)
    } else if format.float == Float::F32 {
        d.map(move |raw: [u64; N]| {
            let format = Format { float: Float::F32, ..format };
            format.round(f(raw.map(|raw| format.read(raw))))
        })
    } else {
        d.map(one)
    }
}

/// `f32` rounded to nearest, which is most of any kernel and runs in the CPU's vectors.
fn single<const N: usize>(
    d: &mut Decoder,
    flush: bool,
    f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Result<Op> {
    // Without `.ftz`, a bit is or-ed in so that no exponent looks like zero.
    let keep = u32::from(!flush);
    let flush = move |raw: u32| if raw & 0x7f80_0000 | keep == 0 { raw & 0x8000_0000 } else { raw };
    d.map(move |raw: [u64; N]| {
        let value = f(std::array::from_fn(|index| f32::from_bits(flush(raw[index] as u32))));
        // The GPU has one NaN, whose sign and payload do not depend on the operands.
        (if value.is_nan() { 0x7fff_ffff } else { flush(value.to_bits()) }).into()
    })
}

/// `fma.rn.bf16x2`, which is most of an INT4 matmul. Rounding by way of `f32` is right unless that gives a tie.
fn bf16_pair_fma(d: &mut Decoder) -> Result<Op> {
    #[inline(always)]
    fn one([a, b, c]: [u64; 3]) -> u64 {
        let value = |raw: u64| f32::from_bits((raw as u32) << 16);
        let a = value(a);
        let b = value(b);
        let c = value(c);
        let near = a.mul_add(b, c).to_bits();
        if near & 0xffff != 0x8000 {
            return to_bf16(near.into());
        }
        let sum = sum_for_rounding(f64::from(a) * f64::from(b), c.into(), Rounding::Nearest);
        Float::BF16.encode(sum, Rounding::Nearest)
    }
    d.map(
        #[inline(always)]
        |[a, b, c]| one([a, b, c]) | one([a >> 16, b >> 16, c >> 16]) << 16,
    )
}

/// PTX orders -0 below +0, and returns the other operand if one is NaN.
macro_rules! extreme {
    ($a:ident $wins:tt $b:ident) => {
        if $a $wins $b || $b.is_nan() || ($a == $b && $a.signum() $wins $b.signum()) { $a } else { $b }
    };
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    let (float, packed) = match d.any_type()? {
        Type::Float(float) if float.bits() >= 16 => (float, false),
        Type::Packed(float) if float.bits() == 16 => (float, true),
        _ => return Err(d.unknown()),
    };
    // Before sm_90, this is all the arithmetic that bf16 has.
    if float == Float::BF16 && !["fma", "min", "max", "abs", "neg"].contains(&d.name) {
        return Err(d.unknown());
    }
    let exact = d.rounding("");
    let precision = match d.name {
        "ex2" | "lg2" | "sin" | "cos" | "tanh" | "rsqrt" => Some(d.require(&["approx"])?),
        "div" if exact.is_none() => Some(d.require(&["approx", "full"])?),
        "rcp" | "sqrt" if exact.is_none() => Some(d.require(&["approx"])?),
        _ => None,
    };
    let rounding = exact.unwrap_or(Rounding::Nearest);
    let flush = d.flag("ftz");
    let format = Format { float, rounding, flush, saturate: d.flag("sat") };
    if float == Float::F64 && rounding != Rounding::Nearest {
        return Err(d.unknown());
    }
    let fast = float == Float::F32 && rounding == Rounding::Nearest && !format.saturate;
    let how = (format, packed);
    let sum = move |a: f64, b: f64| if float == Float::F64 { a + b } else { sum_for_rounding(a, b, rounding) };
    let signs = float.sign_bit() | if packed { float.sign_bit() << 16 } else { 0 };
    let keeps_nan = matches!(d.name, "min" | "max") && d.flag("NaN");
    match d.name {
        "min" if keeps_nan => general(d, how, |[a, b]| if a.is_nan() || b.is_nan() { a + b } else { extreme!(a < b) }),
        "max" if keeps_nan => general(d, how, |[a, b]| if a.is_nan() || b.is_nan() { a + b } else { extreme!(a > b) }),
        "add" if fast => single(d, flush, |[a, b]| a + b),
        "sub" if fast => single(d, flush, |[a, b]| a - b),
        "mul" if fast => single(d, flush, |[a, b]| a * b),
        "fma" | "mad" if fast => single(d, flush, |[a, b, c]| a.mul_add(b, c)),
        "min" if fast => single(d, flush, |[a, b]| extreme!(a < b)),
        "max" if fast => single(d, flush, |[a, b]| extreme!(a > b)),
        "ex2" if fast => single(d, flush, |[a]| a.exp2()),
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        "div" if fast && precision == Some("approx") => {
            single(d, flush, |[a, b]| if b.abs() > 1.0 / f32::MIN_POSITIVE { a * 0f32.copysign(b) } else { a / b })
        }
        "div" if fast => single(d, flush, |[a, b]| a / b),
        "add" => general(d, how, move |[a, b]| sum(a, b)),
        "sub" => general(d, how, move |[a, b]| sum(a, -b)),
        "mul" => general(d, how, |[a, b]| a * b),
        "fma" if packed && float == Float::BF16 && rounding == Rounding::Nearest && !(flush || format.saturate) => {
            bf16_pair_fma(d)
        }
        "fma" | "mad" if float == Float::F64 => general(d, how, |[a, b, c]| a.mul_add(b, c)),
        "fma" | "mad" => general(d, how, move |[a, b, c]| sum(a * b, c)),
        "div" => general(d, how, |[a, b]| a / b),
        "min" => general(d, how, |[a, b]| extreme!(a < b)),
        "max" => general(d, how, |[a, b]| extreme!(a > b)),
        "abs" if flush => general(d, how, |[a]| a.abs()),
        "neg" if flush => general(d, how, |[a]| -a),
        "abs" => d.map(move |[a]| a & !signs),
        "neg" => d.map(move |[a]| a ^ signs),
        "copysign" => d.map(move |[sign, size]| sign & signs | size & !signs),
        "rcp" => general(d, how, |[a]| a.recip()),
        "sqrt" => general(d, how, |[a]| a.sqrt()),
        "rsqrt" => general(d, how, |[a]| a.sqrt().recip()),
        "ex2" => general(d, how, |[a]| a.exp2()),
        "lg2" => general(d, how, |[a]| a.log2()),
        "sin" => general(d, how, |[a]| a.sin()),
        "cos" => general(d, how, |[a]| a.cos()),
        "tanh" => general(d, how, |[a]| a.tanh()),
        _ => Err(d.unknown()),
    }
}
