use std::sync::{Arc, OnceLock};

use crate::TokenId;

/// How to choose a token from logits. The fields apply in the order of their declaration. Cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// How many of the likeliest tokens to report beside the chosen one, from the model's raw logits.
    pub logprobs: Option<usize>,
    pub logit_bias: Option<Arc<[(TokenId, f32)]>>,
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

    pub fn biases(&self) -> &[(TokenId, f32)] {
        self.logit_bias.as_deref().unwrap_or_default()
    }

    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logprobs: None,
            logit_bias: None,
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
///
/// Another thread may still be computing it, so that this overlaps the forward pass.
#[derive(Clone, Debug)]
pub struct TokenMask(Arc<OnceLock<Vec<u32>>>);

/// Fills in a [`TokenMask`]. If it is dropped instead, the mask allows no token.
pub struct MaskPromise {
    mask: TokenMask,
    vocab_size: usize,
}

impl TokenMask {
    pub fn all_except(banned: &[TokenId], vocab_size: usize) -> Self {
        Self::with_flipped(u32::MAX, banned, vocab_size)
    }

    pub fn only(allowed: TokenId, vocab_size: usize) -> Self {
        Self::with_flipped(0, &[allowed], vocab_size)
    }

    pub fn promised(vocab_size: usize) -> (Self, MaskPromise) {
        let mask = Self(Arc::default());
        (mask.clone(), MaskPromise { mask, vocab_size })
    }

    /// Whether [`Self::words`] returns at once.
    pub fn is_ready(&self) -> bool {
        self.0.get().is_some()
    }

    /// Waits for a mask that is promised.
    pub fn words(&self) -> &[u32] {
        self.0.wait()
    }

    fn with_flipped(usual: u32, tokens: &[TokenId], vocab_size: usize) -> Self {
        let mut words = vec![usual; vocab_size.div_ceil(32)];
        for token in tokens.iter().filter(|token| token.index() < vocab_size) {
            let word = &mut words[token.index() / 32];
            let bit = 1 << (token.0 % 32);
            *word = *word & !bit | !usual & bit;
        }
        Self(Arc::new(words.into()))
    }
}

impl MaskPromise {
    /// `words` is truncated or padded with zeros to the vocabulary's size.
    pub fn keep(self, mut words: Vec<u32>) {
        words.resize(self.vocab_size.div_ceil(32), 0);
        self.mask.0.get_or_init(|| words);
    }
}

impl Drop for MaskPromise {
    fn drop(&mut self) {
        self.mask.0.get_or_init(|| vec![0; self.vocab_size.div_ceil(32)]);
    }
}
