//! Synthetic text with an exact number of tokens.
//!
//! Tokenizers do not merge across a space, so a text's token count is the sum of its words' counts.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::workload::{Segment, key_of};

/// Words that are one token each in common vocabularies.
const WORDS: &str = "a I of to in it on at by up we go time year people way day man thing life child world school state \
    family student group country problem hand part place case week company system program question work number night \
    point home water room mother area money story fact month right study book eye job word business issue side kind \
    head house service friend father power hour game line end member law car city name team minute idea body back \
    parent face level office door health person art war history party result change morning reason research girl \
    moment air teacher force food river tree road field light music market paper table window garden summer winter \
    stone bird horse ship island forest bridge street color sound heart fire rain wind snow star moon sun green blue \
    red small large long short old new good great early young high open walk read write run find give take make keep \
    turn move play build";

#[derive(Clone)]
pub struct WordList {
    /// Each word and its token count.
    words: Vec<(&'static str, f64)>,
    /// The tokens that the server adds to a prompt: a first token, or a chat template.
    pub overhead: usize,
}

pub fn words() -> impl Iterator<Item = &'static str> {
    WORDS.split_whitespace()
}

impl WordList {
    pub fn new(words: Vec<(&'static str, f64)>) -> Self {
        Self { words, overhead: 0 }
    }

    /// A list with estimated token counts: in proportion to each word's length, or 1 if `tokens_per_byte` is unknown.
    pub fn guessed(tokens_per_byte: Option<f64>) -> Self {
        Self::new(
            words().map(|word| (word, tokens_per_byte.map_or(1.0, |rate| rate * (word.len() + 1) as f64))).collect(),
        )
    }

    /// A prompt that the server will count as the segments' total length, or the shortest possible prompt if the
    /// overhead alone exceeds that.
    pub fn text(&self, segments: &[Segment], run_key: u64) -> String {
        let mut text = String::new();
        let mut owed = -(self.overhead as f64);
        for segment in segments {
            let mut random = StdRng::seed_from_u64(key_of((run_key, segment.key)));
            owed += segment.tokens as f64;
            while owed >= 0.5 {
                let fits = |&&(_, tokens): &&(&str, f64)| tokens <= owed + 0.5;
                let word = self.words.choose(&mut random).filter(fits).or_else(|| self.words.iter().find(fits));
                // If no word is short enough, a full stop adds exactly one token.
                let (space, word, tokens) = word.map_or(("", ".", 1.0), |&(word, tokens)| (" ", word, tokens));
                text.extend([space, word]);
                owed -= tokens;
            }
        }
        if text.is_empty() { " a".into() } else { text }
    }
}

#[cfg(test)]
mod tests {
    use super::{Segment, WordList};

    #[test]
    fn lengths_are_exact_and_only_equal_keys_share_a_start() {
        let segment = |key, tokens| Segment { key, tokens };
        let of_bytes = WordList { overhead: 3, ..WordList::guessed(Some(1.0)) };
        (4..200).for_each(|tokens| assert_eq!(of_bytes.text(&[segment(1, tokens)], 0).len(), tokens - 3));

        let text = |segments: &[Segment], run| WordList::guessed(None).text(segments, run);
        let first = text(&[segment(1, 20)], 0);
        assert_eq!(first.split_whitespace().count(), 20);
        assert!(text(&[segment(1, 20), segment(2, 5)], 0).starts_with(&first));
        assert!(
            ![text(&[segment(2, 20)], 0), text(&[segment(1, 20)], 1)].iter().any(|other| other[..12] == first[..12])
        );
    }
}
