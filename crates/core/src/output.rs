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
    /// In the order in which the model wrote them. There is none while text is held back.
    pub parts: Vec<Part>,
    /// Tokens that have turned out to be thinking, its markers included.
    pub reasoning_tokens: usize,
    /// Those of the new tokens that are thinking, or that may be the start of its marker.
    pub unseen_tokens: usize,
    /// The stop string that ended the reply.
    pub stop_string: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// A call of a tool. `arguments` is a JSON object; in a stream, the start of one.
    Call {
        name: String,
        arguments: String,
    },
    /// More of the last call's arguments.
    Arguments(String),
}

impl Delta {
    /// Joins `part` to the last one if it goes on from that.
    pub fn push(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (_, Part::Reasoning(more) | Part::Text(more) | Part::Arguments(more)) if more.is_empty() => {}
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Text(text)), Part::Text(more))
            | (Some(Part::Call { arguments: text, .. } | Part::Arguments(text)), Part::Arguments(more)) => {
                text.push_str(&more);
            }
            (_, part) => self.parts.push(part),
        }
    }

    pub fn extend(&mut self, later: Self) {
        later.parts.into_iter().for_each(|part| self.push(part));
        self.reasoning_tokens += later.reasoning_tokens;
        self.unseen_tokens += later.unseen_tokens;
        self.stop_string = later.stop_string;
    }

    pub fn text(&self) -> String {
        self.parts.iter().filter_map(|part| if let Part::Text(text) = part { Some(&**text) } else { None }).collect()
    }

    pub fn reasoning(&self) -> String {
        let parts = self.parts.iter();
        parts.filter_map(|part| if let Part::Reasoning(text) = part { Some(&**text) } else { None }).collect()
    }

    /// Each one's name and arguments.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parts.iter().filter_map(|part| match part {
            Part::Call { name, arguments } => Some((&**name, &**arguments)),
            _ => None,
        })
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

    /// The tokens that may come next, or `None` for all. It returns at once, even if the mask is not ready.
    fn mask(&self) -> Option<TokenMask>;

    /// Why no token may come next, if the output's own rules are the cause.
    fn failure(&self) -> Option<String> {
        None
    }
}
