//! What `generation_config.json` sets for requests that say nothing.

use anyhow::{Context, Result, ensure};
use paceline_core::{Sampling, TokenId};
use serde::Deserialize;
use serde_json::Value;

use crate::files::Files;

#[derive(Clone, Debug, Default)]
pub struct GenerationDefaults {
    /// Every token that the generation config, the model's config or the tokenizer calls an end.
    pub eos_tokens: Vec<TokenId>,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct Generation {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
}

impl GenerationDefaults {
    pub(crate) fn new(files: &Files, tokenizer_eos: Option<TokenId>) -> Result<Self> {
        let cannot_use = |name: &str| format!("cannot use {}", files.folder.join(name).display());
        let mut defaults =
            Self::parse(&files.generation_config).with_context(|| cannot_use("generation_config.json"))?;
        // A multimodal model keeps its language model's settings apart.
        for config in [&files.config, &files.config["text_config"]] {
            defaults.eos_tokens.extend(eos_tokens(config).with_context(|| cannot_use("config.json"))?);
        }
        defaults.eos_tokens.extend(tokenizer_eos);
        defaults.eos_tokens.sort_unstable();
        defaults.eos_tokens.dedup();
        Ok(defaults)
    }

    fn parse(json: &Value) -> Result<Self> {
        let file = serde_path_to_error::deserialize::<_, Option<Generation>>(json)?.unwrap_or_default();
        let sampling = Sampling {
            temperature: if file.do_sample == Some(false) { 0.0 } else { file.temperature.unwrap_or(1.0) },
            top_p: file.top_p.unwrap_or(1.0),
            top_k: file.top_k.and_then(|top_k| top_k.try_into().ok()).unwrap_or(0),
            min_p: file.min_p.unwrap_or(0.0),
            repetition_penalty: file.repetition_penalty.unwrap_or(1.0),
            ..Sampling::default()
        };
        for (name, value, range) in [
            ("temperature", sampling.temperature, 0.0..=f32::MAX),
            ("top_p", sampling.top_p, 0.0..=1.0),
            ("min_p", sampling.min_p, 0.0..=1.0),
            ("repetition_penalty", sampling.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX),
        ] {
            ensure!(range.contains(&value), "{name} is out of range: {value}");
        }
        Ok(Self {
            eos_tokens: eos_tokens(json)?,
            sampling,
            max_tokens: file.max_new_tokens.filter(|&tokens| tokens > 0),
        })
    }
}

fn eos_tokens(config: &Value) -> Result<Vec<TokenId>> {
    let tokens = match &config["eos_token_id"] {
        Value::Null => Ok(Vec::new()),
        list @ Value::Array(_) => Vec::deserialize(list),
        single => TokenId::deserialize(single).map(|token| vec![token]),
    };
    tokens.context("eos_token_id must be a token id or a list of them")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sampling_comes_from_the_file_unless_it_turns_sampling_off() {
        let sampling = |json| GenerationDefaults::parse(&json).unwrap().sampling;
        assert_eq!(sampling(Value::Null), Sampling::default());
        let expected = Sampling { temperature: 0.6, top_k: 20, ..Sampling::default() };
        assert_eq!(sampling(json!({"temperature": 0.6, "top_k": 20, "top_p": null})), expected);
        assert_eq!(sampling(json!({"do_sample": false, "temperature": 0.6})), Sampling::greedy());
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value) in [("top_p", json!(7)), ("temperature", json!("hot")), ("eos_token_id", json!([2, "x"]))] {
            assert!(GenerationDefaults::parse(&json!({name: value})).unwrap_err().to_string().contains(name));
        }
    }
}
