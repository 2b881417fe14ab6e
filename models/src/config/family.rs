//! How each model family differs from Llama.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::fields;

#[derive(Debug)]
pub struct Family {
    /// The text model's first, then those of the multimodal models that contain it.
    model_types: &'static [&'static str],
    architectures: &'static [&'static str],
    /// What transformers assumes of absent fields, where that is not what it assumes for Llama.
    pub defaults: &'static str,
    pub windows: Windows,
    /// Queries, keys and values have biases and nothing else does, whatever the config says.
    pub fixed_biases: bool,
    pub head_norms: bool,
    pub experts: bool,
    /// The outputs of attention and the MLP are normed before they join the residual.
    pub output_norms: bool,
    /// Added to the stored weights of every norm.
    pub norm_offset: f64,
    /// Embeddings are multiplied by the root of their width, and scores divided by that of `query_pre_attn_scalar`.
    pub scaled: bool,
    /// Sliding layers have a RoPE of their own, and `max_position_embeddings` already counts any scaling.
    pub local_rope: bool,
    pub overflows_f16: bool,
}

/// Which layers slide, unless `layer_types` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    Never,
    Everywhere,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    Late,
    /// With `use_sliding_window`, all.
    Optional,
    /// All but the last of every `sliding_window_pattern`.
    Alternating,
}

pub const LLAMA: Family = Family {
    model_types: &["llama"],
    architectures: &["LlamaForCausalLM"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu",
        "rope_theta": 10000, "tie_word_embeddings": false, "attention_bias": false, "mlp_bias": false}"#,
    windows: Windows::Never,
    fixed_biases: false,
    head_norms: false,
    experts: false,
    output_norms: false,
    norm_offset: 0.0,
    scaled: false,
    local_rope: false,
    overflows_f16: false,
};

static FAMILIES: [Family; 6] = [
    LLAMA,
    Family {
        model_types: &["mistral"],
        architectures: &["MistralForCausalLM"],
        defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096}"#,
        windows: Windows::Everywhere,
        ..LLAMA
    },
    Family {
        model_types: &["qwen2"],
        architectures: &["Qwen2ForCausalLM"],
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768, "sliding_window": 4096}"#,
        windows: Windows::Late,
        fixed_biases: true,
        ..LLAMA
    },
    Family {
        model_types: &["qwen3"],
        architectures: &["Qwen3ForCausalLM"],
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
            "max_position_embeddings": 32768, "sliding_window": 4096}"#,
        windows: Windows::Late,
        head_norms: true,
        ..LLAMA
    },
    Family {
        model_types: &["qwen3_moe"],
        architectures: &["Qwen3MoeForCausalLM"],
        defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 128,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": [],
            "norm_topk_prob": false}"#,
        windows: Windows::Optional,
        head_norms: true,
        experts: true,
        ..LLAMA
    },
    Family {
        model_types: &["gemma3_text", "gemma3"],
        architectures: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1000000, "rope_local_base_freq": 10000,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096}"#,
        windows: Windows::Alternating,
        head_norms: true,
        output_norms: true,
        norm_offset: 1.0,
        scaled: true,
        local_rope: true,
        overflows_f16: true,
        ..LLAMA
    },
];

impl Family {
    pub fn of(config: &Value) -> Result<&'static Self> {
        #[derive(Deserialize)]
        struct Names {
            architectures: Option<Vec<String>>,
            model_type: Option<String>,
        }
        let Names { architectures, model_type } = fields(config)?;
        let find = |what: &str, name: &String, names: fn(&Self) -> &'static [&'static str]| {
            let found = FAMILIES.iter().find(|family| names(family).iter().any(|own| own.eq_ignore_ascii_case(name)));
            let known: Vec<&str> = FAMILIES.iter().flat_map(names).copied().collect();
            found.with_context(|| format!("the {what} {name:?} is not supported; these are: {}", known.join(", ")))
        };
        let architecture = architectures.iter().flatten().next();
        let by_architecture = architecture.map(|name| find("architecture", name, |family| family.architectures));
        let by_type = model_type.as_ref().map(|name| find("model_type", name, |family| family.model_types));
        match (by_architecture.transpose()?, by_type.transpose()?) {
            (Some(one), Some(other)) => {
                let (architecture, model_type) = (one.name(), other.model_types[0]);
                ensure!(std::ptr::eq(one, other), "the architecture {architecture} is no {model_type} model");
                Ok(one)
            }
            (Some(family), None) | (None, Some(family)) => Ok(family),
            (None, None) => bail!("it has neither `architectures` nor `model_type`"),
        }
    }

    pub fn name(&self) -> &'static str {
        self.architectures[0]
    }

    /// Whether its folders can also hold a vision tower.
    pub fn can_be_multimodal(&self) -> bool {
        self.model_types.len() > 1
    }
}
