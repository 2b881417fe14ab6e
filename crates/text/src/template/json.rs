//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escapes.

use std::fmt::Write;

use minijinja::value::{Serde, ValueKind};
use minijinja::{Error, State, Value};

use super::arguments::{bind, given, invalid, text};
use super::limits;
use super::objects::Method;
use super::print::{float_in, float_text};
use super::strings::indentation;
use crate::control::SENTINELS;

pub fn tojson(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = given(&indent).map(indentation).transpose()?;
    let [item_separator, key_separator] = match given(&separators) {
        Some(pair) => [pair.get_item_by_index(0)?, pair.get_item_by_index(1)?],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(Value::from),
    };
    let style = Json {
        ensure_ascii: ensure_ascii.is_true(),
        indent: indent.as_deref(),
        separators: [text(&item_separator)?, text(&key_separator)?],
        sort_keys: sort_keys.is_true(),
        is_limited: true,
    };
    let mut json = String::new();
    style.write(&mut json, value, 0)?;
    limits::charge_text(state, json.len()).map(|()| json.into())
}

/// What `value | tojson` gives.
pub fn dumps(value: &serde_json::Value) -> String {
    let style =
        Json { ensure_ascii: false, indent: None, separators: [", ", ": "], sort_keys: false, is_limited: false };
    let mut json = String::new();
    style.write(&mut json, &Serde(value).into(), 0).expect("JSON can be written as JSON");
    json
}

/// The options of `json.dumps`.
struct Json<'a> {
    ensure_ascii: bool,
    indent: Option<&'a str>,
    separators: [&'a str; 2],
    sort_keys: bool,
    is_limited: bool,
}

impl Json<'_> {
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        // A template that asks for `schema.items` means the key, though Jinja2 gives it the method and fails here.
        if let Some(method) = value.downcast_object_ref::<Method>() {
            return self.write(out, &method.receiver.get_attr(&method.name)?, depth);
        }
        match value.kind() {
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => return self.write_all(out, value, depth),
            ValueKind::String => self.write_string(out, value.as_str().unwrap_or_default()),
            ValueKind::None | ValueKind::Undefined => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&match float_in(value) {
                Some(float) => float_text(float).replace("inf", "Infinity").replace("nan", "NaN"),
                None => value.to_string(),
            }),
            kind => return Err(invalid(format!("a value of the kind {kind} cannot be written as JSON"))),
        }
        Ok(())
    }

    fn write_all(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = value.try_iter()?;
        if is_map && self.sort_keys {
            let mut keys: Vec<Value> = items.collect();
            keys.sort();
            items = Value::from(keys).try_iter()?;
        }
        out.push(if is_map { '{' } else { '[' });
        let start = out.len();
        for item in items {
            out.push_str(if out.len() > start { self.separators[0] } else { "" });
            self.new_line(out, depth + 1)?;
            if is_map {
                self.write_key(out, &item, depth + 1)?;
                self.write(out, &value.get_item(&item)?, depth + 1)?;
            } else {
                self.write(out, &item, depth + 1)?;
            }
        }
        if out.len() > start {
            self.new_line(out, depth)?;
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_key(&self, out: &mut String, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if key.kind() == ValueKind::String { "" } else { "\"" };
        out.push_str(quote);
        self.write(out, key, depth)?;
        out.extend([quote, self.separators[1]]);
        Ok(())
    }

    /// It comes before every item, so the limits are checked here.
    fn new_line(&self, out: &mut String, depth: usize) -> Result<(), Error> {
        if self.is_limited {
            limits::check_text(out.len() + self.indent.map_or(0, str::len) * depth).and(limits::check_depth(depth))?;
        }
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent, depth));
        }
        Ok(())
    }

    fn write_string(&self, out: &mut String, text: &str) {
        let quoted = serde_json::to_string(text).unwrap_or_default();
        if !self.ensure_ascii {
            return out.push_str(&quoted);
        }
        for letter in quoted.chars() {
            // Sentinels must reach the tokenizer as they are.
            if letter > '~' && !SENTINELS.contains(&letter) {
                letter.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else {
                out.push(letter);
            }
        }
    }
}
