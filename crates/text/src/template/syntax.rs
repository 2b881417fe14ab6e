//! Respells what Jinja2 reads and minijinja does not, or reads otherwise.

use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// A token, and where it is in the source.
type Placed<'a> = (Token<'a>, Range<usize>);
type Edit = (Range<usize>, String);

pub fn config() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub fn respell(source: &str) -> Result<String, Error> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // The parser reports a token that cannot be read.
    let tokens: Vec<Placed> = tokenize(&source, false, config()?)
        .map_while(Result::ok)
        .map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
        .collect();
    let mut edits: Vec<Edit> = tokens.array_windows().filter_map(|near| respelt_token(&source, near)).collect();
    let tags = tokens.split_inclusive(|(token, _)| matches!(token, Token::VariableEnd | Token::BlockEnd));
    edits.extend(tags.filter_map(brackets_around_tuple).flatten());
    edits.extend(tokens.iter().filter_map(|token| line_break_after_raw(&source, token)));
    edits.sort_by_key(|(place, _)| (place.start, place.end));
    let mut respelt = String::new();
    let mut done = 0;
    for (place, spelling) in edits {
        respelt.extend([&source[done..place.start], &spelling]);
        done = place.end;
    }
    Ok(respelt + &source[done..])
}

fn respelt_token(source: &str, [(before, _), (token, place), (after, _)]: &[Placed; 3]) -> Option<Edit> {
    let spelling = match (before, token, after) {
        // It only marks the assistant's text for training.
        (Token::BlockStart, Token::Ident("generation"), _) => "with".into(),
        (Token::BlockStart, Token::Ident("endgeneration"), _) => "endwith".into(),
        // As in `{% if ready: %}`.
        (_, Token::Colon, Token::BlockEnd) => " ".into(),
        (Token::VariableStart | Token::Assign | Token::ParenOpen | Token::Comma | Token::Plus, Token::Plus, _) => {
            " ".into()
        }
        (_, Token::String(_), _) => with_plain_escapes(&source[place.clone()]),
        _ => return None,
    };
    Some((place.clone(), spelling))
}

/// Jinja2 keeps the line break after `{% raw %}`, and minijinja drops one.
fn line_break_after_raw(source: &str, (token, place): &Placed) -> Option<Edit> {
    let before_name = source[..place.start].strip_suffix("%}\n")?.trim_end().strip_suffix("raw")?;
    let is_raw = before_name.trim_end().trim_end_matches(['-', '+']).ends_with("{%");
    (is_raw && matches!(token, Token::TemplateData(_))).then(|| (place.start..place.start, "\n".into()))
}

/// For `{{ a, b }}` and `{% for x in a, b %}`.
fn brackets_around_tuple(tag: &[Placed]) -> Option<[Edit; 2]> {
    let is_loop = tag.iter().take(3).any(|(token, _)| matches!(token, Token::Ident("for")));
    let starts = |token: &Token| {
        if is_loop { matches!(token, Token::Ident("in")) } else { matches!(token, Token::VariableStart) }
    };
    let first = tag.iter().position(|(token, _)| starts(token))? + 1;
    let mut depth = 0;
    let mut is_tuple = false;
    let (_, end) = tag[first..].iter().find(|(token, _)| {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            Token::Comma => is_tuple |= depth == 0,
            Token::Ident("if" | "recursive") => return is_loop && depth == 0,
            _ => {}
        }
        matches!(token, Token::VariableEnd | Token::BlockEnd)
    })?;
    let start = tag[first].1.start;
    is_tuple.then(|| [(start..start, "(".into()), (end.start..end.start, ")".into())])
}

/// A string literal without the escapes in which Python differs from JSON.
fn with_plain_escapes(literal: &str) -> String {
    let mut plain = String::new();
    let mut rest = literal;
    while let Some((before, escape)) = rest.split_once('\\') {
        plain.push_str(before);
        let (letter, after) = escape.split_at(escape.ceil_char_boundary(1));
        let code = after.get(..8).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
        rest = after;
        match (letter, code) {
            ("U", Some(code)) => {
                code.encode_utf16(&mut [0; 2]).iter().for_each(|unit| plain.push_str(&format!("\\u{unit:04x}")));
                rest = &after[8..];
            }
            ("a", _) => plain.push('\x07'),
            ("v", _) => plain.push('\x0b'),
            ("/", _) => plain.push_str("\\\\/"),
            ("\n", _) => {}
            _ => plain.extend(["\\", letter]),
        }
    }
    plain + rest
}
