//! Log-probabilities of raw logits.

use std::f32::consts::LOG2_E;

use paceline_core::{Scores, TokenId};

use super::{best_of, top_logit};
use crate::cpu::Isa;
use crate::cpu::math::{exp2, sum_of};

pub fn scores(isa: Isa, logits: &[f32], token: TokenId, top: usize) -> Scores {
    let best = top_logit(isa, logits);
    let total = isa.vectorize(
        #[inline(always)]
        || {
            sum_of(
                logits,
                #[inline(always)]
                |logit| exp2((logit - best) * LOG2_E),
            )
        },
    );
    // One formula for both, since clients compare a token's score with the top one's for equality.
    let logprob = |logit: f32| (logit - best) - total.ln();
    Scores {
        logprob: logprob(logits[token.index()]),
        top: best_of(logits, top).into_iter().map(|(token, logit)| (token, logprob(logit))).collect(),
    }
}
