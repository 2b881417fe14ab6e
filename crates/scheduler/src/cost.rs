//! What a step costs on this hardware, learnt from the steps that have run.
//!
//! Time is a sum of terms that are never negative, so more work never looks quicker: a floor, a slope in the tokens
//! that may steepen at a few knots (from reading the weights to arithmetic), and the draws, context and attention.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Work;
use crate::pauses::Pauses;

const KNOTS: [f64; 8] = [1.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0];
const TOKEN_TERMS: usize = 1 + KNOTS.len();
const TERMS: usize = TOKEN_TERMS + 3;
/// A kind of step remembers about this many of its latest.
const MEMORY: u32 = 24;
/// How quickly predictions follow a machine that has become slower or faster.
const DRIFT_RATE: f64 = 0.12;
const STEPS_BETWEEN_FITS: u32 = 32;
const SWEEPS: usize = 200;

impl Work {
    fn kind(self) -> [u32; 3] {
        [self.tokens, self.draws / 4, self.context / 128].map(|count| (count + 1).ilog2())
    }

    fn terms(self) -> [f64; TERMS] {
        let mut terms = [1.0; TERMS];
        terms[1..TOKEN_TERMS].copy_from_slice(&KNOTS.map(|knot| (self.tokens as f64 - knot).max(0.0)));
        terms[TOKEN_TERMS..].copy_from_slice(&self.other_terms());
        terms
    }

    fn other_terms(self) -> [f64; TERMS - TOKEN_TERMS] {
        [self.draws, self.context, self.pairs].map(|count| count as f64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CostModel {
    /// The mean of each kind of step. Each kind has one vote, so hours of decoding do not erase what prompts cost.
    kinds: Vec<Kind>,
    seconds_per_term: [f64; TERMS],
    /// The logarithm of recent steps' time over the fit's.
    drift: f64,
    steps_since_fit: u32,
    /// Timed apart, since a fit could mistake one slow step for the cost of its few copies.
    seconds_per_copy: f64,
    pub(crate) pauses: Pauses,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Kind {
    key: [u32; 3],
    terms: [f64; TERMS],
    seconds: f64,
    steps: u32,
}

impl CostModel {
    /// `None` before the first step.
    pub fn predict(&self, work: Work) -> Option<Duration> {
        (!self.kinds.is_empty()).then(|| Duration::try_from_secs_f64(self.seconds(work)).unwrap_or(Duration::MAX))
    }

    /// What such a step takes in the long run. [`Self::predict`] follows the last few steps, whatever their size.
    pub fn typical(&self, work: Work) -> Option<Duration> {
        let fitted = |terms| dot(&self.seconds_per_term, terms);
        let seen = self.find(work).ok().map(|index| &self.kinds[index]).filter(|kind| kind.steps >= 3);
        let (terms, misfit) = (work.terms(), seen.map_or(1.0, |kind| kind.seconds / fitted(&kind.terms)));
        let seconds = fitted(&terms) * misfit + self.copying(work.copies);
        (!self.kinds.is_empty()).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// How long the device waits for the host after a step of this many sequences. No step's time includes it.
    pub fn between_steps(&self, sequences: usize) -> Duration {
        self.pauses.after(sequences)
    }

    /// What it takes to copy one block to host memory or back.
    pub fn set_copy_time(&mut self, time: Duration) {
        self.seconds_per_copy = time.as_secs_f64();
    }

    pub fn learn(&mut self, work: Work, time: Duration) {
        let (time, copying) = (time.as_secs_f64(), self.copying(work.copies));
        if copying > time / 2.0 {
            return;
        }
        let (terms, mut seconds) = (work.terms(), (time - copying).max(1e-7));
        let fitted = dot(&self.seconds_per_term, &terms);
        let index = self.find(work).unwrap_or_else(|index| {
            self.kinds.insert(index, Kind { key: work.kind(), ..Kind::default() });
            index
        });
        let kind = &mut self.kinds[index];
        if kind.steps >= 3 {
            // A step that the operating system paused says little about the next.
            seconds = seconds.min(3.0 * fitted.max(kind.seconds) * self.drift.exp());
            self.drift += DRIFT_RATE * ((seconds / fitted).ln().clamp(-2.0, 2.0) - self.drift);
        }
        kind.steps = MEMORY.min(kind.steps + 1);
        let rate = f64::from(kind.steps).recip();
        kind.seconds += rate * (seconds - kind.seconds);
        kind.terms.iter_mut().zip(terms).for_each(|(mean, term)| *mean += rate * (term - *mean));

        self.steps_since_fit += 1;
        if kind.steps <= 3 || self.steps_since_fit >= STEPS_BETWEEN_FITS {
            self.fit();
        }
    }

    pub(crate) fn seconds(&self, work: Work) -> f64 {
        dot(&self.seconds_per_term, &work.terms()) * self.drift.exp() + self.copying(work.copies)
    }

    pub(crate) fn copying(&self, blocks: usize) -> f64 {
        self.seconds_per_copy * blocks as f64
    }

    /// Whether a few steps like this one have run.
    pub(crate) fn knows(&self, work: Work) -> bool {
        self.find(work).is_ok_and(|index| self.kinds[index].steps >= 3)
    }

    /// The share of `step`'s time that a part of it causes. The weights are read for all tokens alike.
    pub(crate) fn shares(&self, step: Work) -> impl Fn(Work) -> f64 {
        let (for_tokens, for_rest) = self.seconds_per_term.split_at(TOKEN_TERMS);
        let rest = move |work: Work| dot(for_rest, &work.other_terms());
        let of_tokens = dot(for_tokens, &step.terms());
        let whole = of_tokens + rest(step);
        move |part| {
            let token_share = part.tokens as f64 / step.tokens as f64;
            if whole > 0.0 { (of_tokens * token_share + rest(part)) / whole } else { token_share }
        }
    }

    fn find(&self, work: Work) -> Result<usize, usize> {
        self.kinds.binary_search_by_key(&work.kind(), |kind| kind.key)
    }

    /// Least squares on relative errors, one factor at a time, from the last fit.
    fn fit(&mut self) {
        let (mut products, mut targets) = ([[0.0; TERMS]; TERMS], [0.0; TERMS]);
        for kind in &self.kinds {
            let (relative, weight) = (kind.terms.map(|term| term / kind.seconds), f64::from(kind.steps.min(8)));
            for ((products, target), term) in products.iter_mut().zip(&mut targets).zip(relative) {
                *target += weight * term;
                products.iter_mut().zip(relative).for_each(|(product, other)| *product += weight * term * other);
            }
        }
        let factors = &mut self.seconds_per_term;
        for _ in 0..SWEEPS {
            for term in (0..TERMS).filter(|&term| products[term][term] > 0.0) {
                let change = (targets[term] - dot(&products[term], factors)) / products[term][term];
                factors[term] = (factors[term] + change).max(0.0);
            }
        }
        self.steps_since_fit = 0;
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
