//! Prompt lookup: finds an earlier occurrence of a sequence's last tokens, and drafts what followed it. The mean cost for
//! each token is constant.
//!
//! Every generated token shows whether the guess was right, drafted or not, so the odds are learnt at no cost.

use std::ops::Range;

use paceline_core::TokenId;

use super::Drafter;
use crate::prefetch::{prefetch, prefetch_end};
use crate::tokens::Tokens;

/// How many of the latest occurrences are compared when a new match is needed.
const CANDIDATES: usize = 12;
/// The first estimate of the chance that a match goes on, for one of 1, 2, 4, 8, and 16 or more tokens.
const USUAL_ODDS: [f32; 5] = [0.15, 0.3, 0.55, 0.75, 0.9];
const LEARNING_RATE: f32 = 0.12;
const PREFETCHED_TOKENS: usize = 8;

pub struct NgramLookup {
    shortest_match: usize,
    longest_match: usize,
    /// A hash table of the shortest n-grams: the position after the latest occurrence, or 0 for none.
    latest: Vec<u32>,
    /// For each indexed token, the same for the previous occurrence of the n-gram that it ends. These form a chain.
    earlier: Vec<u32>,
    observed: usize,
    current: Option<Match>,
    odds: [f32; USUAL_ODDS.len()],
}

/// The `len` tokens before position `next` are also the text's last.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    len: usize,
}

impl Drafter for NgramLookup {
    fn observe(&mut self, tokens: &Tokens) {
        if self.latest.len() < tokens.len() {
            self.latest = vec![0; (tokens.len() * 3 / 2).next_power_of_two()];
            self.earlier.clear();
            self.earlier.reserve(self.latest.len());
        }
        for position in self.observed.max(tokens.prompt.len())..tokens.len() {
            self.current = self.follow(tokens, position).or_else(|| {
                self.index_up_to(tokens, position);
                self.search(tokens, position)
            });
        }
        self.observed = tokens.len();
    }

    fn prefetch(&self, tokens: &Tokens) {
        if let Some(current) = self.current {
            prefetch(&tokens[current.next.min(tokens.len() - 1)]);
        } else {
            prefetch_end(&self.earlier);
            self.new_slots(tokens).for_each(|slot| prefetch(&self.latest[slot]));
        }
    }

    fn prefetch_further(&self, tokens: &Tokens) {
        if self.current.is_none() {
            for position in self.new_slots(tokens).filter_map(|slot| (self.latest[slot] as usize).checked_sub(1)) {
                prefetch(&tokens[position]);
                prefetch(&self.earlier[position]);
            }
        }
    }

    fn acceptance(&self, index: usize) -> f32 {
        self.current.map_or(0.0, |current| self.odds[class(current.len + index)])
    }

    fn draft(&self, tokens: &Tokens, count: usize) -> Vec<TokenId> {
        // A match that runs into the end of the text repeats itself.
        let source = self.current.map_or(0..0, |current| current.next..tokens.len());
        source.cycle().take(count).map(|position| tokens[position]).collect()
    }
}

impl NgramLookup {
    pub fn new(shortest_match: usize, longest_match: usize) -> Self {
        Self {
            shortest_match,
            longest_match,
            latest: Vec::new(),
            earlier: Vec::new(),
            observed: 0,
            current: None,
            odds: USUAL_ODDS,
        }
    }

    /// Of the n-gram that ends these tokens.
    fn slot<'a>(&self, last_tokens: impl IntoIterator<Item = &'a TokenId>) -> usize {
        let mix = |hash: u64, token: &TokenId| {
            (hash.rotate_left(23) ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        (last_tokens.into_iter().fold(0, mix) >> 32) as usize & (self.latest.len() - 1)
    }

    fn ngram_ending_at(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.shortest_match)..position + 1
    }

    /// Of the first few tokens that it has not indexed.
    fn new_slots(&self, tokens: &Tokens) -> impl Iterator<Item = usize> {
        let positions = (self.earlier.len()..tokens.len()).take(PREFETCHED_TOKENS);
        positions.map(|position| self.slot(self.ngram_ending_at(position).map(|at| &tokens[at])))
    }

    /// Only a search needs the index, so it is left alone while a match holds.
    fn index_up_to(&mut self, tokens: &Tokens, last: usize) {
        for position in self.earlier.len()..tokens.prompt.len() {
            self.link(self.slot(&tokens.prompt[self.ngram_ending_at(position)]), position);
        }
        for position in self.earlier.len()..=last {
            self.link(self.slot(self.ngram_ending_at(position).map(|at| &tokens[at])), position);
        }
    }

    fn link(&mut self, slot: usize, position: usize) {
        self.earlier.push(std::mem::replace(&mut self.latest[slot], position as u32 + 1));
    }

    fn follow(&mut self, tokens: &Tokens, position: usize) -> Option<Match> {
        let Match { next, len } = self.current?;
        let right = tokens[next] == tokens[position];
        let odds = &mut self.odds[class(len)];
        *odds += LEARNING_RATE * (f32::from(right) - *odds);
        right.then_some(Match { next: next + 1, len: len + 1 })
    }

    /// The longest match that ends at `position`, and of those the latest.
    fn search(&self, tokens: &Tokens, position: usize) -> Option<Match> {
        let before = |end: usize| Some(self.earlier[end - 1] as usize).filter(|&next| next > 0);
        let mut best = Match { next: 0, len: 0 };
        for next in std::iter::successors(before(position + 1), |&next| before(next)).take(CANDIDATES) {
            let same = |back: &usize| tokens[next - 1 - back] == tokens[position - back];
            let len = (0..self.longest_match.min(next)).take_while(same).count();
            if len > best.len {
                best = Match { next, len };
            }
        }
        (best.len >= self.shortest_match).then_some(best)
    }
}

fn class(len: usize) -> usize {
    (len.ilog2() as usize).min(USUAL_ODDS.len() - 1)
}
