use candle_core::{DType, Device, Tensor};
use paceline_core::{Sampled, Sampling, TokenId, TokenMask};
use paceline_kernels::{Choice, Isa};

use crate::{assert_close, kernels};

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];

fn choose(logits: &[f32], choices: &[Choice]) -> Vec<Option<Sampled>> {
    let logits = Tensor::from_vec(logits.repeat(choices.len()), (choices.len(), logits.len()), &Device::Cpu).unwrap();
    let kernels = kernels(Isa::detect(), 2, DType::F32);
    kernels.choose(choices, choices.len(), &|_| Ok(logits.clone())).unwrap();
    kernels.chosen().unwrap()
}

/// How often each token is drawn, after the prompt `[1]` and the output `[3, 3]`.
fn shares(sampling: &Sampling, mask: Option<&TokenMask>) -> [f32; 5] {
    const DRAWS: usize = 40_000;
    let prompt = &[TokenId(1)];
    let output = &[TokenId(3); 2];
    let choice =
        |draw: usize| Choice::Sample { sampling, mask, seed: draw as u64 / 200, position: draw % 200, prompt, output };
    let mut shares = [0.0; 5];
    for sampled in choose(&PROBABILITIES.map(f32::ln), &(0..DRAWS).map(choice).collect::<Vec<_>>()) {
        shares[sampled.unwrap().token.index()] += 1.0 / DRAWS as f32;
    }
    shares
}

#[test]
fn each_setting_gives_its_distribution() {
    let base = Sampling::default;
    let ln_2 = std::f32::consts::LN_2;
    let banned = TokenMask::all_except(&[TokenId(1)], 5);
    for (sampling, mask, weights) in [
        (base(), None, PROBABILITIES),
        (Sampling::greedy(), None, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling::greedy(), Some(&banned), [0.0, 0.0, 0.0, 1.0, 0.0]),
        (base(), Some(&banned), [0.1, 0.0, 0.05, 0.25, 0.2]),
        (Sampling { temperature: 0.5, ..base() }, None, PROBABILITIES.map(|share| share * share)),
        (Sampling { top_k: 2, ..base() }, None, [0.0, 0.4, 0.0, 0.25, 0.0]),
        (Sampling { top_k: 99, ..base() }, None, PROBABILITIES),
        (Sampling { top_p: 0.7, ..base() }, None, [0.0, 0.4, 0.0, 0.25, 0.2]),
        (Sampling { top_p: 0.0, ..base() }, None, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling { top_k: 3, top_p: 0.7, ..base() }, None, [0.0, 0.4, 0.0, 0.25, 0.0]),
        (Sampling { min_p: 0.2, ..base() }, None, [0.1, 0.4, 0.0, 0.25, 0.2]),
        (
            Sampling { logit_bias: Some([(TokenId(0), ln_2), (TokenId(4), -100.0)].into()), ..base() },
            None,
            [0.2, 0.4, 0.05, 0.25, 0.0],
        ),
        (Sampling { presence_penalty: ln_2, ..base() }, None, [0.1, 0.4, 0.05, 0.125, 0.2]),
        (Sampling { frequency_penalty: ln_2, ..base() }, None, [0.1, 0.4, 0.05, 0.0625, 0.2]),
        (Sampling { repetition_penalty: 2.0, ..base() }, None, [0.1, 0.16, 0.05, 0.0625, 0.2]),
    ] {
        let actual = shares(&sampling, mask);
        let total = weights.iter().sum::<f32>();
        // Four standard deviations of a share of 40,000 draws.
        assert_close(&actual, &weights.map(|weight| weight / total), 0.01, &sampling);
        assert_eq!(actual.map(|share| share == 0.0), weights.map(|weight| weight == 0.0), "{sampling:?}");
    }
}

#[test]
fn scores_are_those_of_the_raw_logits() {
    let sampling = &Sampling {
        logprobs: Some(2),
        logit_bias: Some([(TokenId(2), 100.0)].into()),
        temperature: 0.3,
        ..Sampling::default()
    };
    let drawn = Choice::Sample { sampling, mask: None, seed: 0, position: 0, prompt: &[], output: &[] };
    for sampled in
        choose(&PROBABILITIES.map(|share| share.ln() + 7.0), &[drawn, Choice::Given { token: TokenId(2), top: 2 }])
    {
        let Sampled { token, scores } = sampled.unwrap();
        let scores = scores.unwrap();
        let (top_tokens, top_scores): (Vec<_>, Vec<_>) = scores.top.into_iter().unzip();
        assert_eq!((token, top_tokens), (TokenId(2), vec![TokenId(1), TokenId(3)]));
        assert_close(&[scores.logprob, top_scores[0], top_scores[1]], &[0.05, 0.4, 0.25].map(f32::ln), 1e-5, "scores");
    }
}

#[test]
fn no_token_comes_from_broken_logits_or_a_closed_mask() {
    let sampling = &Sampling::default();
    let closed = TokenMask::all_except(&[TokenId(0), TokenId(1)], 2);
    let choice = |mask| Choice::Sample { sampling, mask, seed: 0, position: 0, prompt: &[], output: &[] };
    assert_eq!(choose(&[0.0, f32::NAN], &[choice(None)]), [None]);
    assert_eq!(choose(&[0.0, f32::INFINITY], &[choice(None)]), [None]);
    assert_eq!(choose(&[0.0, 1.0], &[choice(Some(&closed))]), [None]);
}
