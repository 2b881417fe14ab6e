//! What sampling means on every device.

use std::f32::consts::LOG2_E;

use paceline_core::{Sampled, Sampling, TokenId, TokenMask};

/// Below this, dividing by the temperature would overflow sooner than change the choice.
const GREEDY_BELOW: f32 = 1e-5;

/// What to take from one row of logits.
#[derive(Clone, Copy, Debug)]
pub enum Choice<'a> {
    /// A known token, to be scored beside the `top` likeliest.
    Given { token: TokenId, top: usize },
    Sample {
        sampling: &'a Sampling,
        mask: Option<&'a TokenMask>,
        /// The random number depends only on this and `position`.
        seed: u64,
        position: usize,
        /// The tokens so far, which only penalties read.
        prompt: &'a [TokenId],
        output: &'a [TokenId],
    },
}

/// `None` where the logits are not numbers or the mask allows no token.
pub type Chosen = Option<Sampled>;

/// What turns logits into exponents of 2; `None` for greedy.
pub(crate) fn exponent_scale(sampling: &Sampling) -> Option<f32> {
    (sampling.temperature >= GREEDY_BELOW).then(|| LOG2_E / sampling.temperature)
}

/// Each token that the repetition penalty applies to, once, with what the other penalties take off it.
pub(crate) fn penalised(
    sampling: &Sampling,
    prompt: &[TokenId],
    output: &[TokenId],
    vocab_size: usize,
) -> Vec<(TokenId, f32)> {
    if !sampling.has_penalties() {
        return Vec::new();
    }
    // For each token that was seen and is not yet listed, how often it is in the output.
    let mut counts: Vec<Option<u32>> = vec![None; vocab_size];
    prompt.iter().for_each(|token| counts[token.index()] = Some(0));
    output.iter().for_each(|token| *counts[token.index()].get_or_insert(0) += 1);
    let penalty = |count| match count {
        0 => 0.0,
        _ => sampling.frequency_penalty * count as f32 + sampling.presence_penalty,
    };
    prompt.iter().chain(output).filter_map(|&token| Some((token, penalty(counts[token.index()].take()?)))).collect()
}

/// A number in `[0, 1)` that depends on nothing but its arguments: SplitMix64's output number
/// `position` of a stream that `seed` selects.
pub(crate) fn uniform(seed: u64, position: usize) -> f64 {
    const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
    let mix = |mut bits: u64| {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ (bits >> 31)
    };
    let bits = mix(mix(seed.wrapping_add(GOLDEN)).wrapping_add((position as u64).wrapping_mul(GOLDEN)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
