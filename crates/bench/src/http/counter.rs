//! Counts tokens with a tokenizer file, or through the server's `/tokenize`.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use paceline_core::read_text_file;
use serde_json::json;
use tokenizers::Tokenizer;

use super::Client;

pub enum TokenCounter {
    Local(Box<Tokenizer>),
    Server,
}

impl TokenCounter {
    /// `path` is a `tokenizer.json`, or its folder.
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join("tokenizer.json") } else { path.into() };
        let mut tokenizer: Tokenizer = serde_json::from_str(&read_text_file(&file)?)
            .with_context(|| format!("{} is not a tokenizer (--tokenizer)", file.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Self::Local(Box::new(tokenizer)))
    }

    pub async fn count(&self, client: &Client, model: &str, text: &str) -> Option<usize> {
        match self {
            Self::Local(tokenizer) => Some(tokenizer.encode_fast(text, false).ok()?.len()),
            Self::Server => {
                // vLLM reads `prompt`, and llama.cpp `content`.
                let body = json!({"model": model, "prompt": text, "content": text, "add_special_tokens": false});
                let answer = client.json(client.address.root("/tokenize"), Some(&body)).await.ok()?;
                answer["tokens"].as_array().map(Vec::len)
            }
        }
    }
}
