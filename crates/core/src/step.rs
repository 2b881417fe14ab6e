use std::sync::Arc;

use crate::{BlockCopy, BlockTable, Sampling, SequenceId, TokenId};

/// One forward pass over a flat batch of tokens: all that a runner sees.
///
/// A row may attend to positions that an earlier row of the same step writes.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub rows: Vec<Row>,
    /// Copied to host memory first.
    pub saves: Vec<BlockCopy>,
    /// Copied back from there next, before the rows run.
    pub restores: Vec<BlockCopy>,
}

impl Step {
    pub fn token_count(&self) -> usize {
        self.rows.iter().map(|row| row.input.token_count()).sum()
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Row {
    pub sequence: SequenceId,
    /// The position of the first input. Everything before it is in the KV cache.
    pub position: usize,
    pub input: Input,
    /// One for each group of layers. Each reaches at least from what its first input sees up to its last input.
    pub tables: Arc<[BlockTable]>,
    pub scoring: Option<Box<Scoring>>,
    pub draw: Option<Draw>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    Tokens(Vec<TokenId>),
    /// The token that the step before samples for this sequence, which the host has not seen yet.
    LastSampled,
}

impl Input {
    pub fn token_count(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::LastSampled => 1,
        }
    }
}

/// Asks how likely known tokens were: `targets[i]` follows the row's input `first + i`.
#[derive(Clone, Debug)]
pub struct Scoring {
    pub first: usize,
    pub targets: Vec<TokenId>,
    /// How many of the likeliest tokens to report beside each target.
    pub top: usize,
}

/// Asks for the token after a row's input.
#[derive(Clone, Debug)]
pub struct Draw {
    pub sampling: Sampling,
    /// With the token's position, the key of its random number.
    pub seed: u64,
    /// How many of the row's last inputs are guesses. The runner samples at each guess, and goes on
    /// for as long as it gets the guessed token. A masked row yields one token.
    pub drafts: usize,
    /// Present if `sampling` has penalties.
    pub history: Option<Box<History>>,
}

#[derive(Clone, Debug)]
pub struct History {
    pub prompt: Arc<[TokenId]>,
    /// The generated tokens before the row's input.
    pub output: Vec<TokenId>,
}

/// One entry for each row of the step.
pub type StepOutput = Vec<RowOutput>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowOutput {
    /// One for each target of the row's [`Scoring`].
    pub scores: Vec<Scores>,
    pub tokens: Vec<Sampled>,
    /// No token could be chosen: the logits were not numbers, or the mask allowed none.
    pub failed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub token: TokenId,
    pub scores: Option<Scores>,
}

/// A token's log-probability, and the likeliest tokens in its place, best first.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    pub logprob: f32,
    pub top: Vec<(TokenId, f32)>,
}
