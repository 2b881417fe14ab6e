//! Bias, penalties and mask.

use paceline_core::{Sampling, TokenId, TokenMask};

pub fn apply(
    logits: &mut [f32],
    sampling: &Sampling,
    prompt: &[TokenId],
    output: &[TokenId],
    mask: Option<&TokenMask>,
) {
    for &(token, bias) in &sampling.logit_bias {
        logits[token.index()] += bias;
    }
    if sampling.has_penalties() {
        penalise(logits, sampling, prompt, output);
    }
    if let Some(mask) = mask {
        for (logits, &word) in logits.chunks_mut(32).zip(mask.words()).filter(|(_, word)| **word != u32::MAX) {
            for (_, logit) in logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
}

fn penalise(logits: &mut [f32], sampling: &Sampling, prompt: &[TokenId], output: &[TokenId]) {
    // For each token that was seen and is not yet penalised, how often it is in the output.
    let mut counts: Vec<Option<u32>> = vec![None; logits.len()];
    prompt.iter().for_each(|token| counts[token.index()] = Some(0));
    output.iter().for_each(|token| *counts[token.index()].get_or_insert(0) += 1);
    for token in prompt.iter().chain(output) {
        let Some(count) = counts[token.index()].take() else { continue };
        let logit = &mut logits[token.index()];
        let scaled =
            if *logit > 0.0 { *logit / sampling.repetition_penalty } else { *logit * sampling.repetition_penalty };
        *logit = scaled.clamp(f32::MIN, f32::MAX);
        if count > 0 {
            *logit -= sampling.frequency_penalty * count as f32 + sampling.presence_penalty;
        }
    }
}
