//! One sequence's tokens, and where they are in the cache.

use std::mem::offset_of;
use std::sync::Arc;

use paceline_core::{BlockTable, SequenceId};

use super::hash::BlockHash;
use super::held_states::HeldStates;
use super::tables::Tables;
use crate::prefetch::prefetch_end;
use crate::tokens::Tokens;

/// The fields that every step uses come first.
#[repr(C)]
pub struct Context {
    pub id: SequenceId,
    pub tokens: Tokens,
    /// The positions that are in the cache, or will be after the steps in flight.
    pub scheduled: usize,
    pub(super) tables: Tables,
    /// The leading blocks that other sequences may be filling too.
    pub(super) shared_blocks: usize,
    /// The leading blocks that have been offered to the index.
    pub(super) published_blocks: usize,
    pub(super) states: HeldStates,
    /// Its prompt is still to be scored. That takes logits, so no position may come from the cache.
    pub needs_prompt_logits: bool,
    /// The prompt tokens that the prefix cache gave it before any preemption. `None` until its first admission.
    pub(super) cached_tokens: Option<usize>,
    /// The tokens that it is expected to find in the cache.
    pub(super) expected_hits: usize,
    /// The blocks of those that other sequences hold, and that it can therefore share at no cost to the pool.
    pub(super) expected_shared: usize,
    /// It has been preempted, so what it finds in the cache may be its own work.
    pub(super) resumed: bool,
    /// Whether it continues an earlier request's conversation. Only known for an admitted prompt's first choice.
    pub(super) returning: Option<bool>,
    /// The hash before its first block, then that of each full block so far.
    hashes: Vec<BlockHash>,
}

impl Context {
    pub const HOT_BYTES: usize = offset_of!(Self, states);

    pub fn new(id: SequenceId, tokens: Tokens, root: BlockHash, needs_prompt_logits: bool, has_grammar: bool) -> Self {
        Self {
            id,
            tokens,
            scheduled: 0,
            needs_prompt_logits,
            tables: Tables::default(),
            states: HeldStates::new(has_grammar),
            cached_tokens: None,
            expected_hits: 0,
            expected_shared: 0,
            resumed: false,
            returning: None,
            shared_blocks: 0,
            published_blocks: 0,
            hashes: vec![root],
        }
    }

    pub fn was_admitted(&self) -> bool {
        self.cached_tokens.is_some()
    }

    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens.unwrap_or(0)
    }

    /// The first position that it is expected still to compute.
    pub fn expected_position(&self) -> usize {
        self.scheduled.max(self.expected_hits)
    }

    pub fn expected_shared_blocks(&self) -> usize {
        self.expected_shared
    }

    pub fn held_blocks(&self) -> usize {
        self.tables.held() + self.states.blocks()
    }

    pub fn tables(&self) -> Arc<[BlockTable]> {
        self.tables.share()
    }

    /// Prefetches what each step changes outside the context itself.
    pub fn prefetch_parts(&self) {
        prefetch_end(&self.tokens.output);
        self.tables.prefetch();
    }

    /// Of the blocks that it has filled, or has looked for.
    pub(super) fn hashes(&self) -> &[BlockHash] {
        &self.hashes[1..]
    }

    pub(super) fn hash_blocks(&mut self, blocks: usize, block_size: usize) {
        self.hashes.reserve(blocks.saturating_sub(self.hashes().len()));
        for index in self.hashes().len()..blocks {
            let positions = index * block_size..(index + 1) * block_size;
            let images = self.tokens.images_within(positions.clone()).iter();
            let starting = images.filter(|placed| placed.positions.start >= positions.start);
            self.hashes
                .push(starting.fold(self.hashes[index], BlockHash::with_image).child(self.tokens.parts(positions)));
        }
    }
}
