//! The methods of Python's `str`. Positions count characters.

use minijinja::value::{Kwargs, Tuple};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::{self, bind, given, integer_or, invalid, size_or};
use super::print::is_printable;
use super::{format, limits};

#[rustfmt::skip]
pub const METHODS: [&str; 45] = [
    "capitalize", "casefold", "center", "count", "encode", "endswith", "expandtabs", "find", "format", "format_map",
    "index", "isalnum", "isalpha", "isascii", "isdecimal", "isdigit", "isidentifier", "islower", "isnumeric",
    "isprintable", "isspace", "istitle", "isupper", "join", "ljust", "lower", "lstrip", "partition", "removeprefix",
    "removesuffix", "replace", "rfind", "rindex", "rjust", "rpartition", "rsplit", "rstrip", "split", "splitlines",
    "startswith", "strip", "swapcase", "title", "upper", "zfill",
];

pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let text = arguments::text(value)?;
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => strip(state, text, name, &bind(arguments, ["chars"])?[0])?.into(),
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            let separator = given(&separator).map(arguments::text).transpose()?;
            let most = integer_or(&most, -1)?.try_into().unwrap_or(usize::MAX);
            split(text, separator, most, name == "rsplit")?.into_iter().collect()
        }
        "splitlines" => lines(text, bind(arguments, ["keepends"])?[0].is_true())?.into_iter().collect(),
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            let separator = arguments::text(&separator)?;
            let around = |(before, after)| [before, separator, after];
            let parts = match name {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(arguments, ["affix"])?;
            let affix = arguments::text(&affix)?;
            let rest = if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            rest.unwrap_or(text).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, name, arguments)?,
        "ljust" | "rjust" | "center" => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            pad(text, name, size_or(&width, 0)?, fill.as_str().unwrap_or(" "))?.into()
        }
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            let width = size_or(&bind(arguments, ["width"])?[0], 0)?.saturating_sub(sign.len());
            (sign.to_owned() + &pad(digits, "rjust", width, "0")?).into()
        }
        "expandtabs" => expand_tabs(text, size_or(&bind(arguments, ["tabsize"])?[0], 8)?)?.into(),
        "format" => format::braces(state, text, arguments)?.into(),
        "format_map" => {
            let pairs = limits::pairs(state, &bind(arguments, ["mapping"])?[0])?;
            let named: Kwargs = pairs.iter().filter_map(|(key, value)| Some((key.as_str()?, value.clone()))).collect();
            format::braces(state, text, &[named.into()])?.into()
        }
        "join" => {
            let items = limits::items(state, &bind(arguments, ["iterable"])?[0])?;
            join(&items.iter().map(arguments::text).collect::<Result<Vec<_>, _>>()?, text)?.into()
        }
        "encode" => Value::from_bytes(text.into()),
        "title" => title(text).into(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "swapcase" => text.chars().map(|letter| in_case(letter, letter.is_lowercase())).collect::<String>().into(),
        "istitle" => (text.contains(is_cased) && title(text) == text).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isprintable" => text.chars().all(is_printable).into(),
        "isdecimal" => pycompat::unknown_method_callback(state, value, "isdigit", arguments)?,
        "isidentifier" => {
            let starts_well = text.starts_with(|letter: char| !letter.is_numeric());
            (starts_well && text.chars().all(is_word_letter)).into()
        }
        _ => pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}

