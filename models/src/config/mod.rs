//! `config.json`, checked and reduced to what the decoder needs.

mod family;
mod layers;
mod overrides;
mod rope;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use paceline_core::read_text_file;
use paceline_kernels::{Activation, Heads};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::family::{Family, LLAMA};
pub use self::layers::{ExpertShape, LayerKind};
use self::rope::{Rope, positive};
use crate::quantised::Quantisation;

pub const CONFIG_FILE: &str = "config.json";
/// Where older GPTQ and AWQ tools put their settings.
pub const QUANTISATION_FILES: [&str; 2] = ["quantize_config.json", "quant_config.json"];
/// Fields for which `null` is a value, not an absence.
const NULLABLE: [&str; 2] = ["sliding_window", "num_key_value_heads"];

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context_len: usize,
    /// `config.json`, with any overrides.
    pub file: Value,
    pub(crate) family: &'static Family,
    /// What the file says its weights are stored in.
    pub(crate) dtype: DType,
    pub(crate) quantisation: Option<Quantisation>,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layers: Vec<LayerKind>,
    pub(crate) window: usize,
    pub(crate) experts: ExpertShape,
    pub(crate) heads: Heads,
    pub(crate) activation: Activation,
    pub(crate) norm_epsilon: f32,
    /// For full layers, then for sliding ones.
    pub(crate) ropes: [Rope; 2],
    pub(crate) score_scale: f32,
    pub(crate) embedding_scale: f32,
    pub(crate) tied_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) attention_out_bias: bool,
    pub(crate) mlp_bias: bool,
}

/// From 1 to a limit far above any real model's, so that products of sizes cannot overflow.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub(crate) struct Size<const MOST: usize = { 1 << 20 }>(pub usize);

impl<const MOST: usize> TryFrom<usize> for Size<MOST> {
    type Error = String;

    fn try_from(size: usize) -> Result<Self, String> {
        if (1..=MOST).contains(&size) { Ok(Self(size)) } else { Err(format!("{size} is not from 1 to {MOST}")) }
    }
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: Size<{ 1 << 24 }>,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size<1024>,
    num_attention_heads: Size<1024>,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    hidden_act: String,
    hidden_activation: Option<String>,
    tie_word_embeddings: bool,
    attention_bias: bool,
    mlp_bias: bool,
}

/// Errors name the field.
pub(crate) fn fields<T: DeserializeOwned>(json: &Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(json)?)
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::read_with(folder, &Map::new())
    }

    /// `overrides` replace fields of `config.json`.
    pub fn read_with(folder: &Path, overrides: &Map<String, Value>) -> Result<Self> {
        let cannot_use = |path: &Path| format!("cannot use {}", path.display());
        let read = |path: &Path| -> Result<Map<String, Value>> {
            serde_json::from_str(&read_text_file(path)?).with_context(|| cannot_use(path))
        };
        let path = folder.join(CONFIG_FILE);
        let beside = QUANTISATION_FILES.iter().map(|name| folder.join(name)).find(|path| path.exists());
        let mut config = read(&path)?;
        overrides::apply(&mut config, overrides);
        let settings = beside.as_deref().map(read).transpose()?;
        let with = beside.map_or_else(String::new, |beside| format!(" with {}", beside.display()));
        let changed = if overrides.is_empty() { "" } else { " as --hf-overrides changes it" };
        Self::parse(&config.into(), settings).with_context(|| cannot_use(&path) + changed + &with)
    }

    /// `beside` is the settings that GPTQ's and AWQ's older tools put in a file of their own.
    pub fn parse(file: &Value, beside: Option<Map<String, Value>>) -> Result<Self> {
        let family = Family::of(file)?;
        let (json, is_multimodal) = text_config(file, family)?;
        refuse_what_is_not_implemented(&json)?;
        let given: Fields = fields(&json)?;
        let (hidden_size, heads) = (given.hidden_size.0, given.heads()?);
        let norm_epsilon = given.rms_norm_eps;
        ensure!((0.0..=1.0).contains(&norm_epsilon), "rms_norm_eps is {norm_epsilon}; it must be from 0 to 1");

        let mut layers = vec![LayerKind::default(); given.num_hidden_layers.0];
        let window = layers::read_windows(&json, family.windows, &mut layers)?;
        let experts = if family.experts { layers::read_experts(&json, &mut layers)? } else { ExpertShape::default() };
        let ropes = Rope::read(&json, family.local_rope, heads.size)?;
        let stretched = ropes[0].stretched_context.filter(|_| !family.local_rope);
        let score_divisor = if family.scaled { positive(&json, "query_pre_attn_scalar")? } else { None };
        Ok(Self {
            vocab_size: given.vocab_size.0,
            context_len: stretched.unwrap_or(given.max_position_embeddings.get() as usize).clamp(1, u32::MAX as usize),
            file: file.clone(),
            family,
            dtype: match json["dtype"].as_str().or(json["torch_dtype"].as_str()) {
                Some("float16") => DType::F16,
                Some("float32") => DType::F32,
                _ => DType::BF16,
            },
            quantisation: Quantisation::read(&json, beside, is_multimodal).context("in quantization_config")?,
            hidden_size,
            intermediate_size: given.intermediate_size.0,
            layers,
            window,
            experts,
            heads,
            activation: given.activation(family)?,
            norm_epsilon,
            ropes,
            score_scale: score_divisor.unwrap_or(heads.size as f32).sqrt().recip(),
            embedding_scale: if family.scaled { (hidden_size as f32).sqrt() } else { 1.0 },
            tied_embeddings: given.tie_word_embeddings,
            qkv_bias: given.attention_bias || family.fixed_biases,
            attention_out_bias: given.attention_bias && !family.fixed_biases,
            mlp_bias: given.mlp_bias && !family.fixed_biases,
        })
    }
}

