//! The model's vocabulary as llguidance sees it.

use std::sync::Arc;

use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use paceline_core::TokenId;

use crate::Tokenizer;

/// The trie has no room for longer ones.
const MAX_TOKEN_BYTES: usize = 255;
/// Text that a grammar forces is tokenized at each step, so a long one is split in a quicker way.
const MAX_SPELT_BYTES: usize = 512;

struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

/// Its end token is one of its own, numbered `vocab_size`, since each request has its own stop tokens.
/// An id that only pads the model's vocabulary has no bytes, and is never allowed.
pub fn environment(tokenizer: &Arc<Tokenizer>, vocab_size: usize) -> TokEnv {
    let special = |text: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], text].concat();
    let word = |token: TokenId| match tokenizer.bytes(token) {
        bytes if bytes.len() >= MAX_TOKEN_BYTES || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
        bytes if tokenizer.is_control(token) => special(&bytes),
        bytes => bytes,
    };
    let end = vocab_size as u32;
    let words: Vec<Vec<u8>> = (0..end).map(TokenId).map(word).chain([special(b"<|end of grammar|>")]).collect();
    Arc::new(Vocabulary {
        trie: TokTrie::from(&TokRxInfo::new(end + 1, end), &words),
        tokenizer: Arc::clone(tokenizer),
    })
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Forced text gets the tokens that the model is used to, and that the next turn's prompt will have.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_SPELT_BYTES);
        let usual = text.and_then(|text| self.tokenizer.spell(text));
        let usual = usual.map(|tokens| tokens.into_iter().map(|token| token.0).collect::<Vec<_>>());
        // Text that looks like a control token must stay text.
        usual.filter(|tokens| self.trie.decode_raw(tokens) == bytes).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
