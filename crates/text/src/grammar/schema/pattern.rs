//! Reads a `pattern`. Its dialect is JavaScript's, or Rust's where pydantic wrote it.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::size::Work;

/// `regex_syntax` has no look-arounds, so each is read as a group whose name starts with this.
const LOOK_AROUNDS: [(&str, &str); 4] =
    [("?=", "ahead"), ("?!", "not_ahead"), ("?<=", "behind"), ("?<!", "not_behind")];
/// A class such as `\p{L}` has hundreds of ranges, as has a wide range once its case is ignored.
const UNICODE_CLASS_STEPS: usize = 2000;

/// JavaScript's `.` takes no kind of line break.
const DOT: &str = r"[^\n\r\u2028\u2029]";
/// JavaScript, Python and Rust disagree on whether a few characters are white space. Those count as neither.
const SPACE: &str = r"[\s--\x85]";
const NOT_SPACE: &str = r"[^\s\x1c-\x1f\ufeff]";

pub struct Pattern {
    pub tree: Hir,
    /// `None` if llguidance cannot take it as it is.
    pub plain: Option<String>,
}

pub struct LookAround<'a> {
    pub body: &'a Hir,
    pub is_ahead: bool,
    pub is_negated: bool,
}

impl<'a> LookAround<'a> {
    pub fn of(tree: &'a Hir) -> Option<Self> {
        let HirKind::Capture(group) = tree.kind() else { return None };
        let name = group.name.as_deref()?;
        Some(Self { body: &group.sub, is_ahead: name.contains("ahead"), is_negated: name.starts_with("not") })
    }
}

impl Pattern {
    /// The patterns that a string must match, or, with `true`, must not. Each look-ahead at the start and look-behind
    /// at the end is one of its own, since a single automaton for all would have the product of their states.
    pub fn parse(text: &str, work: &mut Work) -> Result<Vec<(Self, bool)>, String> {
        let folded = if text.contains("(?i") { text.matches('-').count() } else { 0 };
        let large_classes = folded + text.matches(r"\p").count() + text.matches(r"\P").count();
        work.spend(64 + 8 * text.len() + UNICODE_CLASS_STEPS * large_classes)?;
        let text = regex_to_lark(&respell(text), "dw");
        let tree = regex_syntax::parse(&text).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            error => error.to_string(),
        })?;
        let mut parts = if let HirKind::Concat(parts) = tree.kind() { parts.clone() } else { Vec::new() };
        let start = Hir::look(Look::Start);
        let end = Hir::look(Look::End);
        let mut patterns = Vec::new();
        let new = |parts: Vec<Hir>| {
            let tree = Hir::concat(parts);
            Self { plain: is_plain(&tree, true, true).then(|| tree.to_string()), tree }
        };
        if parts.first() == Some(&start) {
            let looks = parts[1..].iter().map_while(|part| LookAround::of(part).filter(|look| look.is_ahead));
            patterns.extend(looks.map(|look| (new(vec![start.clone(), look.body.clone()]), look.is_negated)));
            parts.drain(1..=patterns.len());
        }
        while let [.., before, last] = &parts[..]
            && let Some(look) = LookAround::of(before).filter(|look| !look.is_ahead && *last == end)
        {
            patterns.push((new(vec![look.body.clone(), end.clone()]), look.is_negated));
            parts.remove(parts.len() - 2);
        }
        let rest = match patterns.is_empty() {
            true => Self { plain: is_plain(&tree, true, true).then_some(text), tree },
            false => new(parts),
        };
        patterns.insert(0, (rest, false));
        Ok(patterns)
    }
}

/// Whether its only assertions are `^` at its start and `$` at its end.
fn is_plain(tree: &Hir, at_start: bool, at_end: bool) -> bool {
    match tree.kind() {
        _ if LookAround::of(tree).is_some() => false,
        HirKind::Look(look) => (*look == Look::Start && at_start) || (*look == Look::End && at_end),
        HirKind::Repetition(repetition) => is_plain(&repetition.sub, false, false),
        HirKind::Concat(parts) => (parts.iter().enumerate())
            .all(|(index, part)| is_plain(part, at_start && index == 0, at_end && index == parts.len() - 1)),
        kind => kind.subs().iter().all(|part| is_plain(part, at_start, at_end)),
    }
}

