//! Which blocks outlive one-off traffic: any prefix that is used again, and the whole context of a conversation that
//! has come back or waits for a tool.
//!
//! A request *comes back* if it contains a block that marks an earlier one: the last of that one's prompt, and one
//! that it computed itself. A system prompt that many share has no such block. Marks outlive their blocks, so a
//! conversation that was evicted before its second turn is still kept from then on.

use std::collections::VecDeque;
use std::time::Duration;

use ahash::HashSet;
use paceline_core::{EndReason, SequenceId};

use crate::Scheduler;
use crate::key::Key;
use crate::sequence::Sequence;

const MOST_MARKS: usize = 1 << 14;
/// A chat template may spell this many of a prompt's last tokens differently once the reply is history.
const UNSTABLE_TOKENS: usize = 8;

#[derive(Default)]
pub(crate) struct Marks {
    unused: HashSet<u64>,
    oldest_first: VecDeque<u64>,
}

impl Marks {
    fn add(&mut self, key: Key) {
        if self.oldest_first.len() == MOST_MARKS {
            self.oldest_first.pop_front().map(|oldest| self.unused.remove(&oldest));
        }
        self.unused.insert(key.short());
        self.oldest_first.push_back(key.short());
    }

    /// A mark counts once, since a conversation has one next turn.
    fn take(&mut self, keys: &[Key]) -> bool {
        keys.iter().rev().any(|key| self.unused.remove(&key.short()))
    }
}

impl Scheduler {
    /// For a prompt's first choice, when it is first admitted with `hits`.
    pub(crate) fn recognise(&mut self, id: SequenceId, hits: &[Key]) {
        let Some(until) = self.kept_until() else { return };
        let sequence = self.sequences.get_mut(&id).expect("a running sequence");
        sequence.returning = Some(self.marks.take(sequence.prefix.keys()));
        hits.iter().for_each(|&key| self.pool.keep(key, until));
    }

    /// For a sequence that has ended.
    pub(crate) fn keep_context(&mut self, sequence: &Sequence, reason: EndReason) {
        let (Some(until), keys, shape) = (self.kept_until(), sequence.prefix.keys(), self.pool.shape) else { return };
        let stable = sequence.text.prompt.len().saturating_sub(UNSTABLE_TOKENS) / shape.block_size;
        if let Some(returning) = sequence.returning {
            let first_own = sequence.cached_tokens.unwrap_or(0) / shape.block_size;
            let mark = keys.get(first_own.max(stable.saturating_sub(1))).or(keys.last().filter(|_| returning));
            mark.into_iter().for_each(|&key| self.marks.add(key));
        }
        if reason == EndReason::ToolCalls || sequence.returning == Some(true) {
            // The next turn may leave this one anywhere in the reply, so every window from the prompt's end on counts.
            for (index, key) in keys.iter().enumerate().rev() {
                let groups = (0..shape.groups.count()).filter(|&group| index >= shape.first_needed(group, stable));
                groups.for_each(|group| self.pool.keep(key.in_group(group), until));
            }
        }
    }

    fn kept_until(&self) -> Option<Duration> {
        (!self.config.keep_context.is_zero()).then(|| self.pool.now.saturating_add(self.config.keep_context))
    }
}
