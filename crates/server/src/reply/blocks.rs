//! A reply as a list of blocks that open, grow and close, as in responses and messages.

use paceline_core::{EndReason, Part};
use paceline_engine::Update;

use super::Usage;

pub enum Block {
    Reasoning(String),
    Text(String),
    Call { name: String, arguments: String },
}

impl Block {
    /// Of a call, its arguments.
    pub fn text(&self) -> &str {
        let (Self::Reasoning(text) | Self::Text(text) | Self::Call { arguments: text, .. }) = self;
        text
    }
}

pub struct Blocks {
    pub usage: Usage,
    pub end: Option<EndReason>,
    pub stop_string: Option<String>,
    /// The last is open until the reply ends.
    all: Vec<Block>,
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
        Self { usage, end: None, stop_string: None, all: Vec::new() }
    }

    pub fn all(&self) -> &[Block] {
        &self.all
    }

    pub fn take(&mut self, update: Update) -> Vec<Change> {
        self.usage.add(&update);
        self.end = update.end;
        self.stop_string = update.delta.stop_string;
        let mut changes = Vec::new();
        update.delta.parts.into_iter().for_each(|part| self.add(part, &mut changes));
        match self.all.len().checked_sub(1) {
            Some(last) if self.end.is_some() => changes.push(Change::Close(last)),
            // So that clients can time a token whose text is held back.
            Some(last) if changes.is_empty() => changes.push(Change::Add(last, String::new())),
            // Clients take the first block for granted, unless they asked for no tokens.
            None if self.end.is_some() && self.usage.output > 0 => {
                self.all.push(Block::Text(String::new()));
                changes.extend([Change::Open(0), Change::Close(0)]);
            }
            _ => {}
        }
        changes
    }

    fn add(&mut self, part: Part, changes: &mut Vec<Change>) {
        let count = self.all.len();
        let block = match (self.all.last_mut(), part) {
            (Some(Block::Reasoning(text)), Part::Reasoning(more))
            | (Some(Block::Text(text)), Part::Text(more))
            | (Some(Block::Call { arguments: text, .. }), Part::Arguments(more)) => {
                text.push_str(&more);
                return changes.push(Change::Add(count - 1, more));
            }
            (_, Part::Reasoning(text)) => Block::Reasoning(text),
            (_, Part::Text(text) | Part::Arguments(text)) => Block::Text(text),
            (_, Part::Call { name, arguments }) => Block::Call { name, arguments },
        };
        changes.extend(count.checked_sub(1).map(Change::Close));
        changes.extend([Change::Open(count), Change::Add(count, block.text().to_owned())]);
        self.all.push(block);
    }
}
