//! Keeps control tokens that users type from becoming tokens.
//!
//! A template returns one string, in which its own control tokens look like a user's. So a mark is put
//! inside each of the user's before rendering, and the tokenizer drops the marks once it has looked
//! for control tokens. The text then gets the very tokens that it would have without such a token.

use std::ops::RangeInclusive;

use aho_corasick::AhoCorasick;
use serde_json::Value;

use crate::Tokenizer;

/// Code points that Unicode reserves for a program's internal use.
pub const MARKS: RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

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

    /// Marks the control tokens in every string and key of `value`.
    pub fn mark(&self, value: &mut Value, mark: char) {
        match value {
            Value::String(text) => *text = self.marked(text, mark),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark(item, mark)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.mark(field, mark));
                *fields =
                    std::mem::take(fields).into_iter().map(|(key, field)| (self.marked(&key, mark), field)).collect();
            }
            _ => {}
        }
    }

    fn marked(&self, text: &str, mark: char) -> String {
        let mut cuts: Vec<usize> =
            self.0.find_overlapping_iter(text).map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        cuts.sort_unstable();
        let (mut marked, mut done) = (String::new(), 0);
        for cut in cuts {
            marked.push_str(&text[done..cut]);
            marked.push(mark);
            done = cut;
        }
        marked + &text[done..]
    }
}

/// The marks that `text` does not use itself.
pub fn unused_marks(text: &str) -> impl Iterator<Item = char> + use<> {
    let mut unused: Vec<char> = MARKS.collect();
    for used in text.chars().filter(|letter| MARKS.contains(letter)) {
        unused.retain(|&mark| mark != used);
    }
    unused.into_iter()
}
