//! Thinking that a model writes between two markers, before its answer.

mod splitter;

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Context;
use paceline_core::{Delta, Part, TokenId};

use self::splitter::Splitter;
use crate::{ModelText, Tokenizer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    open: &'static str,
    close: &'static str,
}

const THINK: ReasoningFormat = ReasoningFormat { open: "<think>", close: "</think>" };
const MISTRAL: ReasoningFormat = ReasoningFormat { open: "[THINK]", close: "[/THINK]" };

impl ReasoningFormat {
    pub(crate) fn detect(template: &str) -> Option<Self> {
        [THINK, MISTRAL].into_iter().find(|format| template.contains(format.open) || template.contains(format.close))
    }
}

/// By vLLM's names.
impl FromStr for ReasoningFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "qwen3" | "deepseek_r1" => Ok(THINK),
            "mistral" => Ok(MISTRAL),
            _ => Err("the reasoning parsers are qwen3, deepseek_r1 and mistral"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The model may still open its thinking.
    Undecided,
    Thinking,
    Answer,
}

/// A format, with the tokens that spell its markers.
pub struct Markers {
    format: ReasoningFormat,
    open: Vec<TokenId>,
    close: Vec<TokenId>,
}

impl Markers {
    pub fn new(format: ReasoningFormat, tokenizer: &Tokenizer) -> anyhow::Result<Self> {
        let spell = |marker| tokenizer.spell(marker).with_context(|| format!("the tokenizer cannot spell {marker}"));
        Ok(Self { format, open: spell(format.open)?, close: spell(format.close)? })
    }

    /// `continued` is the text of the message that the prompt ends inside.
    pub fn phase_after(&self, prompt: &str, continued: Option<&str>) -> Phase {
        let ReasoningFormat { open, close } = self.format;
        let prompt = prompt.trim_end();
        match continued.filter(|text| !text.trim().is_empty()) {
            Some(text) if text.rfind(open) > text.rfind(close) => Phase::Thinking,
            Some(_) => Phase::Answer,
            None if prompt.ends_with(open) => Phase::Thinking,
            None if prompt.ends_with(close) => Phase::Answer,
            None => Phase::Undecided,
        }
    }
}

#[derive(Clone)]
pub struct ThinkingRules {
    markers: Arc<Markers>,
    start: Phase,
    budget: Option<usize>,
    hidden: bool,
}

impl ModelText {
    /// `budget` is the most tokens of thinking, with its markers. Thinking that is `hidden` is counted, but not sent.
    /// `None` where the reply can have no thinking.
    pub fn thinking_rules(&self, start: Phase, budget: Option<usize>, hidden: bool) -> Option<ThinkingRules> {
        let markers = self.reasoning.clone().filter(|_| start != Phase::Answer)?;
        Some(ThinkingRules { markers, start, budget, hidden })
    }
}

/// One sequence's thinking, token by token.
pub(crate) struct Thinking {
    rules: ThinkingRules,
    splitter: Splitter,
    tokens: usize,
    /// Those of `tokens` that have been reported as thinking.
    reported: usize,
    /// Whether all tokens so far are those of the opening marker.
    opening: bool,
    /// How many of the closing marker's tokens came last.
    closing: usize,
}

impl Thinking {
    pub fn new(rules: &ThinkingRules, trims_answer: bool) -> Self {
        let splitter = Splitter::new(rules.markers.format, rules.start, trims_answer);
        Self { rules: rules.clone(), splitter, tokens: 0, reported: 0, opening: true, closing: 0 }
    }

    pub fn phase(&self) -> Phase {
        self.splitter.phase()
    }

    /// Whether `text` is a marker that would change the phase.
    pub fn awaits(&self, text: &[u8]) -> bool {
        self.splitter.awaited().is_some_and(|marker| marker.as_bytes() == text)
    }

    /// Takes a token and its text, and returns what it adds to the answer.
    pub fn push(&mut self, token: TokenId, text: &str, delta: &mut Delta) -> String {
        let before = self.phase();
        let answer = self.split(text, false, delta);
        let Markers { open, close, .. } = &*self.rules.markers;
        self.opening &= open.get(self.tokens) == Some(&token);
        self.closing = if close[self.closing] == token { self.closing + 1 } else { usize::from(close[0] == token) };
        self.closing %= close.len();
        self.tokens += 1;
        if before != Phase::Answer && self.splitter.has_thought() {
            delta.reasoning_tokens += self.tokens - std::mem::replace(&mut self.reported, self.tokens);
            delta.unseen_tokens += 1;
        } else if self.splitter.may_be_opening() {
            delta.unseen_tokens += 1;
        }
        answer
    }

    /// Takes the last text, and returns all that is left of the answer.
    pub fn finish(&mut self, text: &str, delta: &mut Delta) -> String {
        self.split(text, true, delta)
    }

    pub fn next_opener(&self) -> Option<TokenId> {
        self.rules.markers.open.get(self.tokens).copied().filter(|_| self.opening && self.phase() == Phase::Undecided)
    }

    /// The next token of the closing marker, once the budget has room for nothing else.
    pub fn forced_token(&self) -> Option<TokenId> {
        let rest = &self.rules.markers.close[self.closing..];
        (self.tokens + rest.len() >= self.rules.budget?).then_some(rest[0])
    }

    fn split(&mut self, text: &str, is_last: bool, delta: &mut Delta) -> String {
        let mut reasoning = String::new();
        let mut answer = String::new();
        self.splitter.push(text, &mut reasoning, &mut answer);
        if is_last {
            self.splitter.finish(&mut reasoning, &mut answer);
        }
        if !self.rules.hidden {
            delta.push(Part::Reasoning(reasoning));
        }
        answer
    }
}