/// Writes what only JavaScript or Python can read as `regex_syntax` would have it.
fn respell(text: &str) -> String {
    let mut spelt = String::new();
    let mut rest = text;
    let mut in_class = false;
    let mut in_complement = false;
    let mut before = "";
    let dot_takes_all =
        text.split("(?").skip(1).any(|flags| flags.trim_start_matches(['i', 'm', 'x']).starts_with('s'));
    while let Some(next) = rest.chars().next() {
        let (length, piece) = match next {
            '\\' if rest[1..].starts_with(['s', 'S']) => {
                let class = if rest.starts_with(r"\s") == in_complement { NOT_SPACE } else { SPACE };
                (2, Some(if in_complement { format!("[^{class}]") } else { class.into() }))
            }
            '\\' => escape(rest, in_class),
            '.' if !in_class && !dot_takes_all => (1, Some(DOT.into())),
            '[' if in_class => match rest.strip_prefix("[:").and_then(|name| name.split_once(':')) {
                Some((name, end)) if end.starts_with(']') && name.bytes().all(|byte| byte.is_ascii_lowercase()) => {
                    (name.len() + 4, None)
                }
                _ => (1, Some(r"\[".into())),
            },
            '[' if rest.starts_with("[^]") => (3, Some("(?s:.)".into())),
            '[' => {
                in_class = true;
                in_complement = rest.starts_with("[^");
                (if rest.starts_with("[]") { 2 } else { 1 }, None)
            }
            ']' => {
                in_class = false;
                in_complement = false;
                (1, None)
            }
            // Rust has operators for sets, and no hyphen after a class.
            '&' | '~' if in_class => (1, Some(format!(r"\{next}"))),
            '-' if in_class
                && ["-", r"\d", r"\w", r"\s", r"\D", r"\W", r"\S"].iter().any(|end| before.ends_with(end)) =>
            {
                (1, Some(r"\-".into()))
            }
            '(' if !in_class => group(rest, spelt.len()),
            '{' if !in_class && !is_count(&rest[1..]) => (1, Some(r"\{".into())),
            _ => (next.len_utf8(), None),
        };
        (before, rest) = rest.split_at(length);
        spelt.push_str(piece.as_deref().unwrap_or(before));
    }
    spelt
}

/// How much of `text` the escape at its start takes, and its new spelling if it needs one. `group` answers alike.
fn escape(text: &str, in_class: bool) -> (usize, Option<String>) {
    let Some(letter) = text[1..].chars().next() else { return (1, None) };
    let length = 1 + letter.len_utf8();
    let after = &text[1 + letter.len_utf8()..];
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let pair =
        unit(text).zip(text.get(6..).and_then(unit)).and_then(|(high, low)| char::decode_utf16([high, low]).next());
    match (letter, pair) {
        ('u', Some(Ok(character))) if character.len_utf16() == 2 => (12, Some(character.into())),
        ('p' | 'P' | 'u' | 'x', _) if after.starts_with('{') => {
            (text.find('}').map_or(text.len(), |end| end + 1), None)
        }
        ('c', _) if after.starts_with(|next: char| next.is_ascii_alphabetic()) => {
            (3, Some(format!(r"\x{:02x}", after.as_bytes()[0] % 32)))
        }
        ('0', _) if !after.starts_with(|next: char| next.is_ascii_digit()) => (2, Some(r"\x00".into())),
        ('b', _) if in_class => (2, Some(r"\x08".into())),
        ('Z', _) => (2, Some(r"\z".into())),
        _ if matches!(letter, '<' | '>' | '_') || !letter.is_ascii() => (length, Some(letter.into())),
        _ => (length, None),
    }
}

fn group(text: &str, position: usize) -> (usize, Option<String>) {
    let inside = &text[1..];
    if let Some((sign, name)) = LOOK_AROUNDS.into_iter().find(|(sign, _)| inside.starts_with(sign)) {
        return (1 + sign.len(), Some(format!("(?P<{name}{position}>")));
    }
    match (inside.starts_with("?<") || inside.starts_with("?P<")).then(|| text.find('>')) {
        Some(Some(end)) => (end + 1, Some("(".into())),
        Some(None) => (text.len(), None),
        None => (1, None),
    }
}

fn is_count(text: &str) -> bool {
    let end = text.trim_start_matches(|next: char| next.is_ascii_digit() || next == ',');
    text.starts_with(|next: char| next.is_ascii_digit()) && end.starts_with('}')
}
