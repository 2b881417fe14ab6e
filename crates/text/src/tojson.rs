//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escapes.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::{Number, Value};

use crate::control::MARKS;

struct Style {
    ensure_ascii: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

pub fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let indent: Option<usize> = options.get::<Option<u8>>("indent")?.map(usize::from);
    let default_separators = || vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(default_separators);
    let [item_separator, key_separator] =
        separators.try_into().map_err(|_| invalid("tojson takes two separators".into()))?;
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);

    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut text = String::new();
    Style { ensure_ascii, indent, item_separator, key_separator }.write(&mut text, &json, 0);
    Ok(text)
}

/// What `value | tojson` gives.
pub fn dumps(value: &Value) -> String {
    let mut text = String::new();
    let style = Style { ensure_ascii: false, indent: None, item_separator: ", ".into(), key_separator: ": ".into() };
    style.write(&mut text, value, 0);
    text
}

impl Style {
    fn write(&self, out: &mut String, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.write_all(out, ['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(fields) => {
                self.write_all(out, ['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth)
            }
            Value::String(text) => self.write_string(out, text),
            Value::Number(number) => out.push_str(&python_number(number)),
            Value::Null | Value::Bool(_) => out.push_str(&value.to_string()),
        }
    }

    fn write_all<'a>(
        &self,
        out: &mut String,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
    ) {
        let is_empty = entries.len() == 0;
        out.push(open);
        for (index, (key, value)) in entries.enumerate() {
            out.push_str(if index > 0 { &self.item_separator } else { "" });
            self.new_line(out, depth + 1);
            if let Some(key) = key {
                self.write_string(out, key);
                out.push_str(&self.key_separator);
            }
            self.write(out, value, depth + 1);
        }
        if !is_empty {
            self.new_line(out, depth);
        }
        out.push(close);
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) {
        for letter in Value::from(text).to_string().chars() {
            // Marks must reach the tokenizer as they are.
            if self.ensure_ascii && letter > '~' && !MARKS.contains(&letter) {
                letter.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else {
                out.push(letter);
            }
        }
    }
}

/// Python switches to an exponent at the same sizes as Rust's `Debug`, but signs and pads it.
fn python_number(number: &Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
