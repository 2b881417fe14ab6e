//! Log-probabilities in the shapes of chat and of text completions.

use paceline_core::{Sampled, Scores, TokenId};
use paceline_text::Tokenizer;
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct ChatLogprobs {
    content: Vec<ChatEntry>,
}

#[derive(Serialize)]
struct ChatEntry {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn new(tokens: &[Sampled], tokenizer: &Tokenizer) -> Self {
        let candidate = |(token, logprob)| {
            let bytes = tokenizer.bytes(token);
            Candidate { token: label(&bytes), logprob, bytes }
        };
        let entry = |sampled: &Sampled| {
            let scores = sampled.scores.as_ref()?;
            let top_logprobs = scores.top.iter().copied().map(candidate).collect();
            Some(ChatEntry { chosen: candidate((sampled.token, scores.logprob)), top_logprobs })
        };
        Self { content: tokens.iter().filter_map(entry).collect() }
    }
}

#[derive(Default, Serialize)]
pub struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    text_offset: Vec<usize>,
}

/// Serialised as an object from token to score, best first.
struct Top(Vec<(String, f32)>);

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

impl TextLogprobs {
    /// A prompt's first token has no `scores`.
    pub fn push(&mut self, token: TokenId, scores: Option<&Scores>, text_offset: usize, tokenizer: &Tokenizer) {
        let top = |scores: &Scores| {
            let mut top: Vec<(String, f32)> = Vec::new();
            // As in OpenAI's API, the token itself is always listed.
            for &(token, logprob) in scores.top.iter().chain([&(token, scores.logprob)]) {
                let label = label(&tokenizer.bytes(token));
                if top.iter().all(|(listed, _)| *listed != label) {
                    top.push((label, logprob));
                }
            }
            Top(top)
        };
        self.tokens.push(label(&tokenizer.bytes(token)));
        self.token_logprobs.push(scores.map(|scores| scores.logprob));
        self.top_logprobs.push(scores.map(top));
        self.text_offset.push(text_offset);
    }
}

/// A token's text. One that is only part of a character is spelt out, so that such tokens stay apart.
fn label(bytes: &[u8]) -> String {
    let spelt_out = |_| bytes.iter().fold("bytes:".to_owned(), |label, byte| format!("{label}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(spelt_out, str::to_owned)
}
