//! What one rendering may cost.
//!
//! Fuel bounds time and memory at once: an instruction costs one, and so do 64 bytes that the template makes.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::invalid;
use super::objects::{Generator, Method, RequestValue};

/// Twice the largest request body.
const MAX_TEXT_BYTES: usize = 32 << 20;
/// The fuel for a sample conversation, which has only a few words.
pub const SAMPLE_FUEL: u64 = 500_000;
const LEAST_FUEL: u64 = 4_000_000;
/// About a second of work.
const MOST_FUEL: u64 = 50_000_000;
const FUEL_PER_BYTE: u64 = 32;
/// Some templates look through all later messages for each message.
const FUEL_PER_PAIR_OF_MESSAGES: u64 = 16;
const MAX_KEPT_BYTES: usize = 2 * MAX_TEXT_BYTES;
const BYTES_PER_ITEM: usize = 32;
/// Well above the 128 levels that a request's JSON may have.
const MAX_DEPTH: usize = 200;

/// `bytes` is the size of the messages and tools.
pub fn fuel_for(messages: usize, bytes: usize) -> u64 {
    let pairs = (messages as u64).pow(2);
    (LEAST_FUEL + FUEL_PER_BYTE * bytes as u64 + FUEL_PER_PAIR_OF_MESSAGES * pairs).min(MOST_FUEL)
}

fn over_limit(detail: String) -> Error {
    Error::new(ErrorKind::OutOfFuel, detail)
}

pub fn check_text(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_TEXT_BYTES {
        Err(over_limit(format!("wrote more than {} MiB", MAX_TEXT_BYTES >> 20)))
    } else {
        Ok(())
    }
}

pub fn check_items(count: usize) -> Result<(), Error> {
    check_kept(count.saturating_mul(BYTES_PER_ITEM))
}

fn check_kept(bytes: usize) -> Result<(), Error> {
    let too_large = || over_limit(format!("made a value of more than {} MiB", MAX_KEPT_BYTES >> 20));
    if bytes > MAX_KEPT_BYTES { Err(too_large()) } else { Ok(()) }
}

pub fn check_depth(depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH { Err(over_limit(format!("nested a value more than {MAX_DEPTH} deep"))) } else { Ok(()) }
}

/// Uses fuel for work that goes through text piece by piece, which is slower than copying it.
pub fn charge_text(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 8)
}

/// Uses fuel for a value that our own filters make or read, which minijinja does not count.
pub fn charge_value(state: &State, value: &Value) -> Result<(), Error> {
    let bytes = value.as_str().map_or_else(|| value.len().unwrap_or(0).saturating_mul(BYTES_PER_ITEM), str::len);
    state.consume_fuel(bytes as u64 / 64)
}

/// The items of `values`, at one unit of fuel each.
pub fn items(state: &State, values: &Value) -> Result<Vec<Value>, Error> {
    let take = |(index, item)| check_items(index).and(state.consume_fuel(1)).and(item);
    values.try_iter()?.checked().enumerate().map(take).collect()
}

/// The keys and values of `dict`, at one unit of fuel each.
pub fn pairs(state: &State, dict: &Value) -> Result<Vec<(Value, Value)>, Error> {
    let pairs = dict.as_object().filter(|_| dict.kind() == ValueKind::Map).and_then(|dict| dict.try_iter_pairs());
    let pairs: Vec<_> = pairs.ok_or_else(|| invalid(format!("expected a mapping, not {}", dict.kind())))?.collect();
    state.consume_fuel(pairs.len() as u64).map(|()| pairs)
}

/// The same as tuples, as `dict.items()` gives them.
pub fn tuples(state: &State, dict: &Value) -> Result<Vec<Value>, Error> {
    Ok(pairs(state, dict)?.into_iter().map(|(key, value)| Tuple::from([key, value]).into()).collect())
}

/// Checks a value on its way into a namespace, the only place where one can grow from one turn of a loop to the next.
pub fn keep(state: &State, value: Value) -> Result<Value, Error> {
    let mut size = Size::default();
    size.add(&value, 0)?;
    state.consume_fuel(size.items / 4)?;
    Ok(value)
}

#[derive(Default)]
struct Size {
    items: u64,
    bytes: usize,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.bytes += BYTES_PER_ITEM + value.as_str().map_or(0, str::len);
        check_kept(self.bytes).and(check_depth(depth))?;
        let Some(object) = value.as_object().filter(|object| object.downcast_ref::<RequestValue>().is_none()) else {
            return Ok(());
        };
        let mut add = |item: Value| self.add(&item, depth + 1);
        if let Some(generator) = object.downcast_ref::<Generator>() {
            generator.peek().into_iter().try_for_each(add)
        } else if let Some(method) = object.downcast_ref::<Method>() {
            add(method.receiver.clone())
        } else if value.kind() == ValueKind::Map {
            object.try_iter_pairs().into_iter().flatten().try_for_each(|(key, item)| add(key).and_then(|()| add(item)))
        } else {
            object.try_iter().into_iter().flatten().try_for_each(add)
        }
    }
}
