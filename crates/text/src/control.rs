//! Keeps control tokens that users type from becoming tokens.
//!
//! A template returns one string, in which its own control tokens look like a user's. So a sentinel is put
//! inside each of the user's before rendering, and the tokenizer drops the sentinels once it has looked
//! for control tokens. The text then gets the very tokens that it would have without such a token.

use std::ops::RangeInclusive;

use aho_corasick::AhoCorasick;
use serde_json::Value;

use crate::Tokenizer;

/// Code points that Unicode reserves for a program's internal use.
pub const SENTINELS: RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

pub struct ControlTokens(AhoCorasick);

impl ControlTokens {
    pub fn new(tokenizer: &Tokenizer) -> anyhow::Result<Self> {
        Ok(Self(AhoCorasick::new(tokenizer.control_texts().filter(|text| !text.is_empty()))?))
    }

    pub fn occur_in(&self, values: &[Value]) -> bool {
        values.iter().any(|value| match value {
            Value::String(text) => self.0.is_match(text),
            Value::Array(items) => self.occur_in(items),
            Value::Object(fields) => {
                fields.iter().any(|(key, field)| self.0.is_match(key) || self.occur_in(std::slice::from_ref(field)))
            }
            _ => false,
        })
    }

    /// Puts `sentinel` inside each control token in every string and key of `value`.
    pub fn escape(&self, value: &mut Value, sentinel: char) {
        match value {
            Value::String(text) => *text = self.escaped(text, sentinel),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item, sentinel)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.escape(field, sentinel));
                *fields = std::mem::take(fields)
                    .into_iter()
                    .map(|(key, field)| (self.escaped(&key, sentinel), field))
                    .collect();
            }
            _ => {}
        }
    }

    fn escaped(&self, text: &str, sentinel: char) -> String {
        let mut cuts: Vec<usize> =
            self.0.find_overlapping_iter(text).map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        cuts.sort_unstable();
        let mut escaped = String::new();
        let mut done = 0;
        for cut in cuts {
            escaped.push_str(&text[done..cut]);
            escaped.push(sentinel);
            done = cut;
        }
        escaped + &text[done..]
    }
}

/// The sentinels that `text` does not use itself.
pub fn unused_sentinels(text: &str) -> impl Iterator<Item = char> + use<> {
    let mut unused: Vec<char> = SENTINELS.collect();
    for used in text.chars().filter(|letter| SENTINELS.contains(letter)) {
        unused.retain(|&sentinel| sentinel != used);
    }
    unused.into_iter()
}
