//! Operators as Python has them. They are functions under names that no template can spell.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::arguments::invalid;
use super::objects::{Method, Variadic, is_dict};
use super::print::{escaped, str_of};
use super::{format, limits, methods};

pub const ADD: &str = "operator +";
pub const MODULO: &str = "operator %";
pub const CONCATENATE: &str = "operator ~";
pub const ATTRIBUTE: &str = "operator .";
pub const ITEM: &str = "operator []";
pub const SLICED: &str = "operator [:]";
pub const ITERATED: &str = "operator in";
pub const KEEP: &str = "operator =";
pub const VARIADIC: &str = "operator *";

pub fn add_to(environment: &mut Environment<'static>) {
    environment.add_function(ADD, add);
    environment.add_function(MODULO, modulo);
    environment.add_function(CONCATENATE, |state: &State, left: &Value, right: &Value| {
        joined(&str_of(state, left)?, &str_of(state, right)?)
    });
    environment.add_function(ATTRIBUTE, attribute);
    environment.add_function(ITEM, item);
    // minijinja's slice is lazy, and finds an item by counting from the first.
    environment.add_function(SLICED, |state: &State, slice: Value| match slice.kind() {
        ValueKind::Iterable => limits::items(state, &slice).map(Value::from),
        _ => Ok(slice),
    });
    // minijinja cannot unpack a string, and does not know its last letter in a loop.
    environment.add_function(ITERATED, |state: &State, value: Value| match value.kind() {
        ValueKind::String => limits::items(state, &value).map(Value::from),
        _ => Ok(value),
    });
    environment.add_function(KEEP, limits::keep);
    environment.add_function(VARIADIC, |inner: Value| Value::from_object(Variadic(inner)));
}

fn joined(left: &str, right: &str) -> Result<String, Error> {
    limits::check_text(left.len() + right.len()).map(|()| [left, right].concat())
}

enum Numbers {
    Integers(i128, i128),
    Floats(f64, f64),
}

fn numbers(operator: char, left: &Value, right: &Value) -> Result<Numbers, Error> {
    let integer = |value: &Value| {
        (value.is_integer() || value.kind() == ValueKind::Bool).then(|| i128::try_from(value.clone()).ok())?
    };
    let float = |value: &Value| integer(value).map(|whole| whole as f64).or_else(|| value.clone().try_into().ok());
    let integers = integer(left).zip(integer(right)).map(|(left, right)| Numbers::Integers(left, right));
    integers
        .or_else(|| Some(Numbers::Floats(float(left)?, float(right)?)))
        .ok_or_else(|| invalid(format!("cannot use {operator} on {} and {}", left.kind(), right.kind())))
}

fn integer(result: Option<i128>) -> Result<Value, Error> {
    let result = result.ok_or_else(|| invalid("the result is too large, or the divisor is zero"))?;
    Ok(i64::try_from(result).map_or_else(|_| result.into(), Value::from))
}

fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    let is_list = |value: &Value| matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    if let Some((start, end)) = left.as_str().zip(right.as_str()) {
        // Text that went through `safe` escapes what is added to it, even without autoescaping.
        return Ok(match left.is_safe() || right.is_safe() {
            true => Value::from_safe_string(joined(&escaped(state, left)?, &escaped(state, right)?)?),
            false => joined(start, end)?.into(),
        });
    }
    if is_list(left) && is_list(right) {
        limits::check_items(left.len().unwrap_or(0) + right.len().unwrap_or(0))?;
        let items: Vec<Value> = left.try_iter()?.chain(right.try_iter()?).collect();
        return Ok(if left.is_tuple() { Tuple::from(items).into() } else { items.into() });
    }
    match numbers('+', left, right)? {
        Numbers::Integers(left, right) => integer(left.checked_add(right)),
        Numbers::Floats(left, right) => Ok((left + right).into()),
    }
}

fn modulo(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let values = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return format::percent(state, pattern, &values).map(Value::from);
    }
    // The result has the sign of the divisor.
    match numbers('%', left, right)? {
        Numbers::Integers(left, right) => {
            integer(left.checked_rem_euclid(right).map(|rest| if right < 0 && rest != 0 { rest + right } else { rest }))
        }
        Numbers::Floats(_, 0.0) => Err(invalid("the divisor is zero")),
        Numbers::Floats(left, right) => Ok(match left % right {
            0.0 => 0.0_f64.copysign(right),
            rest if (rest < 0.0) != (right < 0.0) => rest + right,
            rest => rest,
        }
        .into()),
    }
}

pub fn method(receiver: &Value, name: &Value) -> Option<Value> {
    let name = name.to_str().filter(|name| methods::of(receiver).contains(&&**name))?;
    Some(Value::from_object(Method { receiver: receiver.clone(), name }))
}

/// `value.name` finds a method before a key, and the sandbox hides the methods that change a dict.
fn attribute(value: &Value, name: &Value) -> Result<Value, Error> {
    if is_dict(value) && name.as_str().is_some_and(|name| methods::CHANGING.contains(&name)) {
        return Ok(Value::UNDEFINED);
    }
    method(value, name).map_or_else(|| value.get_item(name), Ok)
}

/// `value['name']` finds a key before a method.
fn item(value: &Value, name: &Value) -> Result<Value, Error> {
    let found = value.get_item(name)?;
    Ok(if found.is_undefined() { method(value, name).unwrap_or_default() } else { found })
}
