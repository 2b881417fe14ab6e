//! A model whose KV entry at a position is a hash of the salt and all tokens up to there. A block that is
//! shared wrongly, freed early or written twice shows as a wrong entry.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use paceline_core::{CacheShape, Input, Row, SequenceId, TokenId};

/// So few that sequences often share prefixes by chance.
pub const VOCABULARY: u32 = 3;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub fn next_token(entry: u64, seed: u64) -> TokenId {
    TokenId((hash((entry, seed)) % u64::from(VOCABULARY)) as u32)
}

/// What a sequence generates when nothing else is going on.
pub struct Solo {
    pub root: u64,
    pub prompt_len: usize,
    /// The prompt and the reply.
    pub tokens: Vec<TokenId>,
    entries: Vec<u64>,
}

impl Solo {
    pub fn new(salt: &str, prompt: &[TokenId], seed: u64, reply_len: usize) -> Self {
        let (root, mut tokens, mut entries) = (hash(salt), prompt.to_vec(), Vec::new());
        for position in 0..prompt.len() + reply_len {
            let before = entries.last().copied().unwrap_or(root);
            if position >= prompt.len() {
                tokens.push(next_token(before, seed));
            }
            entries.push(hash((before, tokens[position])));
        }
        Self { root, prompt_len: prompt.len(), tokens, entries }
    }

    pub fn reply(&self) -> &[TokenId] {
        &self.tokens[self.prompt_len..]
    }
}

pub struct Device {
    blocks: Vec<Vec<Option<u64>>>,
    last_sampled: HashMap<SequenceId, TokenId>,
}

impl Device {
    pub fn new(cache: CacheShape) -> Self {
        Self { blocks: vec![vec![None; cache.block_size]; cache.blocks], last_sampled: HashMap::new() }
    }

    /// Runs a row, and returns the tokens that it draws.
    pub fn run(&mut self, row: &Row, solo: &Solo) -> Vec<TokenId> {
        let block_size = self.blocks[0].len();
        let locate = |position: usize| (row.tables[0].blocks[position / block_size].index(), position % block_size);
        for position in 0..row.position {
            let (block, slot) = locate(position);
            assert_eq!(self.blocks[block][slot], Some(solo.entries[position]), "position {position} of {row:?}");
        }
        let input = match &row.input {
            Input::Tokens(tokens) => tokens.clone(),
            Input::LastSampled => vec![self.last_sampled[&row.sequence]],
        };
        let mut entry = row.position.checked_sub(1).map_or(solo.root, |before| solo.entries[before]);
        let mut entries = Vec::new();
        for (position, &token) in (row.position..).zip(&input) {
            let (block, slot) = locate(position);
            entry = hash((entry, token));
            // Whatever followed a position is void once that position is written again.
            self.blocks[block][slot..].fill(None);
            self.blocks[block][slot] = Some(entry);
            entries.push(entry);
        }

        let Some(draw) = &row.draw else { return Vec::new() };
        if let Some(history) = &draw.history {
            assert_eq!(history.tokens, solo.tokens[..row.position]);
        }
        let mut drawn = Vec::new();
        for (index, &entry) in entries.iter().enumerate().skip(input.len() - 1 - draw.drafts) {
            drawn.push(next_token(entry, draw.seed));
            if input.get(index + 1) != drawn.last() {
                break;
            }
        }
        self.last_sampled.insert(row.sequence, drawn[drawn.len() - 1]);
        drawn
    }
}
