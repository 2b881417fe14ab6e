//! Moves, comparisons and operations on bits.

use super::Preset;
use super::decoder::{Decoder, Int, Type};
use crate::Result;
use crate::machine::{Op, lanewise, op};
use crate::number::{Float, Rounding};
use crate::ptx::Operand;

pub fn mov(d: &mut Decoder) -> Result<Op> {
    let bits = d.any_type()?.raw().bits;
    match d.operands()? {
        [target, source @ Operand::Vector(parts)] if matches!(parts.len(), 2 | 4) => {
            let target = d.target(target)?;
            let part = Int::new(bits / parts.len() as u32, false);
            let pack = move |low: u64, high: u64| low & part.mask | high << part.bits;
            Ok(match d.vector(source, parts.len(), Decoder::source)?[..] {
                [a, b, c, e] => lanewise(target, [a, b, c, e], move |[a, b, c, e]| pack(a, pack(b, pack(c, e)))),
                ref rows => lanewise(target, [rows[0], rows[1]], move |[a, b]| pack(a, b)),
            })
        }
        [target @ Operand::Vector(parts), source] if matches!(parts.len(), 2 | 4) => {
            let targets = d.vector(target, parts.len(), Decoder::target)?;
            let source = d.source(source)?;
            let width = bits as usize / parts.len();
            Ok(op(
                #[inline(always)]
                move |machine, mask| {
                    let mut rest = *machine.get(source);
                    for &target in &targets {
                        machine.set(target, &rest, mask);
                        rest.iter_mut().for_each(|value| *value >>= width);
                    }
                    Ok(())
                },
            ))
        }
        _ => d.map(|[a]| a),
    }
}

pub fn select(d: &mut Decoder) -> Result<Op> {
    d.any_type()?;
    d.map(|[a, b, predicate]| if predicate & 1 == 1 { a } else { b })
}

// The outcomes of a comparison, as bits.
const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

/// The outcomes in which a comparison holds.
fn accepted_outcomes(name: &str) -> Option<u64> {
    Some(match name {
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "gt" | "hi" => GREATER,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        "ltu" | "leu" | "equ" | "neu" | "geu" | "gtu" => UNORDERED | accepted_outcomes(&name[..2])?,
        _ => return None,
    })
}

#[inline(always)]
fn outcome<T: PartialOrd>(a: T, b: T) -> u64 {
    let ordered = (u64::from(a < b) * LESS) | (u64::from(a == b) * EQUAL) | (u64::from(a > b) * GREATER);
    if ordered == 0 { UNORDERED } else { ordered }
}

/// `setp`, and `set`, whose result is a number.
pub fn compare(d: &mut Decoder) -> Result<Op> {
    let accepted = d.take(accepted_outcomes).ok_or_else(|| d.unknown())?;
    let truth = match if d.name == "set" { Some(d.any_type()?) } else { None } {
        None => 1,
        Some(Type::Int(int)) => int.mask,
        Some(Type::Float(float)) => float.encode(1.0, Rounding::Nearest),
        Some(Type::Packed(_)) => return Err(d.unknown()),
    };
    let holds = move |outcome: u64| if outcome & accepted == 0 { 0 } else { truth };
    match (d.any_type()?, d.flag("ftz")) {
        (Type::Int(int), false) if accepted < UNORDERED => {
            let [less, equal, greater] = [LESS, EQUAL, GREATER].map(holds);
            set_outcome(d, move |a, b| {
                let a = int.rank(a);
                let b = int.rank(b);
                let unequal = if a < b { less } else { greater };
                if a == b { equal } else { unequal }
            })
        }
        (Type::Float(Float::F32), false) => {
            set_outcome(d, move |a, b| holds(outcome(f32::from_bits(a as u32), f32::from_bits(b as u32))))
        }
        (Type::Float(float @ (Float::F16 | Float::F32 | Float::F64)), flush) => {
            let value = move |raw| float.decode(if flush { float.flush(raw) } else { raw });
            set_outcome(d, move |a, b| holds(outcome(value(a), value(b))))
        }
        _ => Err(d.unknown()),
    }
}

