use std::sync::Arc;

use crate::TokenId;

/// How to choose a token from logits. The fields apply in the order in which they stand.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Report this many likeliest tokens beside the chosen one's score, from the model's raw logits.
    pub logprobs: Option<usize>,
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Scales the logits of tokens in the prompt or the output; 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted for each time that a token is in the output.
    pub frequency_penalty: f32,
    /// Subtracted once if a token is in the output.
    pub presence_penalty: f32,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub min_p: f32,
    /// 0 is off.
    pub top_k: usize,
    pub top_p: f32,
}

impl Sampling {
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logprobs: None,
            logit_bias: Vec::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            temperature: 1.0,
            min_p: 0.0,
            top_k: 0,
            top_p: 1.0,
        }
    }
}

/// The tokens that may be sampled: one bit each, lowest bit first. Cheap to clone.
#[derive(Clone, Debug)]
pub struct TokenMask(Arc<[u32]>);

impl TokenMask {
    pub fn all_except(banned: &[TokenId], vocab_size: usize) -> Self {
        let mut words = vec![u32::MAX; vocab_size.div_ceil(32)];
        for token in banned.iter().filter(|token| token.index() < vocab_size) {
            words[token.index() / 32] &= !(1 << (token.0 % 32));
        }
        Self(words.into())
    }

    pub fn words(&self) -> &[u32] {
        &self.0
    }
}
