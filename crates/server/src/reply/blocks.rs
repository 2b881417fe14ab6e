//! A reply as a list of blocks that open, grow and close, as in responses and messages.

use paceline_core::{Delta, EndReason, Part};
use paceline_engine::Update;

use super::Usage;

pub struct Blocks {
    pub usage: Usage,
    pub end: Option<EndReason>,
    all: Delta,
    last_is_open: bool,
}

/// Each has its block's index.
pub enum Change {
    Open(usize),
    /// To a block's text, or to a call's arguments.
    Add(usize, String),
    Close(usize),
}

impl Blocks {
    pub fn new(usage: Usage) -> Self {
        Self { usage, end: None, all: Delta::default(), last_is_open: false }
    }

    pub fn parts(&self) -> &[Part] {
        &self.all.parts
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.all.stop_string.as_deref()
    }

    pub fn take(&mut self, update: Update) -> Vec<Change> {
        self.usage.add(&update);
        (self.end, self.all.stop_string) = (update.end, update.delta.stop_string);
        let mut changes = Vec::new();
        for part in update.delta.parts {
            let (Part::Reasoning(text) | Part::Text(text) | Part::Call { arguments: text, .. }) = &part;
            let (text, is_call, count) = (text.clone(), matches!(part, Part::Call { .. }), self.parts().len());
            self.all.push(part);
            if self.parts().len() > count {
                changes.extend(self.last_is_open.then(|| Change::Close(count - 1)));
                changes.push(Change::Open(count));
            }
            changes.push(Change::Add(self.parts().len() - 1, text));
            changes.extend(is_call.then_some(Change::Close(count)));
            self.last_is_open = !is_call;
        }
        if self.end.is_some() && self.parts().is_empty() {
            // Clients take the first block for granted.
            self.all.parts.push(Part::Text(String::new()));
            changes.extend([Change::Open(0), Change::Close(0)]);
        } else if self.last_is_open && self.end.is_some() {
            changes.push(Change::Close(self.parts().len() - 1));
        } else if self.last_is_open && changes.is_empty() {
            // So that clients can time a token whose text is held back.
            changes.push(Change::Add(self.parts().len() - 1, String::new()));
        }
        changes
    }
}
