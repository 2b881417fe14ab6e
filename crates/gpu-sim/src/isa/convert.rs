//! `cvt`.

use super::decoder::{Decoder, Int, Type};
use super::float::{Format, to_bf16};
use crate::Result;
use crate::machine::Op;
use crate::number::Float::{BF16, F16, F32, F64};
use crate::number::{Float, Rounding, sum_for_rounding};

fn clamp(value: i128, to: Int) -> u64 {
    value.clamp(-i128::from(to.sign), i128::from(to.mask - to.sign)) as u64
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    let to = d.any_type()?;
    let from = d.any_type()?;
    let saturate = d.flag("sat");
    let flush = d.flag("ftz");
    // `.ftz` touches only `f32`.
    let format = |float, rounding| Format { float, rounding, flush: flush && float == F32, saturate };
    match (to, from) {
        (Type::Int(to), Type::Int(from)) if saturate => d.map(move |[a]| clamp(from.value(a), to)),
        (Type::Int(to), Type::Int(from)) => d.map(move |[a]| to.extend(from.extend(a))),
        (Type::Int(to), Type::Float(from)) => {
            let from = format(from, d.rounding("i").ok_or_else(|| d.unknown())?);
            let nan = if from.float == F64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            d.map(move |[a]| {
                let value = from.rounding.to_integer(from.read(a));
                if value.is_nan() { nan } else { clamp(value as i128, to) }
            })
        }
        (Type::Float(to), Type::Int(from)) => {
            let to = format(to, d.rounding("").ok_or_else(|| d.unknown())?);
            if to.float == F64 && from.bits == 64 && to.rounding != Rounding::Nearest {
                return Err(d.unknown());
            }
            d.map(move |[a]| {
                // Both halves are exact in an `f64`.
                let high = (from.value(a) >> 32) as i64 as f64 * 4294967296.0;
                let low = f64::from(from.extend(a) as u32);
                to.round(if to.float == F64 { high + low } else { sum_for_rounding(high, low, Rounding::Nearest) })
            })
        }
        (Type::Float(to), Type::Float(from)) if let Some(whole) = d.rounding("i") => {
            let to = format(to, whole);
            let from = format(from, whole);
            d.map(move |[a]| to.round(whole.to_integer(from.read(a))))
        }
        (Type::Float(to_float) | Type::Packed(to_float), Type::Float(from_float) | Type::Packed(from_float)) => {
            let rounding = match d.rounding("") {
                Some(rounding) => rounding,
                None if to_float.bits() >= from_float.bits() => Rounding::Nearest,
                None => return Err(d.unknown()),
            };
            between_floats(d, (to, from), format(to_float, rounding), format(from_float, rounding))
        }
        _ => Err(d.unknown()),
    }
}

fn between_floats(d: &mut Decoder, types: (Type, Type), to: Format, from: Format) -> Result<Op> {
    let finite = d.flag("satfinite");
    let relu = d.flag("relu");
    if to.float.bits() == 8 && !(finite && matches!(types.0, Type::Packed(_))) {
        return Err(d.unknown());
    }
    let plain = to.rounding == Rounding::Nearest && !(finite || relu || to.saturate || to.flush || from.flush);
    let most = if finite { to.float.largest_value() } else { f64::INFINITY };
    let least = if relu { 0.0 } else { -most };
    let one = move |raw: u64| to.round(from.read(raw).clamp(least, most));
    let to_bits = to.float.bits();
    let from_bits = from.float.bits();
    let widen = |float: Float, raw: u64| u64::from(float.decode_f32(raw as u32).to_bits());
    let to_f16 = |raw| F16.encode(F32.decode(raw), Rounding::Nearest);
    match types {
        (Type::Float(F32), Type::Float(BF16)) if plain => d.map(move |[a]| widen(BF16, a)),
        (Type::Float(F32), Type::Float(F16)) if plain => d.map(move |[a]| widen(F16, a)),
        (Type::Float(BF16), Type::Float(F32)) if plain => d.map(|[a]| to_bf16(a)),
        (Type::Float(F16), Type::Float(F32)) if plain => d.map(move |[a]| to_f16(a)),
        (Type::Packed(BF16), Type::Float(F32)) if plain => d.map(|[high, low]| to_bf16(high) << 16 | to_bf16(low)),
        (Type::Float(_), Type::Float(_)) => d.map(move |[a]| one(a)),
        (Type::Packed(_), Type::Float(F32)) => d.map(move |[high, low]| one(high) << to_bits | one(low)),
        (Type::Packed(_), Type::Packed(_)) => d.map(move |[a]| one(a >> from_bits) << to_bits | one(a)),
        _ => Err(d.unknown()),
    }
}
