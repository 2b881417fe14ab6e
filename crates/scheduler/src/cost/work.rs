//! What a step does, in the counts that its time depends on.

use std::iter::Sum;
use std::ops::Add;

use paceline_core::{CacheKind, LayerGroups, Row, Step};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub tokens: usize,
    /// Rows of logits.
    pub draws: usize,
    /// Cached positions that attention reads, as a mean over the layers.
    pub context: usize,
    /// Pairs of a token and a position that it attends to, likewise.
    pub pairs: usize,
    /// Blocks that go to host memory or come from there.
    pub copies: usize,
}

impl Work {
    /// Of `tokens` inputs from `position` on, in a model whose layers all see the whole context.
    pub fn new(position: usize, tokens: usize, draws: usize) -> Self {
        let pairs = tokens * position + tokens * (tokens + 1) / 2;
        Self { tokens, draws, context: position + tokens, pairs, copies: 0 }
    }

    /// The same in any model.
    pub fn in_groups(groups: LayerGroups, position: usize, tokens: usize, draws: usize) -> Self {
        let whole = Self::new(position, tokens, draws);
        if groups == LayerGroups::ONE {
            return whole;
        }
        let mut context = 0;
        let mut pairs = 0;
        for (kind, alike) in groups.by_kind() {
            let own_pairs = match kind {
                CacheKind::Full => whole.pairs,
                CacheKind::Window(window) => {
                    let in_first_window = window.saturating_sub(position).min(tokens);
                    Self::new(position, in_first_window, 0).pairs + (tokens - in_first_window) * window
                }
            };
            context += alike.len() * (whole.context - kind.first_seen(position));
            pairs += alike.len() * own_pairs;
        }
        Self { context: context / groups.count(), pairs: pairs / groups.count(), ..whole }
    }

    pub fn of_step(groups: LayerGroups, step: &Step) -> Self {
        let rows = step.rows.iter().map(|row| Self::of_row(groups, row));
        Self { copies: step.saves.len() + step.restores.len(), ..rows.sum() }
    }

    pub(crate) fn of_row(groups: LayerGroups, row: &Row) -> Self {
        let scored = row.scoring.as_ref().map_or(0, |scoring| scoring.targets.len());
        let draws = scored + row.draw.as_ref().map_or(0, |draw| 1 + draw.drafts);
        Self::in_groups(groups, row.position, row.input.token_count(), draws)
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            draws: self.draws + other.draws,
            context: self.context + other.context,
            pairs: self.pairs + other.pairs,
            copies: self.copies + other.copies,
        }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