pub fn is_word_letter(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

pub fn join(parts: &[impl AsRef<str>], separator: &str) -> Result<String, Error> {
    let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
    limits::check_text(parts.iter().map(|part| part.len() + separator.len()).sum())?;
    Ok(parts.join(separator))
}

pub fn strip<'a>(state: &State, text: &'a str, method: &str, letters: &Value) -> Result<&'a str, Error> {
    let letters = given(letters).map(arguments::text).transpose()?;
    limits::charge_text(state, letters.map_or(0, |letters| letters.len() / 16 * text.len()))?;
    let is_stripped = |letter| letters.map_or_else(|| is_space(letter), |letters| letters.contains(letter));
    Ok(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

/// Without a separator, runs of white space separate, and no part is empty.
pub fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let cut = |rest: &'a str| match (separator, from_end) {
        (Some(separator), false) => rest.split_once(separator),
        (Some(separator), true) => rest.rsplit_once(separator).map(|(rest, part)| (part, rest)),
        (None, false) => rest.split_once(is_space),
        (None, true) => rest.rsplit_once(is_space).map(|(rest, part)| (part, rest)),
    };
    let tidy = |rest: &'a str| match (separator, from_end) {
        (Some(_), _) => rest,
        (None, false) => rest.trim_start_matches(is_space),
        (None, true) => rest.trim_end_matches(is_space),
    };
    if separator == Some("") {
        return Err(invalid("the separator is empty"));
    }
    let mut parts = Vec::new();
    let mut rest = tidy(text);
    while let Some((part, after)) = cut(rest).filter(|_| parts.len() < most) {
        limits::check_items(parts.len())?;
        parts.push(part);
        rest = tidy(after);
    }
    parts.extend((separator.is_some() || !rest.is_empty()).then_some(rest));
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

pub fn lines(text: &str, keep_ends: bool) -> Result<Vec<&str>, Error> {
    let is_break = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find(is_break).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        limits::check_items(lines.len())?;
        lines.push(&rest[..if keep_ends { next } else { end }]);
        rest = &rest[next..];
    }
    Ok(lines)
}

/// The methods that look for something between two positions.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let offset = |position: &Value, default| {
        let Some(position) = given(position).map(|position| integer_or(position, 0)).transpose()? else {
            return Ok::<_, Error>(default);
        };
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        Ok(match usize::try_from(position) {
            Ok(index) => offsets.nth(index).unwrap_or(text.len()),
            Err(_) => offsets.nth_back(position.unsigned_abs() as usize - 1).unwrap_or(0),
        })
    };
    let start = offset(&start, 0)?;
    let part = text.get(start..offset(&end, text.len())?).unwrap_or_default();
    if method.ends_with("with") {
        let affixes = if wanted.as_str().is_some() { vec![wanted] } else { wanted.try_iter()?.collect() };
        let has = |affix| if method == "startswith" { part.starts_with(affix) } else { part.ends_with(affix) };
        return Ok(affixes.iter().filter_map(Value::as_str).any(has).into());
    }
    let wanted = arguments::text(&wanted)?;
    let found = match method {
        "count" => return Ok(part.matches(wanted).count().into()),
        "find" | "index" => part.find(wanted),
        _ => part.rfind(wanted),
    };
    match found {
        Some(offset) => Ok(text[..start + offset].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("the substring is not found")),
    }
}

pub fn pad(text: &str, method: &str, width: usize, fill: &str) -> Result<String, Error> {
    limits::check_text(width.saturating_mul(fill.len()))?;
    let missing = width.saturating_sub(text.chars().count());
    let left = match method {
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

fn expand_tabs(text: &str, size: usize) -> Result<String, Error> {
    limits::check_text(text.matches('\t').count().saturating_mul(size))?;
    let mut expanded = String::new();
    let mut column = 0_usize;
    for letter in text.chars() {
        let (shown, count) =
            if letter == '\t' { (' ', column.checked_rem(size).map_or(0, |used| size - used)) } else { (letter, 1) };
        expanded.extend(std::iter::repeat_n(shown, count));
        column = if matches!(letter, '\n' | '\r') { 0 } else { column + count };
    }
    Ok(expanded)
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

fn in_case(letter: char, upper: bool) -> String {
    if upper { letter.to_uppercase().collect() } else { letter.to_lowercase().collect() }
}

/// Unlike the filter, it starts a word after anything that is no letter.
fn title(text: &str) -> String {
    let before = std::iter::once(' ').chain(text.chars());
    text.chars().zip(before).map(|(letter, before)| in_case(letter, !is_cased(before))).collect()
}

/// A number of spaces, or the text itself.
pub fn indentation(width: &Value) -> Result<String, Error> {
    width.as_str().map_or_else(|| pad("", "ljust", size_or(width, 4)?, " "), |text| Ok(text.into()))
}
