//! `config.json`, checked and reduced to what the decoder needs.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use paceline_core::read_text_file;
use paceline_kernels::Heads;
use serde::Deserialize;
use serde_json::Value;

use crate::rope::Rope;

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context_len: usize,
    /// What the file says its weights are stored in.
    pub(crate) dtype: DType,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layers: usize,
    pub(crate) heads: Heads,
    pub(crate) norm_epsilon: f32,
    pub(crate) rope: Rope,
    pub(crate) tied_embeddings: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
}

/// What decides whether the rest of the file is ours to read.
#[derive(Deserialize)]
struct Kind {
    architectures: Option<Vec<String>>,
    model_type: Option<String>,
    quantization_config: Option<Value>,
}

/// Absent fields take the defaults of transformers' `LlamaConfig`.
#[derive(Deserialize)]
struct Llama {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&read_text_file(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// Of the matrices, which are nearly all of a model. A float, since a config may claim any size.
    pub(crate) fn parameters(&self) -> f64 {
        let layer = self.heads.qkv_width() + self.heads.query_width() + 3 * self.intermediate_size;
        let tables = if self.tied_embeddings { 1 } else { 2 };
        self.hidden_size as f64 * (self.layers as f64 * layer as f64 + (tables * self.vocab_size) as f64)
    }

    fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        serde_path_to_error::deserialize::<_, Kind>(&json)?.check()?;
        let llama: Llama = serde_path_to_error::deserialize(&json)?;
        let size = |value: NonZeroU32| value.get() as usize;

        let activation = llama.hidden_act.as_deref().unwrap_or("silu");
        ensure!(matches!(activation, "silu" | "swish"), "hidden_act {activation:?} is not supported; silu is");
        let query = size(llama.num_attention_heads);
        let kv = llama.num_key_value_heads.map_or(query, size);
        ensure!(query % kv == 0, "num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})");
        let head_size = llama.head_dim.map_or(size(llama.hidden_size) / query, size);
        ensure!(
            matches!(head_size, 2..=1024) && head_size.is_multiple_of(2),
            "head_dim is {head_size}; it must be even, up to 1024"
        );

        let rope = Rope::new(&json)?;
        Ok(Self {
            vocab_size: size(llama.vocab_size),
            context_len: llama.max_position_embeddings.map_or(2048, size),
            dtype: match json["dtype"].as_str().or(json["torch_dtype"].as_str()) {
                Some("float16") => DType::F16,
                Some("float32") => DType::F32,
                _ => DType::BF16,
            },
            hidden_size: size(llama.hidden_size),
            intermediate_size: size(llama.intermediate_size),
            layers: size(llama.num_hidden_layers),
            heads: Heads { query, kv, size: head_size },
            norm_epsilon: llama.rms_norm_eps.unwrap_or(1e-6),
            rope,
            tied_embeddings: llama.tie_word_embeddings.unwrap_or(false),
            attention_bias: llama.attention_bias.unwrap_or(false),
            mlp_bias: llama.mlp_bias.unwrap_or(false),
        })
    }
}

impl Kind {
    fn check(self) -> Result<()> {
        let architecture = self.architectures.and_then(|names| names.into_iter().next());
        match (architecture, self.model_type) {
            (Some(name), _) if !name.eq_ignore_ascii_case("LlamaForCausalLM") => {
                bail!("the architecture {name:?} is not supported; LlamaForCausalLM is")
            }
            (_, Some(name)) if name != "llama" => bail!("the model_type {name:?} is not supported; llama is"),
            (None, None) => bail!("it has neither `architectures` nor `model_type`"),
            _ => {}
        }
        if let Some(quantization) = self.quantization_config {
            bail!(
                "quantised checkpoints (quant_method {}) are not supported; use bf16, f16 or f32 weights",
                quantization["quant_method"]
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(changes: Value) -> Result<ModelConfig> {
        let mut config = json!({
            "model_type": "llama", "vocab_size": 10, "hidden_size": 64, "intermediate_size": 128,
            "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 100,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        ModelConfig::parse(&config.to_string())
    }

    fn frequencies(changes: Value) -> Vec<f32> {
        parse(changes).unwrap().rope.frequencies(4)
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (changes, named) in [
            (json!({"architectures": ["MambaForCausalLM"]}), "MambaForCausalLM"),
            (json!({"model_type": "gpt2", "hidden_size": null}), "gpt2"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
            (json!({"hidden_size": "64"}), "hidden_size"),
            (json!({"head_dim": 7}), "head_dim"),
            (json!({"rope_scaling": {"rope_type": "spiral"}}), "spiral"),
            (json!({"rope_parameters": {"type": "spiral"}}), "spiral"),
            (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
            (json!({"rope_theta": -1}), "rope_theta"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ] {
            let error = parse(changes).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn both_rope_layouts_give_the_base_and_the_scaling() {
        assert_eq!(frequencies(json!({})), [1.0, 0.01]);
        assert_eq!(frequencies(json!({"rope_theta": 100, "rope_scaling": null})), [1.0, 0.1]);
        assert_eq!(frequencies(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 100}})), [1.0, 0.1]);
        assert_eq!(
            frequencies(json!({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}})),
            [0.5, 0.05]
        );
        let mixed =
            json!({"rope_parameters": {"rope_theta": 100}, "rope_scaling": {"rope_type": "linear", "factor": 2}});
        assert_eq!(frequencies(mixed), [0.5, 0.05]);
    }
}