/// The text model's fields over the family's defaults, and whether they were inside a multimodal model's.
fn text_config(file: &Value, family: &Family) -> Result<(Value, bool)> {
    let mut merged: Map<String, Value> = serde_json::from_str(LLAMA.defaults)?;
    merged.extend(serde_json::from_str::<Map<_, _>>(family.defaults)?);
    let inner = file.get("text_config").filter(|inner| family.can_be_multimodal() && !inner.is_null());
    let own = inner.unwrap_or(file).as_object().context("text_config is not an object")?;
    if own.get("model_type").is_some_and(|name| !name.is_null()) {
        ensure!(std::ptr::eq(Family::of(inner.unwrap_or(file))?, family), "text_config has another model_type");
    }
    let shared = ["dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "compression_config"];
    let outer = shared.into_iter().filter_map(|name| file.as_object()?.get_key_value(name));
    let given = own.iter().chain(outer).filter(|(name, value)| !value.is_null() || NULLABLE.contains(&name.as_str()));
    merged.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    Ok((merged.into(), inner.is_some()))
}

fn refuse_what_is_not_implemented(json: &Value) -> Result<()> {
    for name in ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "llama_4_scaling"]
    {
        ensure!(json[name].is_null() || json[name] == false, "{name} is {}, which is not supported", json[name]);
    }
    ensure!(json["is_causal"] != false, "is_causal is false, and only causal attention is supported");
    Ok(())
}

impl Fields {
    fn heads(&self) -> Result<Heads> {
        let query = self.num_attention_heads.0;
        let kv = self.num_key_value_heads.map_or(query, |kv| kv.0);
        ensure!(
            query.is_multiple_of(kv),
            "num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"
        );
        let size = self.head_dim.map_or(self.hidden_size.0 / query, |size| size.0);
        ensure!(matches!(size, 2..=1024) && size.is_multiple_of(2), "head_dim is {size}; it must be even, up to 1024");
        Ok(Heads { query, kv, size })
    }

    fn activation(&self, family: &Family) -> Result<Activation> {
        match self.hidden_activation.as_ref().filter(|_| family.scaled).unwrap_or(&self.hidden_act).as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" if !family.experts => Ok(Activation::GeluTanh),
            other => bail!("the activation {other:?} (hidden_act or hidden_activation) is not supported here"),
        }
    }
}
