//! `pattern % values` and `pattern.format(…)`. minijinja formats each field, once its value is Python's text.

use minijinja::formatting::{FormatStyle, format};
use minijinja::{Error, State, Value};

use super::arguments::{self, invalid};
use super::limits;
use super::print::{repr_of, str_of};

pub fn percent(state: &State, pattern: &str, values: &[Value]) -> Result<String, Error> {
    let mut unused = values.iter();
    let mut next = || unused.next().cloned().ok_or_else(|| invalid("the format string has more fields than values"));
    let mut text = String::new();
    let mut rest = pattern;
    while let Some((before, field)) = rest.split_once('%') {
        text.push_str(before);
        let keyed = field.strip_prefix('(').and_then(|field| field.split_once(')'));
        let field = keyed.map_or(field, |(_, field)| field);
        let end = field.find(|letter: char| letter.is_ascii_alphabetic() || letter == '%');
        let end = end.ok_or_else(|| invalid("the format string ends inside a field"))?;
        let mut options = field[..end].to_owned();
        let kind = &field[end..=end];
        rest = &field[end + 1..];
        if kind == "%" {
            text.push('%');
            continue;
        }
        while options.contains('*') {
            options = options.replacen('*', &arguments::integer_or(&next()?, 0)?.to_string(), 1);
        }
        let value = match keyed {
            Some((key, _)) => values.first().unwrap_or(&Value::UNDEFINED).get_attr(key)?,
            None => next()?,
        };
        let (kind, value) = match kind {
            "s" => ("s", str_of(state, &value)?.into()),
            "r" => ("s", repr_of(state, &value)?.into()),
            "d" | "i" | "u" if !value.is_integer() => {
                ("d", arguments::float(state, &value).map_or(value, |float| (float as i128).into()))
            }
            "i" | "u" => ("d", value),
            _ => (kind, value),
        };
        push_field(state, &mut text, FormatStyle::Printf, &format!("%{options}{kind}"), value)?;
    }
    Ok(text + rest)
}

pub fn braces(state: &State, pattern: &str, arguments: &[Value]) -> Result<String, Error> {
    let (positional, named) = arguments::split(arguments)?;
    let mut unnamed = 0..;
    let mut find = |path: &str| {
        let mut steps = path.split(['.', '[']).map(|step| step.trim_end_matches(']'));
        let first = steps.next().unwrap_or_default();
        let root = match if first.is_empty() { unnamed.next() } else { first.parse::<usize>().ok() } {
            Some(index) => positional.get(index).cloned(),
            None => named.peek(first).ok(),
        };
        let root = root.ok_or_else(|| invalid(format!("the format string has no value for {{{path}}}")))?;
        steps.try_fold(root, |value, step| value.get_item(&step.parse::<i64>().map_or(step.into(), Value::from)))
    };
    let unmatched = || invalid("the format string has a single brace");
    let mut text = String::new();
    let mut rest = pattern;
    while let Some(start) = rest.find(['{', '}']) {
        let (brace, after) = rest[start..].split_at(1);
        text.push_str(&rest[..start]);
        if let Some(after) = after.strip_prefix(brace) {
            text.push_str(brace);
            rest = after;
            continue;
        }
        let mut depth = 1;
        let end = after.find(|letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            depth == 0
        });
        let end = end.filter(|_| brace == "{").ok_or_else(unmatched)?;
        rest = &after[end + 1..];
        let (path, mut inner) = after[..end].split_once(':').unwrap_or((&after[..end], ""));
        let (path, conversion) = path.split_once('!').unwrap_or((path, ""));
        let value = find(path)?;
        // As in `{:>{width}}`.
        let mut options = String::new();
        while let Some((before, nested)) = inner.split_once('{') {
            let path;
            (path, inner) = nested.split_once('}').ok_or_else(unmatched)?;
            options.extend([before, &str_of(state, &find(path)?)?]);
            limits::check_text(options.len())?;
        }
        options.push_str(inner);
        if let Some(options) = options.strip_suffix('%') {
            let percentage =
                arguments::float(state, &value).ok_or_else(|| invalid("a percentage must be a number"))? * 100.0;
            push_field(state, &mut text, FormatStyle::StrFormat, &format!("{{:{options}f}}%"), percentage.into())?;
            continue;
        }
        let value = match conversion {
            "r" => repr_of(state, &value)?.into(),
            "" if value.is_number() && !options.is_empty() => value,
            _ => str_of(state, &value)?.into(),
        };
        push_field(state, &mut text, FormatStyle::StrFormat, &format!("{{:{options}}}"), value)?;
    }
    Ok(text + rest)
}

fn push_field(state: &State, text: &mut String, style: FormatStyle, field: &str, value: Value) -> Result<(), Error> {
    state.consume_fuel(4)?;
    let sizes = field.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    limits::check_text(sizes.max().unwrap_or(0))?;
    let value = if value.as_object().is_some() { str_of(state, &value)?.into() } else { value };
    match value.as_str().filter(|letters| !letters.is_ascii()) {
        // minijinja measures a field in bytes, so it lays out one blank for each letter.
        Some(letters) => {
            let blanks = format(style, field, &["\0".repeat(letters.chars().count()).into()])?;
            let mut letters = letters.chars();
            text.extend(blanks.chars().filter_map(|blank| if blank == '\0' { letters.next() } else { Some(blank) }));
        }
        None => text.push_str(&format(style, field, &[value])?),
    }
    limits::check_text(text.len())
}
