//! Tokenises a long text in parts, with the same result as at once.
//!
//! The library takes a hundred bytes of memory for each byte of text, and cannot be stopped. So the text is cut at ends
//! of words, and each part is tokenised behind a little of the text before it, whose tokens are then dropped.

use paceline_core::TokenId;

use super::Tokenizer;
use crate::{Cancellation, TextError};

/// The least size of a part.
pub const PART_BYTES: usize = 32 << 10;
/// No token is longer, so this much on each side of a cut shows whether one would span it.
const CONTEXT_BYTES: usize = 256;
const LONGEST_WORD_IN_CONTEXT: usize = 4 << 10;
/// Where this many ends of words in a row cannot be cut, the search goes on a part later.
const TRIED_CUTS: usize = 16;
/// The most that a text may go without the end of a word, since all of that is tokenised at once.
pub const MAX_UNBROKEN_BYTES: usize = 1 << 20;
/// A text that does not fit is still counted in full if it has at most this many bytes for each token of the limit.
const COUNTED_BYTES_PER_TOKEN: usize = 24;
const LEAST_COUNTED_BYTES: usize = 64 << 10;
const MOST_COUNTED_BYTES: usize = 4 << 20;

type Tokens = Result<Vec<TokenId>, TextError>;

/// `encode` tokenises a short text, and puts nothing around it. The result may be longer than `limit`.
pub fn encode(text: &str, limit: usize, tokenizer: &Tokenizer, encode: impl Fn(&str) -> Tokens) -> Tokens {
    let counted_bytes = limit.saturating_mul(COUNTED_BYTES_PER_TOKEN).clamp(LEAST_COUNTED_BYTES, MOST_COUNTED_BYTES);
    let refuse_early = |tokens: usize| match text.len() > counted_bytes && tokens > limit {
        true => Err(TextError::TooLong { tokens, exact: false }),
        false => Ok(()),
    };
    if text.len() > counted_bytes {
        refuse_early(tokenizer.longest_tokens().fewest_in(text))?;
    }
    if longest_unbroken(text) > MAX_UNBROKEN_BYTES {
        return Err(TextError::Unbroken);
    }

    let mut tokens = Vec::new();
    let mut start = 0;
    while start < text.len() {
        Cancellation::check()?;
        refuse_early(tokens.len())?;
        let end = next_cut(text, start, &encode)?;
        let own = tokens_after_cut(text, start, end, &encode)?;
        tokens.extend(own.ok_or_else(|| TextError::Invalid("the text cannot be tokenized in parts".into()))?);
        start = end;
    }
    Ok(tokens)
}

/// The tokens of `text[cut..end]`; `None` if they change those before the cut.
fn tokens_after_cut(
    text: &str,
    cut: usize,
    end: usize,
    encode: impl Fn(&str) -> Tokens,
) -> Result<Option<Vec<TokenId>>, TextError> {
    let from = context_start(text, cut);
    let before = encode(&text[from..cut])?;
    Ok(encode(&text[from..end])?.strip_prefix(&*before).map(<[_]>::to_vec))
}

/// How a run of like letters is merged depends on where it began, so the context begins at the end of a word.
fn context_start(text: &str, cut: usize) -> usize {
    let latest = text.floor_char_boundary(cut.saturating_sub(CONTEXT_BYTES));
    let earliest = text.floor_char_boundary(latest.saturating_sub(LONGEST_WORD_IN_CONTEXT));
    earliest + word_ends(&text[earliest..latest]).last().unwrap_or(0)
}

/// Where the part that begins at `start` ends.
fn next_cut(text: &str, start: usize, encode: impl Fn(&str) -> Tokens) -> Result<usize, TextError> {
    let mut cut = start;
    while cut - start <= MAX_UNBROKEN_BYTES {
        let from = text.ceil_char_boundary(cut + PART_BYTES);
        let mut candidates = word_ends(&text[from..]).map(|end| from + end);
        for _ in 0..TRIED_CUTS {
            let Some(candidate) = candidates.next() else { return Ok(text.len()) };
            cut = candidate;
            if tokens_after_cut(text, cut, text.ceil_char_boundary(cut + CONTEXT_BYTES), &encode)?.is_some() {
                return Ok(cut);
            }
        }
    }
    Err(TextError::Unbroken)
}

/// The places after a letter or digit that no other follows, and before the first of some spaces.
fn word_ends(text: &str) -> impl Iterator<Item = usize> {
    let ends_word = |last: char, next: char| {
        if next == ' ' { !last.is_whitespace() } else { last.is_alphanumeric() && !next.is_alphanumeric() }
    };
    let pairs = text.chars().zip(text.char_indices().skip(1));
    pairs.filter_map(move |(last, (at, next))| ends_word(last, next).then_some(at))
}

fn longest_unbroken(text: &str) -> usize {
    let mut start = 0;
    word_ends(text).chain([text.len()]).map(|end| end - std::mem::replace(&mut start, end)).max().unwrap_or(0)
}

/// For each ASCII character, the length of the longest token that has it. It is 0 for one that the tokenizer may drop.
pub struct LongestTokens([usize; 128]);

impl LongestTokens {
    /// `count` gives the number of tokens of a text.
    pub fn new(vocabulary: impl Iterator<Item = Vec<u8>>, count: impl Fn(&str) -> usize) -> Self {
        const PROBED_TOKENS: usize = 4;
        let mut longest = [0; 128];
        for token in vocabulary {
            for &byte in token.iter().filter(|byte| byte.is_ascii()) {
                longest[usize::from(byte)] = token.len().max(longest[usize::from(byte)]);
            }
        }
        for (character, longest) in ('\0'..).zip(&mut longest) {
            if count(&character.to_string().repeat(*longest * PROBED_TOKENS)) < PROBED_TOKENS {
                *longest = 0;
            }
        }
        Self(longest)
    }

    /// A lower bound on the tokens of `text`: each character takes at least its share of the longest token that has it.
    pub fn fewest_in(&self, text: &str) -> usize {
        let mut counts = [0; 256];
        text.bytes().for_each(|byte| counts[usize::from(byte)] += 1);
        self.0.iter().zip(counts).filter_map(|(&longest, count): (_, usize)| count.checked_div(longest)).sum()
    }
}

#[cfg(test)]
mod tests;
