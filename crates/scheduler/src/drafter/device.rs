//! One sequence's standing with a draft that the runner has: a draft model, or a head.

use paceline_core::{CatchUp, DraftKind, Drafting};

use super::acceptance::Luck;
use crate::cache::{CacheManager, Context};

pub struct DeviceDraft {
    kind: DraftKind,
    pub luck: Luck,
    /// For a draft model with recurrent layers.
    pub state_slot: Option<usize>,
    /// The most tokens that a draft model is to read in its next row, if that has no guesses.
    pub to_read: usize,
    /// The positions that a draft model has read, and those whose blocks have been marked so.
    read: usize,
    marked: usize,
}

impl DeviceDraft {
    pub fn new(kind: DraftKind) -> Option<Box<Self>> {
        let new = || Self { kind, luck: Luck::default(), state_slot: None, to_read: 0, read: 0, marked: 0 };
        (kind != DraftKind::Ngram).then(new).map(Box::new)
    }

    pub fn restart(&mut self) {
        *self = Self { state_slot: None, to_read: 0, read: 0, marked: 0, ..*self };
    }

    /// The tokens that it must read for a guess, which is at least the last. `None` while it lacks a state.
    pub fn lag(&mut self, context: &Context, cache: &CacheManager) -> Option<usize> {
        let len = context.tokens.len();
        self.read = match self.kind {
            DraftKind::Model { state_slots: None } => cache.skip_drafted(context, self.read.min(len - 1)),
            // A state cannot go back.
            DraftKind::Model { .. } => self.state_slot.map(|_| if self.read < len { self.read } else { 0 })?,
            _ => len - 1,
        };
        Some(len - self.read)
    }

    /// Prefetches what [`DeviceDraft::lag`] reads.
    pub fn prefetch(&self, context: &Context, cache: &CacheManager) {
        let block_size = cache.shape().block_size;
        let may_skip = self.read / block_size < (context.tokens.len() - 1) / block_size;
        if may_skip && self.kind == (DraftKind::Model { state_slots: None }) {
            cache.prefetch_drafted(context, self.read);
        }
    }

    /// For a row whose known inputs reach `end`.
    pub fn for_row(
        &mut self,
        context: &Context,
        cache: &mut CacheManager,
        end: usize,
        guesses: usize,
    ) -> Option<Box<Drafting>> {
        let tokens = &context.tokens;
        let mut drafting = Drafting { guesses: guesses > 0, ..Drafting::default() };
        let to_read = std::mem::take(&mut self.to_read);
        if self.kind == DraftKind::Head {
            drafting.next_token = (end < tokens.len()).then(|| tokens[end]);
        } else if guesses > 0 || to_read > 0 {
            let position = self.read;
            self.read = if guesses > 0 { end } else { position + to_read };
            cache.mark_drafted(context, std::mem::replace(&mut self.marked, self.read)..self.read);
            let state_slot = self.state_slot.unwrap_or(0);
            drafting.catch_up = Some(CatchUp { position, tokens: tokens.copy(position..self.read), state_slot });
        }
        (drafting.guesses || drafting.next_token.is_some() || drafting.catch_up.is_some()).then(|| Box::new(drafting))
    }

    /// It has read each guess but the last, and those up to `computed` were right.
    pub fn after_guesses(&mut self, end: usize, guesses: usize, computed: usize) {
        if self.state_slot.is_none() {
            self.read = computed.min(end + guesses - 1);
        }
    }
}