fn set_outcome(d: &mut Decoder, test: impl Fn(u64, u64) -> u64 + Send + Sync + 'static) -> Result<Op> {
    let logic = if d.name == "setp" { d.one_of(&["and", "or", "xor"]) } else { None };
    let Some(logic) = logic else {
        return d.map(
            #[inline(always)]
            move |[a, b]| test(a, b),
        );
    };
    let [target, a, b, other] = d.operands()?;
    let (other, negated) = d.predicate(other)?;
    // Indexed by how many of the two are true.
    let table: u64 = if logic == "and" {
        0b100
    } else if logic == "or" {
        0b110
    } else {
        0b010
    };
    let sources = [d.source(a)?, d.source(b)?, other, d.preset(Preset::Constant(negated.into()))];
    Ok(lanewise(d.target(target)?, sources, move |[a, b, other, flip]| table >> (test(a, b) + ((other ^ flip) & 1))))
}

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

pub fn bits(d: &mut Decoder) -> Result<Op> {
    let int = d.int_type()?;
    let width = u64::from(int.bits);
    match d.name {
        "and" => d.map(|[a, b]| a & b),
        "or" => d.map(|[a, b]| a | b),
        "xor" => d.map(|[a, b]| a ^ b),
        "not" => d.map(|[a]| !a),
        "shl" => d.map(|[a, by]| a.unbounded_shl(by as u32)),
        "shr" if int.sign == 0 => d.map(move |[a, by]| (a & int.mask).unbounded_shr(by as u32)),
        "shr" => d.map(move |[a, by]| (int.extend(a) as i64 >> (by as u32).min(63)) as u64),
        "popc" => d.map(move |[a]| (a & int.mask).count_ones().into()),
        "clz" => d.map(move |[a]| ((a & int.mask).leading_zeros() - (64 - int.bits)).into()),
        "bfind" if int.sign == 0 => {
            let from_top = d.flag("shiftamt");
            let place = move |top: u32| if from_top { int.bits - 1 - top } else { top };
            d.map(move |[a]| (a & int.mask).checked_ilog2().map_or(u32::MAX, place).into())
        }
        "brev" => d.map(move |[a]| a.reverse_bits() >> (64 - int.bits)),
        "bfe" => d.map(move |[a, start, len]| {
            let start = start & 0xff;
            let len = len & 0xff;
            if int.sign == 0 || len == 0 {
                return (a & int.mask).unbounded_shr(start as u32) & low_bits(len);
            }
            let unused = 64 - len.min(width);
            (int.extend(a) as i64 >> start.min(63) << unused >> unused) as u64
        }),
        "bfi" => d.map(|[field, base, start, len]| {
            let place = |value: u64| value.unbounded_shl(start as u32 & 0xff);
            let mask = place(low_bits(len & 0xff));
            base & !mask | place(field) & mask
        }),
        "lop3" if width == 32 => d.map(|[a, b, c, table]| {
            let pick = |value: u64, row: u64| if row & 1 == 1 { value } else { !value };
            let term =
                |row: u64| pick(a, row >> 2) & pick(b, row >> 1) & pick(c, row) & (table >> row & 1).wrapping_neg();
            (0..8).fold(0, |sum, row| sum | term(row))
        }),
        "shf" if width == 32 => {
            let left = d.require(&["l", "r"])? == "l";
            let wrap = d.require(&["wrap", "clamp"])? == "wrap";
            d.map(move |[low, high, by]| {
                let both = high << 32 | low & int.mask;
                let by = if wrap { by & 31 } else { (by & int.mask).min(32) };
                if left { both << by >> 32 } else { both >> by }
            })
        }
        "prmt" if width == 32 => d.map(move |[a, b, selectors]| {
            let byte = |selector: u64| {
                let byte = (b << 32 | a & int.mask) >> (8 * (selector & 7)) & 0xff;
                if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }
            };
            (0..4).fold(0, |word, index| word | byte(selectors >> (4 * index)) << (8 * index))
        }),
        _ => Err(d.unknown()),
    }
}
