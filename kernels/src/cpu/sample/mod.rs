//! Chooses a token from each row of logits, one row for each task.

mod adjust;
mod draw;
mod scores;

use std::sync::OnceLock;

use paceline_core::{Sampled, TokenId};

use self::scores::scores;
use super::math::{largest, sum_of};
use super::tile::LANES;
use super::{Cpu, Isa};
use crate::choice::{exponent_scale, uniform};
use crate::{Choice, Chosen};

pub fn run(cpu: &Cpu, logits: &mut [f32], vocab_size: usize, choices: &[Choice]) -> Vec<Chosen> {
    let isa = cpu.isa;
    let chosen: Vec<OnceLock<Chosen>> = choices.iter().map(|_| OnceLock::new()).collect();
    cpu.pool.for_rows(logits, vocab_size, |row, logits| {
        chosen[row].get_or_init(|| choose(isa, logits, choices[row]));
    });
    chosen.into_iter().map(|chosen| chosen.into_inner().flatten()).collect()
}

fn choose(isa: Isa, logits: &mut [f32], choice: Choice) -> Chosen {
    let all_finite = isa.vectorize(
        #[inline(always)]
        || sum_of(logits, |logit| logit * 0.0) == 0.0,
    );
    if !all_finite {
        return None;
    }
    match choice {
        Choice::Given { token, top } => Some(Sampled { token, scores: Some(scores(isa, logits, token, top)) }),
        Choice::Sample { sampling, mask, seed, position, prompt, output } => {
            let raw = sampling.logprobs.map(|top| (logits.to_vec(), top));
            adjust::apply(logits, sampling, prompt, output, mask);
            let best = top_logit(isa, logits);
            let token = if best == f32::NEG_INFINITY {
                return None;
            } else if let Some(scale) = exponent_scale(sampling) {
                draw::draw(isa, logits, best, scale, sampling, uniform(seed, position))?
            } else {
                first_equal(logits, best)?
            };
            Some(Sampled { token, scores: raw.map(|(raw, top)| scores(isa, &raw, token, top)) })
        }
    }
}

fn top_logit(isa: Isa, logits: &[f32]) -> f32 {
    isa.vectorize(
        #[inline(always)]
        || largest(logits),
    )
}

fn first_equal(logits: &[f32], value: f32) -> Option<TokenId> {
    let start = logits.chunks(16 * LANES).position(|chunk| chunk.contains(&value))? * 16 * LANES;
    logits[start..].iter().position(|&logit| logit == value).map(|offset| TokenId((start + offset) as u32))
}

/// Orders `(token, value)` by falling value; of equal values, the lower id comes first.
fn best_first(a: &(TokenId, f32), b: &(TokenId, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` largest values, best first.
fn best_of(values: &[f32], count: usize) -> Vec<(TokenId, f32)> {
    let mut best = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    if count == 0 {
        return best;
    }
    for (token, &value) in values.iter().enumerate() {
        if value > floor {
            best.push((TokenId(token as u32), value));
            // The list is cut back only when it has doubled, which keeps the whole pass linear.
            if best.len() / 2 >= count {
                floor = best.select_nth_unstable_by(count - 1, best_first).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(best_first);
    best.truncate(count);
    best
}
