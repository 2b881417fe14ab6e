//! What is sent, and when. A workload reads no clock, so both drivers play the same one.

mod arrivals;
mod chat;
mod mix;
mod shape;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub use self::arrivals::{Arrivals, random_starts};
pub use self::chat::{Chat, Role, Turn};
pub use self::mix::Mix;
pub use self::shape::{Lengths, Shape};

/// The tokens of a reply whose length nothing gives.
pub const USUAL_OUTPUT: usize = 64;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Made-up text. Two segments with the same key start with the same tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub key: u64,
    pub tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    Made(Vec<Segment>),
    Text(Arc<str>),
    Messages(Arc<Value>),
    Chat(Chat),
}

impl Prompt {
    /// Exact for made-up text, and a guess for the rest.
    pub fn tokens(&self) -> usize {
        match self {
            Self::Made(segments) => segments.iter().map(|segment| segment.tokens).sum(),
            Self::Text(text) => estimated_tokens(text),
            Self::Messages(messages) => estimated_tokens(&messages.to_string()),
            Self::Chat(chat) => chat.segments().map(|segment| segment.tokens).sum(),
        }
    }
}

pub fn estimated_tokens(text: &str) -> usize {
    const BYTES_PER_TOKEN: usize = 4;
    text.len().div_ceil(BYTES_PER_TOKEN)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ask {
    pub prompt: Prompt,
    pub output_len: usize,
    /// After the conversation's last reply.
    pub pause: Duration,
}

impl Ask {
    /// One that shares nothing with those of another `number`.
    pub fn made_up(number: usize, input_len: usize, output_len: usize) -> Self {
        let prompt = Prompt::Made(vec![Segment { key: key_of(number), tokens: input_len }]);
        Self { prompt, output_len, pause: Duration::ZERO }
    }
}

/// The turns that are still to come.
pub type Conversation = VecDeque<Ask>;

/// A request whose time has come. Its driver hands `rest` back when it ends.
pub struct Due {
    pub at: Duration,
    pub ask: Ask,
    pub rest: Conversation,
}

pub struct Workload {
    /// Differs between runs, and goes into all made-up text, so that no run finds another's prompts in a cache.
    pub key: u64,
    /// The most requests that it sends.
    pub requests: usize,
    conversations: Box<dyn Iterator<Item = Conversation>>,
    arrivals: Arrivals,
    /// Nothing is sent that would be due after this.
    pub deadline: Option<Duration>,
    /// By their time and then their order; each with whether it is a first turn.
    coming: BTreeMap<(Duration, usize), (Conversation, bool)>,
    scheduled: usize,
    sent: usize,
    in_flight: usize,
}

impl Workload {
    pub fn new(
        conversations: Box<dyn Iterator<Item = Conversation>>,
        arrivals: Arrivals,
        requests: usize,
        deadline: Option<Duration>,
        key: u64,
    ) -> Self {
        let (coming, scheduled, sent, in_flight) = Default::default();
        let mut workload =
            Self { key, requests, conversations, arrivals, deadline, coming, scheduled, sent, in_flight };
        match workload.arrivals {
            Arrivals::Closed { users: count } | Arrivals::Groups { size: count } => {
                (0..count.min(requests)).for_each(|_| workload.begin(Duration::ZERO));
            }
            Arrivals::Open(_) => workload.begin_next_arrival(),
        }
        workload
    }

    pub fn is_open_loop(&self) -> bool {
        matches!(self.arrivals, Arrivals::Open(_))
    }

    /// `None` if nothing more is due until a request ends.
    pub fn next_due(&self) -> Option<Duration> {
        self.coming.keys().next().map(|&(at, _)| at).filter(|_| self.sent < self.requests)
    }

    pub fn take_due(&mut self, now: Duration) -> Option<Due> {
        self.next_due().filter(|&at| at <= now)?;
        let ((at, _), (mut rest, first_turn)) = self.coming.pop_first()?;
        if first_turn {
            self.begin_next_arrival();
        }
        let ask = rest.pop_front()?;
        (self.sent, self.in_flight) = (self.sent + 1, self.in_flight + 1);
        Some(Due { at, ask, rest })
    }

    pub fn ended(&mut self, rest: Conversation, now: Duration, failed: bool) {
        // With only a time to stop them, users would flood a server that fails at once.
        let now = if failed && self.deadline.is_some() { now + PAUSE_AFTER_FAILURE } else { now };
        self.in_flight -= 1;
        match (rest.front(), &self.arrivals) {
            (Some(next), _) => self.schedule(now + next.pause, rest, false),
            (None, Arrivals::Closed { .. }) => self.begin(now),
            (None, &Arrivals::Groups { size }) if self.in_flight == 0 && self.coming.is_empty() => {
                (0..size).for_each(|_| self.begin(now));
            }
            (None, _) => {}
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn is_done(&self) -> bool {
        self.in_flight == 0 && self.next_due().is_none()
    }

    fn begin_next_arrival(&mut self) {
        if let Arrivals::Open(starts) = &mut self.arrivals
            && let Some(at) = starts.pop_front()
        {
            self.begin(at);
        }
    }

    fn begin(&mut self, at: Duration) {
        if let Some(conversation) = self.conversations.next() {
            self.schedule(at, conversation, true);
        }
    }

    fn schedule(&mut self, at: Duration, conversation: Conversation, first_turn: bool) {
        if self.deadline.is_none_or(|deadline| at <= deadline) {
            self.coming.insert((at, self.scheduled), (conversation, first_turn));
            self.scheduled += 1;
        }
    }
}

/// One key from several values.
pub fn key_of(parts: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish()
}
