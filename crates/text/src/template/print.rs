//! Values as text, as Python's `str` and `repr` give them.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Error, Output, State, Value};

use super::limits;
use super::objects::{Method, View};
use crate::control::SENTINELS;

pub fn emit(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    let text =
        if matches!(state.auto_escape(), AutoEscape::None) { str_of(state, value)? } else { escaped(state, value)? };
    Ok(output.write_str(&text)?)
}

pub fn str_of<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.as_str().unwrap_or_default().into()),
        _ => repr_of(state, value).map(Cow::from),
    }
}

pub fn repr_of(state: &State, value: &Value) -> Result<String, Error> {
    let mut text = String::new();
    write_repr(&mut text, value, 0)?;
    limits::charge_text(state, text.len()).map(|()| text)
}

/// For HTML, unless the value is marked as safe.
pub fn escaped<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    let text = str_of(state, value)?;
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let entities = entities.into_iter().filter(|_| !value.is_safe());
    Ok(entities.fold(text, |text, (letter, entity)| text.replace(letter, entity).into()))
}

fn write_repr(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    limits::check_text(out.len()).and(limits::check_depth(depth))?;
    let view = value.downcast_object_ref::<View>().map(|view| format!("{}([", view.name));
    let (open, close) = match (value.kind(), &view) {
        (_, Some(open)) => (open.as_str(), "])"),
        (ValueKind::Map, _) => ("{", "}"),
        (ValueKind::Seq, _) if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        (ValueKind::Seq | ValueKind::Iterable, _) => ("[", "]"),
        _ => {
            write_plain_repr(out, value);
            return Ok(());
        }
    };
    out.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        write_repr(out, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            write_repr(out, &value.get_item(&item)?, depth + 1)?;
        }
    }
    out.push_str(close);
    Ok(())
}

fn write_plain_repr(out: &mut String, value: &Value) {
    match (value.as_str(), float_in(value), value.downcast_object_ref::<Method>()) {
        (Some(text), ..) => write_quoted(out, text),
        (_, Some(float), _) => out.push_str(&float_text(float)),
        // Python adds an address, which differs from run to run.
        (.., Some(method)) => _ = write!(out, "<built-in method {}>", method.name),
        _ if value.is_undefined() => out.push_str("Undefined"),
        _ if value.as_object().is_some() => out.push_str("<object>"),
        _ => _ = write!(out, "{value:?}"),
    }
}

fn write_quoted(out: &mut String, text: &str) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for letter in text.chars() {
        _ = match u32::from(letter) {
            _ if letter == quote || matches!(letter, '\\' | '\n' | '\r' | '\t') => {
                write!(out, "{}", letter.escape_default())
            }
            // Sentinels must reach the tokenizer as they are.
            _ if is_printable(letter) || SENTINELS.contains(&letter) => out.write_char(letter),
            code @ ..0x100 => write!(out, "\\x{code:02x}"),
            code @ ..0x10000 => write!(out, "\\u{code:04x}"),
            code => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
}

/// Rust escapes the same characters as Python, and accents too unless a letter comes before them.
pub fn is_printable(letter: char) -> bool {
    if letter.is_ascii() { !letter.is_ascii_control() } else { format!("a{letter}").escape_debug().count() == 2 }
}

pub fn float_in(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?
}

/// Python switches to an exponent at the same sizes as Rust's `Debug`, but signs and pads it.
pub fn float_text(float: f64) -> String {
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
