//! A random token, after temperature, min-p, top-k and top-p.

use paceline_core::{Sampling, TokenId};

use super::{best_first, best_of};
use crate::cpu::Isa;
use crate::cpu::math::{exp2, sum_of};

/// Overwrites `logits`, of which `best` is the largest, with weights, and picks by `uniform`.
pub fn draw(isa: Isa, logits: &mut [f32], best: f32, scale: f32, sampling: &Sampling, uniform: f64) -> Option<TokenId> {
    let min_p = sampling.min_p;
    let total = isa.vectorize(
        #[inline(always)]
        || {
            for logit in logits.iter_mut() {
                // The best token weighs 1, so min-p is a plain floor.
                let weight = exp2((*logit - best) * scale);
                *logit = if weight < min_p { 0.0 } else { weight };
            }
            sum_of(logits, |weight| weight)
        },
    );
    let weights = &*logits;
    let all = weights.iter().enumerate().map(|(token, &weight)| (TokenId(token as u32), weight));

    let (mut ranked, total) = if (1..weights.len()).contains(&sampling.top_k) {
        let ranked = best_of(weights, sampling.top_k);
        let total = total_weight(&ranked);
        (ranked, total)
    } else if sampling.top_p < 1.0 {
        // Tokens under this floor together weigh less than top-p cuts off, so they need no sorting.
        let floor = (1.0 - sampling.top_p) * total / weights.len() as f32;
        let mut ranked: Vec<_> = all.filter(|&(_, weight)| weight >= floor.min(1.0)).collect();
        ranked.sort_unstable_by(best_first);
        (ranked, f64::from(total))
    } else {
        return pick(all, uniform * f64::from(total));
    };

    let mut reached = 0.0;
    let enough = |&(_, weight): &(TokenId, f32)| {
        reached += f64::from(weight);
        reached >= f64::from(sampling.top_p) * total
    };
    if let Some(last) = ranked.iter().position(enough) {
        ranked.truncate(last + 1);
    }
    // The draw goes through the tokens by id, since a GPU can follow that order without sorting.
    ranked.sort_unstable_by_key(|&(token, _)| token);
    pick(ranked.iter().copied(), uniform * total_weight(&ranked))
}

fn total_weight(candidates: &[(TokenId, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The candidate at which the running weight passes `mark`. Where rounding leaves the mark beyond
/// the end, the heaviest, so that the error goes where it matters least.
fn pick(candidates: impl Iterator<Item = (TokenId, f32)> + Clone, mark: f64) -> Option<TokenId> {
    let mut reached = 0.0;
    let passed = candidates.clone().find(|&(_, weight)| {
        reached += f64::from(weight);
        reached > mark
    });
    passed.or_else(|| candidates.min_by(best_first)).map(|(token, _)| token)
}
