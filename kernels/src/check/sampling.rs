//! Every sampling setting, with the same random numbers on both sides, so that the tokens must be equal.

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::{Sampled, Sampling, TokenId, TokenMask};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{Pair, upload};
use crate::{Choice, Chosen, Kernels};

/// Only a few tokens have any weight, so that a draw is most unlikely to fall within rounding of a boundary.
const CONTENDERS: usize = 40;
/// The cases name the first few tokens.
pub const SMALLEST_VOCABULARY: usize = 5;

pub fn compare(pair: &mut Pair, vocab_size: usize) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(vocab_size as u64);
    let mut row: Vec<f32> = (0..vocab_size).map(|_| rng.random_range(-50.0..-40.0)).collect();
    let mut contenders: Vec<_> = (2..CONTENDERS).map(|_| TokenId(rng.random_range(0..vocab_size as u32))).collect();
    contenders.extend([TokenId(0), TokenId(vocab_size as u32 - 1)]);
    contenders.iter().for_each(|token| row[token.index()] = rng.random_range(-2.0..2.0));

    let plain = Sampling::default;
    let logit_bias = Some([(TokenId(0), 2.5), (TokenId(2), -1.0)].into());
    let settings = [
        Sampling { logprobs: Some(0), ..Sampling::greedy() },
        Sampling { logprobs: Some(20), ..plain() },
        Sampling { temperature: 0.3, ..plain() },
        Sampling { top_k: 3, ..plain() },
        Sampling { top_p: 0.6, ..plain() },
        Sampling { top_p: 0.0, ..plain() },
        Sampling { top_k: 12, top_p: 0.7, min_p: 0.1, ..plain() },
        Sampling { min_p: 0.5, ..plain() },
        Sampling { logit_bias: logit_bias.clone(), logprobs: Some(2), ..plain() },
        Sampling { logit_bias, repetition_penalty: 1.7, frequency_penalty: 0.6, presence_penalty: 0.4, ..plain() },
    ];
    let everything: Vec<_> = (0..vocab_size as u32).map(TokenId).collect();
    let [some, closed] = [&contenders[..2], &everything].map(|banned| TokenMask::all_except(banned, vocab_size));
    let prompt = &contenders[..20];
    let output = &[&contenders[10..], &contenders[30..]].concat();
    let sample = |sampling, mask, position| Choice::Sample { sampling, mask, seed: 1, position, prompt, output };

    // The first two rows are broken.
    let mut choices = vec![sample(&settings[1], None, 0), Choice::Given { token: TokenId(1), top: 1 }];
    choices.extend([Choice::Given { token: TokenId(3), top: 2 }, sample(&settings[1], Some(&closed), 0)]);
    for (sampling, mask) in settings.iter().flat_map(|sampling| [None, None, Some(&some)].map(|mask| (sampling, mask)))
    {
        choices.push(sample(sampling, mask, choices.len()));
    }
    let mut logits = row.repeat(choices.len());
    (logits[vocab_size - 1], logits[vocab_size]) = (f32::NAN, f32::INFINITY);
    let logits = Tensor::from_vec(logits, (choices.len(), vocab_size), &Device::Cpu)?;

    // A row for each number, so that none hides behind a larger one. Ids that differ are 1 apart at least.
    let numbers = |chosen: Chosen| {
        let Some(Sampled { token, scores }) = chosen else { return vec![vec![-1.0]] };
        let top = scores.iter().flat_map(|scores| &scores.top);
        let ids = [token].into_iter().chain(top.clone().map(|&(token, _)| token));
        let digits = ids.map(|token| vec![(token.0 / 256) as f32, (token.0 % 256) as f32, 1.0]);
        let logprobs = scores.iter().map(|scores| scores.logprob).chain(top.map(|&(_, logprob)| logprob));
        digits.chain(logprobs.map(|logprob| vec![logprob, 1.0])).collect()
    };
    pair.compare("sampling", vocab_size, 1e-5, |kernels: &dyn Kernels| {
        kernels
            .choose(&choices, 25, &|rows| upload(kernels, &logits.narrow(0, rows.start, rows.len())?, DType::F32))?;
        Ok(kernels.chosen()?.into_iter().flat_map(numbers).collect())
    })
}
