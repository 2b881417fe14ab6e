//! Where a sequence's draft tokens come from.

mod acceptance;
mod device;
mod ngram;

use paceline_core::TokenId;

pub use self::acceptance::Acceptance;
pub use self::device::DeviceDraft;
use self::ngram::NgramLookup;
use crate::config::Speculation;
use crate::tokens::Tokens;

/// Guesses, on the host, at one sequence's next tokens. The scheduler decides how many of them a step checks.
pub trait Drafter: Send {
    /// Takes in the tokens that are new since the last call.
    fn observe(&mut self, tokens: &Tokens);

    /// Prefetches what the next call of `observe` reads first.
    fn prefetch(&self, tokens: &Tokens);

    /// Prefetches what it reads after that, once the first has arrived.
    fn prefetch_further(&self, tokens: &Tokens);

    /// The chance that draft number `index` is accepted if all before it are; 0 if there is no such draft.
    fn acceptance(&self, index: usize) -> f32;

    fn draft(&self, tokens: &Tokens, count: usize) -> Vec<TokenId>;
}

pub fn for_settings(settings: &Speculation) -> Box<dyn Drafter> {
    Box::new(NgramLookup::new(settings.shortest_match, settings.longest_match))
}
