//! Bias, penalties and mask.

use paceline_core::{Sampling, TokenId, TokenMask};

use crate::choice::penalised;

pub fn apply(
    logits: &mut [f32],
    sampling: &Sampling,
    prompt: &[TokenId],
    output: &[TokenId],
    mask: Option<&TokenMask>,
) {
    for &(token, bias) in sampling.biases() {
        logits[token.index()] += bias;
    }
    for (token, penalty) in penalised(sampling, prompt, output, logits.len()) {
        let logit = &mut logits[token.index()];
        let scaled =
            if *logit > 0.0 { *logit / sampling.repetition_penalty } else { *logit * sampling.repetition_penalty };
        *logit = scaled.clamp(f32::MIN, f32::MAX) - penalty;
    }
    if let Some(mask) = mask {
        for (logits, &word) in logits.chunks_mut(32).zip(mask.words()).filter(|(_, word)| **word != u32::MAX) {
            for (_, logit) in logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
}
