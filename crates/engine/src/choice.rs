//! What the engine keeps for one sequence: its [`Output`], which may panic without harm to any other.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use paceline_core::{EndReason, Output, RowMasks, RowOutput, Scores, TokenId, TokenMask};
use paceline_scheduler::prefetch;

use crate::backlog::Backlog;
use crate::{Failure, Update};

/// Makes the output of the choice with the given number.
pub type MakeOutput = Arc<dyn Fn(usize) -> Box<dyn Output> + Send + Sync>;

pub struct Choice {
    output: OutputState,
    /// Kept for the choice's first update.
    pub prompt_scores: Vec<Scores>,
    /// Its row in the step in flight was sampled without its mask, so the token does not count.
    pub sits_out: bool,
    /// The masks that its row in flight draws with after each draft.
    draft_masks: RowMasks,
    pub backlog: Arc<Backlog>,
}

enum OutputState {
    /// An output can hold several masks, so it is not built while its choice waits in the queue.
    NotMade(MakeOutput, usize),
    Made(Box<dyn Output>),
    Panicked(String),
}

impl Choice {
    pub fn new(make: &MakeOutput, number: usize, backlog: &Arc<Backlog>) -> Self {
        // Most requests have one choice, whose output is thus made off the engine's thread.
        let output =
            if number == 0 { OutputState::Made(make(0)) } else { OutputState::NotMade(Arc::clone(make), number) };
        Self {
            output,
            prompt_scores: Vec::new(),
            sits_out: false,
            draft_masks: RowMasks::new(),
            backlog: Arc::clone(backlog),
        }
    }

    pub fn prefetch_parts(&self) {
        prefetch(&*self.backlog);
        if let OutputState::Made(output) = &self.output {
            prefetch(&**output);
        }
    }

    pub fn mask(&mut self) -> Option<TokenMask> {
        self.with_output(|output| output.mask())?
    }

    pub fn masks_after(&mut self, drafts: &[TokenId]) -> RowMasks {
        self.draft_masks = self.with_output(|output| output.masks_after(drafts)).unwrap_or_default();
        self.draft_masks.clone()
    }

    /// Feeds a row's tokens to its output, up to the one that ends it.
    pub fn read(&mut self, mut row: RowOutput, update: &mut Update) {
        self.prompt_scores.extend(row.scores);
        update.pooled = row.pooled;
        update.end = row.failed.then_some(EndReason::Error);
        if std::mem::take(&mut self.sits_out) {
            row.tokens.clear();
        }
        let mut taken = 0;
        let mut used = std::mem::take(&mut self.draft_masks).into_iter();
        // A token can bring a mask that was not foreseen. The row's later tokens were drawn without it, so they are dropped.
        while taken < row.tokens.len()
            && update.end.is_none()
            && (taken == 0 || is_same(self.mask(), used.next().flatten()))
        {
            let pushed = self.with_output(|output| output.push(row.tokens[taken].token, &mut update.delta));
            update.end = pushed.unwrap_or(Some(EndReason::Error));
            taken += 1;
        }
        update.tokens = row.tokens;
        update.tokens.truncate(taken);
    }

    /// Flushes the output into the choice's last update. Returns the failure to send instead, if there is one.
    pub fn finish(&mut self, update: &mut Update) -> Option<Failure> {
        let cause = self.with_output(|output| {
            output.flush(&mut update.delta);
            output.failure()
        });
        match &self.output {
            OutputState::Panicked(message) => Some(Failure::Panicked(message.clone())),
            _ if update.end == Some(EndReason::Error) => {
                Some(cause.flatten().map_or(Failure::NoToken, Failure::Output))
            }
            _ => None,
        }
    }

    /// `None` if the output has panicked, now or before.
    fn with_output<T>(&mut self, work: impl FnOnce(&mut dyn Output) -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(|| {
            if let OutputState::NotMade(make, number) = &self.output {
                self.output = OutputState::Made(make(*number));
            }
            let OutputState::Made(output) = &mut self.output else { return None };
            Some(work(&mut **output))
        }));
        result.unwrap_or_else(|payload| {
            self.output = OutputState::Panicked(panic_message(&*payload).to_owned());
            None
        })
    }
}

fn is_same(due: Option<TokenMask>, used: Option<TokenMask>) -> bool {
    match (due, used) {
        (Some(due), Some(used)) => due.is_ready() && used.is_ready() && due.words() == used.words(),
        (due, used) => due.is_none() && used.is_none(),
    }
}

pub fn panic_message(payload: &(dyn Any + Send)) -> &str {
    payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied()).unwrap_or("no message")
}
