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

/// Turns one sequence's tokens into what its client sees. It runs before the scheduler commits a
/// step, so the timeline has the client's token counts and end reasons.
pub trait Output: Send {
    /// Takes the next token and appends to `text` what can no longer change.
    /// Returns a reason if the token ends the sequence.
    fn push(&mut self, token: TokenId, text: &mut String) -> Option<EndReason>;

    /// Appends whatever is still held back, once the sequence has ended.
    fn flush(&mut self, text: &mut String);

    /// The tokens that may come next, or `None` for all.
    fn mask(&self) -> Option<TokenMask>;
}
