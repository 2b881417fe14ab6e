//! Integer arithmetic.

use super::Decoder;
use crate::Result;
use crate::machine::Op;

pub fn decode(d: &mut Decoder) -> Result<Op> {
    let int = d.int_type()?;
    let wide = move |a, b| int.extend(a).wrapping_mul(int.extend(b));
    let high = move |a, b| (int.value(a).wrapping_mul(int.value(b)) >> int.bits) as u64;
    // Division by zero gives an unspecified value, not a fault.
    let divide = move |a, b, f: fn(i128, i128) -> Option<i128>| f(int.value(a), int.value(b)).unwrap_or(-1) as u64;
    let a32 = |raw: u64| raw as u32;
    let unsigned32 = int.bits == 32 && int.sign == 0;
    match (d.name, d.one_of(&["lo", "hi", "wide"])) {
        ("add", None) => d.map(|[a, b]| a.wrapping_add(b)),
        ("sub", None) => d.map(|[a, b]| a.wrapping_sub(b)),
        ("mul", Some("lo")) => d.map(|[a, b]| a.wrapping_mul(b)),
        ("mul", Some("hi")) => d.map(move |[a, b]| high(a, b)),
        ("mul", Some("wide")) if int.bits < 64 => d.map(move |[a, b]| wide(a, b)),
        ("mad", Some("lo")) => d.map(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ("mad", Some("hi")) => d.map(move |[a, b, c]| high(a, b).wrapping_add(c)),
        ("mad", Some("wide")) if int.bits < 64 => d.map(move |[a, b, c]| wide(a, b).wrapping_add(c)),
        ("div", None) if unsigned32 => d.map(move |[a, b]| a32(a).checked_div(a32(b)).unwrap_or(u32::MAX).into()),
        ("rem", None) if unsigned32 => d.map(move |[a, b]| a32(a).checked_rem(a32(b)).unwrap_or(u32::MAX).into()),
        ("div", None) => d.map(move |[a, b]| divide(a, b, i128::checked_div)),
        ("rem", None) => d.map(move |[a, b]| divide(a, b, i128::checked_rem)),
        ("min", None) => d.map(move |[a, b]| if int.rank(a) < int.rank(b) { a } else { b }),
        ("max", None) => d.map(move |[a, b]| if int.rank(a) > int.rank(b) { a } else { b }),
        ("neg", None) => d.map(|[a]| a.wrapping_neg()),
        ("abs", None) => d.map(move |[a]| if a & int.sign == 0 { a } else { a.wrapping_neg() }),
        _ => Err(d.unknown()),
    }
}
