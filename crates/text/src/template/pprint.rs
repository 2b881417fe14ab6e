//! Python's `pprint`: sorted keys, and a line for each item of what is too wide. Long strings stay whole.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::print::repr_of;
use super::{limits, objects};

const WIDTH: usize = 80;

pub fn pretty(state: &State, value: &Value) -> Result<String, Error> {
    let mut text = String::new();
    write(state, &mut text, &sorted(state, value, 0)?, 0, 0).map(|()| text)
}

fn is_list(value: &Value) -> bool {
    value.kind() == ValueKind::Seq && !value.is_tuple()
}

fn sorted(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    limits::check_depth(depth)?;
    if is_list(value) {
        return limits::items(state, value)?.iter().map(|item| sorted(state, item, depth + 1)).collect();
    }
    if !objects::is_dict(value) {
        return Ok(value.clone());
    }
    let mut pairs = limits::pairs(state, value)?;
    pairs.sort_by(|left, right| left.0.cmp(&right.0));
    let pairs = pairs.into_iter().map(|(key, item)| Ok((key, sorted(state, &item, depth + 1)?)));
    Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
}

/// `column` is where the value starts, and `after` the number of brackets and commas that follow it on its line.
fn write(state: &State, text: &mut String, value: &Value, column: usize, after: usize) -> Result<(), Error> {
    let is_dict = objects::is_dict(value);
    let line = repr_of(state, value)?;
    if column + line.chars().count() + after <= WIDTH || !(is_dict || is_list(value)) {
        text.push_str(&line);
        return limits::check_text(text.len());
    }
    text.push(if is_dict { '{' } else { '[' });
    let items = limits::items(state, value)?;
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            text.extend([",\n", &" ".repeat(column + 1)]);
        }
        let key = if is_dict { repr_of(state, item)? + ": " } else { String::new() };
        let item = if is_dict { value.get_item(item)? } else { item.clone() };
        let after = if index + 1 == items.len() { after + 1 } else { 1 };
        text.push_str(&key);
        write(state, text, &item, column + 1 + key.chars().count(), after)?;
    }
    text.push(if is_dict { '}' } else { ']' });
    Ok(())
}
