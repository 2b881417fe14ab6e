//! The states of recurrent layers, which take blocks of the same pool as keys and values.
//!
//! A running sequence updates a state of its own in place, and has one more for each draft, to fall back on. Where the
//! pool has room, a row also writes checkpoints. These enter the index at its commit, under the hash of their prefix,
//! and are then evicted, kept and offloaded as any block is.

use std::ops::Range;
use std::sync::Arc;

use paceline_core::{BlockId, State, States};

use super::CacheManager;
use super::checkpoints::{Plan, Purpose};
use super::context::Context;
use super::held_states::Checkpoint;

impl CacheManager {
    /// Takes the states for as many of `drafts` as leave `spare` blocks available, and returns that number.
    pub fn make_room_for_drafts(&mut self, context: &mut Context, drafts: usize, spare: usize) -> usize {
        if drafts == 0 || !self.has_states() {
            return drafts;
        }
        let reserved = context.states.reserved();
        while context.states.own.len() < reserved + drafts && self.shape.state_blocks + spare <= self.pool.available() {
            let state = self.allocate_state(context);
            context.states.own.push((None, state));
        }
        drafts.min(context.states.own.len() - reserved)
    }

    /// For a row with these inputs. `drafts` is `Some` if it samples.
    pub fn row_states(
        &mut self,
        context: &mut Context,
        inputs: Range<usize>,
        drafts: Option<usize>,
        spare: usize,
    ) -> Option<Arc<States>> {
        if !self.has_states() {
            return None;
        }
        // These are of a row whose draw was taken back.
        let stale = context.states.take_checkpoints(|position| position > inputs.start);
        self.free(context.id, stale);
        if self.prefix_caching {
            self.add_checkpoints(context, inputs.start..inputs.end + drafts.unwrap_or(0), spare);
        }
        Some(context.states.row(inputs, drafts))
    }

    /// `checkpoint` is the one that it starts from, if any. The other layers have `cached_blocks` of its prompt.
    pub(super) fn admit_states(&mut self, context: &mut Context, checkpoint: Vec<BlockId>, cached_blocks: usize) {
        context.states.plan = Plan { len: context.tokens.len(), branch: cached_blocks * self.shape.block_size };
        if !checkpoint.is_empty() {
            context.states.start_from(context.scheduled, checkpoint.into());
        }
        context.states.own = (0..context.states.reserved()).map(|_| (None, self.allocate_state(context))).collect();
    }

    /// Takes the furthest checkpoint that others have left on a running prompt's way, and returns the position at
    /// which the prompt is to go on.
    pub(super) fn take_late_checkpoint(&mut self, context: &mut Context) -> usize {
        let block_size = self.shape.block_size;
        let first = context.scheduled / block_size;
        let hashes = &context.hashes()[..context.hashes().len().min(self.reusable_blocks(context))];
        let is_filled =
            |&index: &usize| (0..self.groups.count()).all(|group| self.pool.has(hashes[index].in_group(group)));
        let Some(last) = (first..hashes.len()).take_while(is_filled).last() else { return context.scheduled };
        let has_checkpoint = |&index: &usize| self.groups.state_hashes(hashes[index]).all(|hash| self.pool.has(hash));
        let found = (first..=last).rfind(has_checkpoint).map(|index| (index, hashes[index]));
        context.states.plan.branch = (last + 1) * block_size;

        // Taking it holds one more state, which must not use up the blocks that admission has promised to others.
        let Some((index, hash)) = found.filter(|_| self.pool.available() >= self.shape.state_blocks) else {
            return context.scheduled;
        };
        let state =
            self.groups.state_hashes(hash).map(|hash| self.pool.share(hash).expect("an indexed block")).collect();
        context.states.start_from((index + 1) * block_size, state);
        (index + 1) * block_size
    }

    /// Whether another prompt is on its way and no further back, so that waiting will bring it a checkpoint.
    pub(super) fn follows_another(&self, context: &Context) -> bool {
        let way = context.scheduled / self.shape.block_size..self.reusable_blocks(context);
        let mut ahead = self.blocks_ahead.iter().flatten().filter(|&&(other, ..)| other != context.id);
        ahead.any(|&(_, index, hash)| way.contains(&index) && context.hashes().get(index) == Some(&hash))
    }

    /// For a prompt whose chunk has just been scheduled.
    pub(super) fn note_blocks_ahead(&mut self, context: &Context) {
        if !self.has_states() || !self.prefix_caching {
            return;
        }
        let block_size = self.shape.block_size;
        let unwritten = context.states.checkpoints.iter().filter(|checkpoint| checkpoint.purpose.is_some());
        let indices =
            unwritten.map(|checkpoint| checkpoint.position / block_size - 1).chain([context.scheduled / block_size]);
        let ahead = indices.filter_map(|index| Some((context.id, index, *context.hashes().get(index)?)));
        self.blocks_ahead.back_mut().expect("the next step's list").extend(ahead);
    }

    /// Comes after the blocks of the first `computed` positions have been published.
    pub(super) fn commit_states(&mut self, context: &mut Context, computed: usize) {
        if !self.has_states() {
            return;
        }
        for index in 0..context.states.checkpoints.len() {
            let Checkpoint { position, state, purpose } = &mut context.states.checkpoints[index];
            if let Some(purpose) = purpose.take_if(|_| *position <= computed) {
                let blocks = *position / self.shape.block_size;
                let state = Arc::clone(state);
                self.publish_checkpoint(context, blocks, &state, purpose);
            }
        }
        // A row in flight begins at `computed` or later, so it uses none of these.
        let scheduled = context.scheduled;
        let mut unneeded = context.states.take_checkpoints(|position| position < computed || position > scheduled);
        if scheduled == computed {
            unneeded.extend(context.states.take_extra(computed));
        }
        self.pool.release(context.id, &unneeded);
    }

    fn add_checkpoints(&mut self, context: &mut Context, positions: Range<usize>, spare: usize) {
        for (position, purpose) in context.states.plan.between(positions.start, positions.end, self.shape.block_size) {
            let room = if purpose == Purpose::Guess { self.pool.unused() } else { self.pool.available() };
            if self.shape.state_blocks + spare <= room {
                let state = self.allocate_state(context);
                context.states.checkpoints.push(Checkpoint { position, state, purpose: Some(purpose) });
            }
        }
    }

    fn publish_checkpoint(&mut self, context: &mut Context, blocks: usize, state: &[BlockId], purpose: Purpose) {
        let hashes_after = |context: &Context, blocks: usize| self.groups.state_hashes(context.hashes()[blocks - 1]);
        self.pool.publish_full(&state.iter().copied().zip(hashes_after(context, blocks)).collect::<Vec<_>>());
        match purpose {
            Purpose::PromptEnd => context.states.at_prompt_end.push(blocks),
            Purpose::Reply => {
                if let Some(outdated) = context.states.in_reply.replace(blocks).filter(|&earlier| earlier < blocks) {
                    self.pool.prefetch(hashes_after(context, outdated));
                    hashes_after(context, outdated).for_each(|hash| self.pool.forget(hash));
                }
            }
            Purpose::Branch | Purpose::Guess => {}
        }
    }

    fn allocate_state(&mut self, context: &Context) -> State {
        self.pool.make_room(self.shape.state_blocks);
        (0..self.shape.state_blocks).map(|_| self.pool.allocate(context.id)).collect()
    }
}
