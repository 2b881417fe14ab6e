use paceline_core::{Delta, EndReason, Sampled, Scores};
use paceline_scheduler::Timeline;

/// What one step added to one choice. A choice's first update comes with its first token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    pub choice: usize,
    /// On a choice's first update, if asked for: the scores of its prompt from the second token on.
    pub prompt_scores: Vec<Scores>,
    pub tokens: Vec<Sampled>,
    pub delta: Delta,
    pub end: Option<EndReason>,
    /// The request's prompt tokens that have come from the prefix cache so far.
    pub cached_tokens: usize,
    /// On the request's last update.
    pub timeline: Option<Box<Timeline>>,
}

impl Update {
    /// Appends a later update of the same choice.
    pub fn extend(&mut self, later: Self) {
        self.prompt_scores.extend(later.prompt_scores);
        self.tokens.extend(later.tokens);
        self.delta.extend(later.delta);
        (self.choice, self.end) = (later.choice, later.end);
        (self.cached_tokens, self.timeline) = (later.cached_tokens, later.timeline);
    }
}

/// Why a request that was accepted cannot be finished.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the engine has stopped: {0}")]
    EngineStopped(String),
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("no token could be chosen: the model's logits are not finite, or every token is forbidden")]
    NoToken,
    /// The request's own rules for its reply, such as a grammar, cannot be followed.
    #[error("{0}")]
    Output(String),
}
