//! One sequence's tokens as text, up to whatever stops it.

use std::sync::Arc;

use paceline_core::{Delta, EndReason, Output, TokenId, TokenMask};

use crate::stops::StopScanner;
use crate::{Tokenizer, Utf8Stream};

/// What all choices of a request share.
#[derive(Clone, Debug, Default)]
pub struct OutputRules {
    /// None of them is empty.
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<TokenId>,
    /// Whether the text ends with the string or token that stopped it.
    pub include_stop: bool,
    pub show_control_tokens: bool,
    /// Nothing stops a sequence until it has this many tokens; the mask keeps stop tokens out.
    pub min_tokens: Option<(usize, TokenMask)>,
}

impl OutputRules {
    /// Whether a generated token's bytes go into the text.
    pub fn shows(&self, token: TokenId, tokenizer: &Tokenizer) -> bool {
        (self.show_control_tokens || !tokenizer.is_control(token))
            && (self.include_stop || !self.stop_tokens.contains(&token))
    }
}

pub struct TextOutput {
    tokenizer: Arc<Tokenizer>,
    rules: Arc<OutputRules>,
    characters: Utf8Stream,
    scanner: StopScanner,
    tokens: usize,
}

impl TextOutput {
    pub fn new(tokenizer: &Arc<Tokenizer>, rules: &Arc<OutputRules>, prompt: &[TokenId]) -> Self {
        // An unfinished character has at most three bytes, and so at most three tokens.
        let tail: Vec<u8> =
            prompt[prompt.len().saturating_sub(3)..].iter().flat_map(|&token| tokenizer.bytes(token)).collect();
        Self {
            tokenizer: Arc::clone(tokenizer),
            rules: Arc::clone(rules),
            characters: Utf8Stream::after(&tail),
            scanner: StopScanner::default(),
            tokens: 0,
        }
    }

    fn mask_before_minimum(&self) -> Option<&TokenMask> {
        self.rules.min_tokens.as_ref().filter(|(minimum, _)| self.tokens < *minimum).map(|(_, mask)| mask)
    }
}

impl Output for TextOutput {
    fn push(&mut self, token: TokenId, Delta { text }: &mut Delta) -> Option<EndReason> {
        let may_stop = self.mask_before_minimum().is_none();
        self.tokens += 1;
        let rules = &*self.rules;
        if rules.shows(token, &self.tokenizer) {
            let mut new_text = String::new();
            self.characters.push(&self.tokenizer.bytes(token), &mut new_text);
            self.scanner.append(&new_text);
        }
        if may_stop && self.scanner.cut_at_stop(&rules.stop_strings, rules.include_stop, text) {
            // The start of a character after the stop string is no part of the reply.
            self.characters = Utf8Stream::default();
            return Some(EndReason::Stop);
        }
        self.scanner.release(&rules.stop_strings, text);
        rules.stop_tokens.contains(&token).then_some(EndReason::Stop)
    }

    fn flush(&mut self, Delta { text }: &mut Delta) {
        self.scanner.flush(text);
        self.characters.flush(text);
    }

    fn mask(&self) -> Option<TokenMask> {
        self.mask_before_minimum().cloned()
    }
}
