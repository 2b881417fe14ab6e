//! The recurrent states that one sequence holds.

use std::ops::Range;
use std::sync::Arc;

use paceline_core::{BlockId, State, StateWrite, States};
use smallvec::SmallVec;

use super::checkpoints::{Plan, Purpose};
use crate::prefetch::{prefetch, prefetch_counts};

/// Empty without recurrent layers, and while the sequence does not run.
#[derive(Default)]
pub(super) struct HeldStates {
    /// It may have to compute its last input again, so it needs the state before that too.
    keeps_previous: bool,
    /// Those that only it writes, each with the position that it has reached, if that is of any use.
    pub own: SmallVec<[(Option<usize>, State); 1]>,
    /// Shared by the rows that take one token and update its only state in place, as most do.
    in_place: Option<Arc<States>>,
    /// Those that it writes for the index, or has taken from there.
    pub checkpoints: Vec<Checkpoint>,
    pub plan: Plan,
    /// The checkpoints that it has left, each as the number of blocks before it.
    pub at_prompt_end: Vec<usize>,
    pub in_reply: Option<usize>,
}

pub(super) struct Checkpoint {
    pub position: usize,
    pub state: State,
    /// `None` once it is in the index.
    pub purpose: Option<Purpose>,
}

impl HeldStates {
    pub fn new(keeps_previous: bool) -> Self {
        Self { keeps_previous, ..Self::default() }
    }

    /// How many of its own it has for as long as it runs.
    pub fn reserved(&self) -> usize {
        1 + usize::from(self.keeps_previous)
    }

    pub fn blocks(&self) -> usize {
        self.own.first().map_or(0, |(_, state)| state.len() * (self.own.len() + self.checkpoints.len()))
    }

    /// For a checkpoint from the index.
    pub fn start_from(&mut self, position: usize, state: State) {
        self.checkpoints.push(Checkpoint { position, state, purpose: None });
    }

    /// The checkpoints at which the conversation may go on.
    pub fn for_next_turn(&self) -> impl Iterator<Item = usize> {
        self.at_prompt_end.iter().copied().chain(self.in_reply)
    }

    /// Decides what a row reads and writes. `drafts` is `Some` if it samples, and it may then have to go on from any of
    /// them. The checkpoints that it writes have been added already.
    pub fn row(&mut self, inputs: Range<usize>, drafts: Option<usize>) -> Arc<States> {
        let is_plain = inputs.len() == 1 && drafts == Some(0) && !self.keeps_previous && self.checkpoints.is_empty();
        match &mut self.own[..] {
            [(Some(position), state)] if is_plain && *position == inputs.start => {
                *position = inputs.end;
                let write = || StateWrite { after: 1, state: Arc::clone(state) };
                let new = || Arc::new(States { read: Some(Arc::clone(state)), writes: vec![write()] });
                Arc::clone(self.in_place.get_or_insert_with(new))
            }
            _ => Arc::new(self.any_row(inputs, drafts)),
        }
    }

    pub fn prefetch(&self) {
        prefetch(self);
        self.in_place.iter().for_each(prefetch_counts);
    }

    fn any_row(&mut self, inputs: Range<usize>, drafts: Option<usize>) -> States {
        let start = inputs.start;
        let checkpoint_at = |position| self.checkpoints.iter().find(|checkpoint| checkpoint.position == position);
        let first_kept = inputs.end - usize::from(self.keeps_previous && drafts.is_some());
        let own_read = self.own.iter().position(|&(position, _)| position == Some(start));
        let read = checkpoint_at(start).map(|checkpoint| &checkpoint.state).or(own_read.map(|own| &self.own[own].1));
        assert!(read.is_some() || start == 0, "a sequence has lost its state");
        let read = read.cloned();

        let write = |position: usize, state: &State| StateWrite { after: position - start, state: Arc::clone(state) };
        let ahead = self.checkpoints.iter().filter(|checkpoint| checkpoint.position > start);
        let mut writes: Vec<_> = ahead.map(|checkpoint| write(checkpoint.position, &checkpoint.state)).collect();
        let mut wanted = (first_kept.max(start + 1)..=inputs.end + drafts.unwrap_or(0))
            .filter(|&position| checkpoint_at(position).is_none());
        // Writing in place comes first, since that memory has just been read.
        let others = (0..self.own.len()).filter(|&own| Some(own) != own_read);
        for own in own_read.filter(|_| first_kept > start).into_iter().chain(others) {
            let (position, state) = &mut self.own[own];
            *position = wanted.next();
            writes.extend(position.map(|position| write(position, state)));
        }
        assert!(wanted.next().is_none(), "a row has too few states");
        writes.sort_unstable_by_key(|write| write.after);
        States { read, writes }
    }

    /// Takes out the states that it had for drafts, but for the one at `position`.
    pub fn take_extra(&mut self, position: usize) -> Vec<BlockId> {
        let reserved = self.reserved();
        if self.own.len() <= reserved {
            return Vec::new();
        }
        self.in_place = None;
        self.own.sort_by_key(|&(own, _)| own != Some(position));
        blocks_of(self.own.drain(reserved..).map(|(_, state)| state))
    }

    pub fn take_checkpoints(&mut self, is_unneeded: impl Fn(usize) -> bool) -> Vec<BlockId> {
        let unneeded = self.checkpoints.extract_if(.., |checkpoint| is_unneeded(checkpoint.position));
        blocks_of(unneeded.map(|checkpoint| checkpoint.state))
    }

    /// Empties it.
    pub fn take(&mut self) -> Vec<BlockId> {
        self.in_place = None;
        let mut blocks = self.take_checkpoints(|_| true);
        blocks.extend(blocks_of(self.own.drain(..).map(|(_, state)| state)));
        blocks
    }
}

fn blocks_of(states: impl Iterator<Item = State>) -> Vec<BlockId> {
    let mut blocks = Vec::new();
    states.for_each(|state| blocks.extend_from_slice(&state));
    blocks
}
