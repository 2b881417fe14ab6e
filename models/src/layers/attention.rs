//! Grouped-query attention with rotary embeddings, over a paged cache.

use candle_core::{Result, Tensor};
use paceline_core::CacheKind;
use paceline_kernels::{
    self as kernels, AddNorm, CacheScales, Epilogue, HeadNorms, Heads, LayerCache, Norm, PositionScaling, Rotary,
};

use super::Pass;
use super::decoder_layer::Mixer;
use super::linear::{ColumnParallelLinear, RowParallelLinear};
use super::norm::NormConfig;
use super::rope::Rope;
use crate::kv_pool::{CacheSpec, PoolView};
use crate::manifest::{Buffer, RotaryTable, Scope, Slot};

#[derive(Clone, Copy)]
pub struct AttentionConfig<'a> {
    pub hidden_size: usize,
    pub heads: Heads,
    pub cache: CacheKind,
    pub rope: &'a Rope,
    /// From a query times a key to their score.
    pub scale: f32,
    /// A norm for each query and key, before they are rotated.
    pub qk_norm: Option<NormConfig>,
    pub query_scaling: PositionScaling,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

pub struct Attention {
    cache: CacheSpec,
    scale: f32,
    qkv_proj: ColumnParallelLinear,
    o_proj: RowParallelLinear,
    qk_norms: Option<[Slot<Norm>; 2]>,
    query_rotary: RotaryTable,
    key_rotary: RotaryTable,
    cache_scales: Slot<CacheScales>,
    qkv: Buffer,
    attended: Buffer,
}

impl Attention {
    pub fn new(scope: &Scope, config: AttentionConfig) -> Self {
        let AttentionConfig { hidden_size, heads, rope, .. } = config;
        let parts = [("q_proj", heads.query_width()), ("k_proj", heads.kv_width()), ("v_proj", heads.kv_width())];
        let query_rotary = scope.activations().rotary_table(&rope.frequencies, config.query_scaling);
        let key_rotary = scope.activations().rotary_table(&rope.frequencies, PositionScaling::NONE);
        let qkv = scope.activations().buffer("qkv", heads.qkv_width());
        let attended = scope.activations().buffer("attended", heads.query_width());
        Self {
            cache: CacheSpec { kind: config.cache, heads },
            scale: config.scale * rope.gain.powi(2),
            qkv_proj: ColumnParallelLinear::new(scope, &parts, hidden_size, config.qkv_bias, Epilogue::Activations),
            o_proj: RowParallelLinear::new(scope, "o_proj", hidden_size, heads.query_width(), config.output_bias),
            qk_norms: config.qk_norm.map(|norm| ["q_norm", "k_norm"].map(|name| norm.at(scope, name, heads.size))),
            query_rotary,
            key_rotary,
            cache_scales: scope.cache_scales(),
            qkv,
            attended,
        }
    }
}

impl Mixer for Attention {
    fn cache(&self) -> CacheSpec {
        self.cache
    }

    fn mix(&self, pass: Pass, input: AddNorm, pool: PoolView) -> Result<Tensor> {
        let rows = pass.batch.rows();
        let qkv = self.qkv.rows(rows)?;
        pass.kernels.normed_linear(&qkv, input, &self.qkv_proj.weights)?;

        let queries = &self.query_rotary.buffer.rows(rows)?;
        let keys = &self.key_rotary.buffer.rows(rows)?;
        let norms = self.qk_norms.as_ref().map(|[query, key]| HeadNorms { query: copy(query), key: copy(key) });
        let rotary = Rotary { norms: norms.as_ref(), queries, keys };
        let cache = LayerCache { cache: pool.cache, scales: *self.cache_scales };
        let attention = kernels::Attention { layer: pool.layer, scale: self.scale };
        let attended = self.attended.rows(rows)?;
        pass.kernels.attention(&attended, &qkv, rotary, cache, attention, pass.batch)?;
        Ok(attended)
    }

    fn output(&self) -> &RowParallelLinear {
        &self.o_proj
    }
}

/// It shares the weights.
fn copy(norm: &Norm) -> Norm {
    Norm { weight: norm.weight.clone(), epsilon: norm.epsilon }
}
