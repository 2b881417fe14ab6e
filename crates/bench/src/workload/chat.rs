//! A conversation of a data set, sent as one request for each of the user's turns.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Segment, estimated_tokens, key_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Turn {
    pub role: Role,
    /// `None` is a placeholder for the server's reply, in a dataset that has only questions.
    pub text: Option<String>,
}

/// A conversation up to one of the user's turns.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    turns: Arc<[Turn]>,
    sent_turns: usize,
    /// The server's replies so far, which fill the placeholders.
    replies: Vec<Arc<str>>,
    /// The number of tokens requested for each reply.
    reply_len: usize,
}

impl Chat {
    pub fn new(turns: &Arc<[Turn]>, sent_turns: usize, reply_len: usize) -> Self {
        Self { turns: Arc::clone(turns), sent_turns, replies: Vec::new(), reply_len }
    }

    /// Adds the server's reply to the previous request, if the dataset has a placeholder for it.
    pub fn follow(&mut self, earlier: &Self, reply: &str) {
        if self.turns[earlier.sent_turns].text.is_none() {
            self.replies = earlier.replies.iter().cloned().chain([reply.into()]).collect();
        }
    }

    pub fn messages(&self) -> Value {
        let mut replies = self.replies.iter().map(|reply| &**reply);
        let message = |turn: &Turn| {
            let content = turn.text.as_deref().or_else(|| replies.next()).unwrap_or_default();
            json!({"role": turn.role, "content": content})
        };
        self.turns[..self.sent_turns].iter().map(message).collect()
    }

    /// One segment for each turn, so that the simulation sees the prefix that a conversation's requests share.
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.turns[..self.sent_turns].iter().map(|turn| Segment {
            key: key_of(turn),
            tokens: turn.text.as_deref().map_or(self.reply_len, estimated_tokens),
        })
    }
}
