//! Jinja2's filters on text, where minijinja has none or another.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::filters as contrib;

use super::arguments::{self, add_filter, bind, size_or};
use super::filters::by_name;
use super::print::{escaped, str_of};
use super::strings::{self, is_word_letter};
use super::{format, limits, pprint};

type TextFilter = fn(&State, &str, &[Value]) -> Result<String, Error>;

pub fn add_to(environment: &mut Environment<'static>) {
    let filters: [(&str, TextFilter); 10] = [
        ("string", |_, text, _| Ok(text.into())),
        ("upper", |_, text, _| Ok(text.to_uppercase())),
        ("lower", |_, text, _| Ok(text.to_lowercase())),
        ("trim", |state, text, arguments| {
            Ok(strings::strip(state, text, "strip", &bind(arguments, ["chars"])?[0])?.into())
        }),
        ("center", |_, text, arguments| {
            strings::pad(text, "center", size_or(&bind(arguments, ["width"])?[0], 80)?, " ")
        }),
        ("replace", replace),
        ("format", format),
        ("indent", indent),
        ("wordwrap", wordwrap),
        ("striptags", |_, text, _| Ok(contrib::striptags(text.into()))),
    ];
    for (name, filter) in filters {
        add_filter(environment, name, move |state, value, arguments| {
            let text = filter(state, &str_of(state, value)?, arguments)?;
            let stays_safe = value.is_safe() && !matches!(name, "replace" | "wordwrap" | "striptags");
            Ok(if stays_safe { Value::from_safe_string(text) } else { text.into() })
        });
    }
    let escape = |state: &State, value: &Value| Ok::<_, Error>(Value::from_safe_string(escaped(state, value)?.into()));
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment
        .add_filter("forceescape", move |state: &State, value: &Value| escape(state, &str_of(state, value)?.into()));
    add_filter(environment, "safe", |state, value, _| Ok(Value::from_safe_string(str_of(state, value)?.into())));
    add_filter(environment, "wordcount", |state, value, _| {
        Ok(str_of(state, value)?.split(|letter| !is_word_letter(letter)).filter(|word| !word.is_empty()).count().into())
    });
    add_filter(environment, "pprint", |state, value, _| pprint::pretty(state, value).map(Value::from));
    add_filter(environment, "urlencode", urlencode);
    add_filter(environment, "xmlattr", xmlattr);
    environment.add_filter("filesizeformat", contrib::filesizeformat);
    let truncate = Value::from_function(contrib::truncate);
    add_filter(environment, "truncate", by_name(truncate, ["length", "killwords", "end", "leeway"]));
}

fn replace(state: &State, text: &str, arguments: &[Value]) -> Result<String, Error> {
    let [old, new, most] = bind(arguments, ["old", "new", "count"])?;
    let old = str_of(state, &old)?;
    let new = str_of(state, &new)?;
    let most = arguments::integer_or(&most, -1)?.try_into().unwrap_or(usize::MAX);
    limits::check_text(text.matches(&*old).take(most).count().saturating_mul(new.len()))?;
    Ok(text.replacen(&*old, &new, most))
}

fn format(state: &State, pattern: &str, arguments: &[Value]) -> Result<String, Error> {
    // Named arguments come as one mapping, which is what `%(name)s` reads.
    format::percent(state, pattern, arguments)
}

fn indent(_: &State, text: &str, arguments: &[Value]) -> Result<String, Error> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let indentation = strings::indentation(&width)?;
    let text = format!("{text}\n");
    let mut indented = String::new();
    for (index, line) in strings::lines(&text, false)?.into_iter().enumerate() {
        let indents = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        indented.extend([if index == 0 { "" } else { "\n" }, if indents { &indentation } else { "" }, line]);
        limits::check_text(indented.len())?;
    }
    Ok(indented)
}

fn wordwrap(state: &State, text: &str, arguments: &[Value]) -> Result<String, Error> {
    let [width, cuts_words, separator, at_hyphens] =
        bind(arguments, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let is_on = |option: &Value| option.is_undefined() || option.is_true();
    let width = size_or(&width, 79)?.max(1);
    state.consume_fuel(text.len() as u64)?;
    let mut lines = Vec::new();
    for paragraph in strings::lines(text, false)? {
        let letters: Vec<char> = paragraph.chars().collect();
        let wrapped = wrap(&letters, width, is_on(&cuts_words), is_on(&at_hyphens));
        lines.extend(if wrapped.is_empty() { vec![String::new()] } else { wrapped });
    }
    strings::join(&lines, separator.as_str().unwrap_or("\n"))
}

fn wrap(letters: &[char], width: usize, cuts_words: bool, at_hyphens: bool) -> Vec<String> {
    let is_blank = |index: usize| letters[index].is_ascii_whitespace();
    let is_word = |part: Option<&[char]>| part.is_some_and(|part| part.iter().all(|letter| letter.is_alphabetic()));
    let after_hyphen = |index: usize| {
        index > 2
            && letters[index - 1] == '-'
            && is_word(letters.get(index - 3..index - 1))
            && is_word(letters.get(index..index + 2))
    };
    let may_end = |&index: &usize| {
        index == letters.len() || is_blank(index) != is_blank(index - 1) || (at_hyphens && after_hyphen(index))
    };
    let ends: Vec<usize> = (1..=letters.len()).filter(may_end).collect();
    let mut lines = Vec::new();
    let mut start = 0;
    while start < letters.len() {
        let full = start.saturating_add(width);
        let fitting = ends.partition_point(|&end| end <= full);
        let last_end = ends[..fitting].last().map_or(start, |&end| end.max(start));
        let end = match ends.get(fitting) {
            Some(next) if next - last_end > width && cuts_words => full,
            Some(&next) if last_end == start => next,
            _ => last_end,
        };
        let line: String = letters[start..end].iter().collect();
        lines.extend(Some(line.trim_ascii_end().to_owned()).filter(|line| !line.is_empty()));
        start = (end..letters.len()).find(|&index| !is_blank(index)).unwrap_or(letters.len());
    }
    lines
}

fn urlencode(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    let quote = |value: &Value, in_query: bool| {
        let mut quoted = String::new();
        for byte in str_of(state, value)?.bytes() {
            match byte {
                b' ' if in_query => quoted.push('+'),
                b'/' if !in_query => quoted.push('/'),
                _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => quoted.push(byte.into()),
                _ => _ = write!(quoted, "%{byte:02X}"),
            }
        }
        limits::charge_text(state, quoted.len()).map(|()| quoted)
    };
    let pairs = match value.kind() {
        ValueKind::Map => limits::tuples(state, value)?,
        ValueKind::Seq | ValueKind::Iterable => limits::items(state, value)?,
        _ => return quote(value, false).map(Value::from),
    };
    let part = |pair: &Value, index| quote(&pair.get_item_by_index(index)?, true);
    let fields = pairs.iter().map(|pair| Ok(format!("{}={}", part(pair, 0)?, part(pair, 1)?)));
    strings::join(&fields.collect::<Result<Vec<_>, Error>>()?, "&").map(Value::from)
}

fn xmlattr(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [leading_space] = bind(arguments, ["autospace"])?;
    let mut text = String::new();
    for (key, value) in limits::pairs(state, value)?.iter().filter(|(_, value)| arguments::given(value).is_some()) {
        write!(text, " {}=\"{}\"", escaped(state, key)?, escaped(state, value)?)?;
        limits::check_text(text.len())?;
    }
    Ok(if leading_space.is_undefined() || leading_space.is_true() { &text } else { text.trim_start() }.into())
}
