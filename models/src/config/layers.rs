//! Which layers have a sliding window, and which have experts.

use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::family::Windows;
use super::{Size, fields};

/// In all layers together: ten times as many as Qwen3-235B has.
const MAX_EXPERTS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerKind {
    pub sliding: bool,
    /// It has experts in place of an MLP.
    pub sparse: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertShape {
    pub count: usize,
    pub chosen: usize,
    pub intermediate_size: usize,
    pub normalise: bool,
}

/// Marks the sliding layers, and returns their window.
pub fn read_windows(config: &Value, rule: Windows, layers: &mut [LayerKind]) -> Result<usize> {
    #[derive(Deserialize)]
    struct Fields {
        use_sliding_window: Option<bool>,
        max_window_layers: Option<usize>,
        sliding_window_pattern: Option<NonZeroUsize>,
        layer_types: Option<Vec<LayerType>>,
    }
    #[derive(Deserialize)]
    struct Window {
        sliding_window: Option<NonZeroU32>,
    }
    #[derive(Deserialize, PartialEq)]
    #[serde(rename_all = "snake_case")]
    enum LayerType {
        FullAttention,
        SlidingAttention,
    }

    let given: Fields = fields(config)?;
    let is_used = match rule {
        Windows::Never => false,
        Windows::Everywhere | Windows::Alternating => true,
        Windows::Late | Windows::Optional => given.use_sliding_window == Some(true),
    };
    let window = if is_used { fields::<Window>(config)?.sliding_window } else { None };
    if let Some(types) = &given.layer_types {
        ensure!(types.len() == layers.len(), "layer_types has {} entries for {} layers", types.len(), layers.len());
    }
    for (index, layer) in layers.iter_mut().enumerate() {
        layer.sliding = match (&given.layer_types, rule) {
            (Some(types), _) => types[index] == LayerType::SlidingAttention,
            (None, Windows::Late) => window.is_some() && index >= given.max_window_layers.unwrap_or(28),
            (None, Windows::Alternating) => (index + 1) % given.sliding_window_pattern.map_or(6, usize::from) != 0,
            (None, _) => window.is_some(),
        };
    }
    if !layers.iter().any(|layer| layer.sliding) {
        return Ok(usize::MAX);
    }
    Ok(window.context("it has sliding_attention layers, but no sliding_window is in use")?.get() as usize)
}

/// Marks the sparse layers, and returns the shape of their experts.
pub fn read_experts(config: &Value, layers: &mut [LayerKind]) -> Result<ExpertShape> {
    #[derive(Deserialize)]
    struct Fields {
        num_experts: u16,
        num_local_experts: Option<u16>,
        num_experts_per_tok: Size,
        moe_intermediate_size: Size,
        decoder_sparse_step: Size,
        mlp_only_layers: Vec<usize>,
        norm_topk_prob: bool,
    }

    let given: Fields = fields(config)?;
    let count = usize::from(given.num_local_experts.unwrap_or(given.num_experts));
    let chosen = given.num_experts_per_tok.0;
    ensure!(count == 0 || chosen <= count, "num_experts_per_tok is {chosen}, but there are {count} experts");
    ensure!(count * layers.len() <= MAX_EXPERTS, "num_experts is {count}; all layers may have {MAX_EXPERTS} together");
    for (index, layer) in layers.iter_mut().enumerate() {
        let has_turn = (index + 1) % given.decoder_sparse_step.0 == 0;
        layer.sparse = count > 0 && has_turn && !given.mlp_only_layers.contains(&index);
    }
    Ok(ExpertShape { count, chosen, intermediate_size: given.moe_intermediate_size.0, normalise: given.norm_topk_prob })
}
