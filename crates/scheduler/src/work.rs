//! What a step does, in the counts that its time depends on.

use std::iter::Sum;
use std::ops::Add;

use paceline_core::{LayerGroups, Row, Step};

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
    /// For a model without windows.
    pub fn new(position: usize, tokens: usize, draws: usize) -> Self {
        let pairs = tokens * position + tokens * (tokens + 1) / 2;
        Self { tokens, draws, context: position + tokens, pairs, copies: 0 }
    }

    pub fn in_groups(groups: LayerGroups, position: usize, tokens: usize, draws: usize) -> Self {
        let (LayerGroups { full, sliding, window }, whole) = (groups, Self::new(position, tokens, draws));
        if sliding == 0 {
            return whole;
        }
        let within_first_window = window.saturating_sub(position).min(tokens);
        let pairs = Self::new(position, within_first_window, 0).pairs + (tokens - within_first_window) * window;
        let mean = |of_full: usize, of_sliding: usize| (full * of_full + sliding * of_sliding) / groups.count();
        Self {
            context: mean(whole.context, position.min(window - 1) + tokens),
            pairs: mean(whole.pairs, pairs),
            ..whole
        }
    }

    /// For a model without windows.
    pub fn of_row(row: &Row) -> Self {
        Self::of_row_in(LayerGroups::ONE, row)
    }

    pub fn of_step(groups: LayerGroups, step: &Step) -> Self {
        let rows = step.rows.iter().map(|row| Self::of_row_in(groups, row));
        Self { copies: step.saves.len() + step.restores.len(), ..rows.sum() }
    }

    pub(crate) fn of_row_in(groups: LayerGroups, row: &Row) -> Self {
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
