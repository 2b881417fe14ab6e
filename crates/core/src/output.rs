use crate::{TokenId, TokenMask};

/// Why a sequence ended. Of a request's choices, the greatest reason is the request's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EndReason {
    Stop,
    Length,
    ToolCalls,
    Cancelled,
    Error,
}

impl EndReason {
    pub const ALL: [Self; 5] = [Self::Stop, Self::Length, Self::ToolCalls, Self::Cancelled, Self::Error];

    /// The name in `finish_reason` and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
            Self::Cancelled => "cancelled",
            Self::Error => "error",
        }
    }
}

/// What some tokens add to a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// Empty while text is held back.
    pub text: String,
}

impl Delta {
    pub fn extend(&mut self, later: Self) {
        self.text.push_str(&later.text);
    }
}

/// Turns one sequence's tokens into what its client sees. It runs before the scheduler commits a
/// step, so the timeline has the client's token counts and end reasons.
pub trait Output: Send {
    /// Takes the next token and appends to `delta` what can no longer change.
    /// Returns a reason if the token ends the sequence.
    fn push(&mut self, token: TokenId, delta: &mut Delta) -> Option<EndReason>;

    /// Appends whatever is still held back, once the sequence has ended.
    fn flush(&mut self, delta: &mut Delta);

    /// The tokens that may come next, or `None` for all.
    fn mask(&self) -> Option<TokenMask>;
}
