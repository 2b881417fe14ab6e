//! What [`crate::Kernels::attention`] takes. Its three steps are described apart, though a device may fuse them:
//! [`Rotary`] prepares queries and keys, [`LayerCache`] stores keys and values, and [`Attention`] attends to those.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{KvCache, Norm};

/// The attention heads of a layer. A row of `qkv` holds all queries, then all keys, then all values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Heads {
    pub query: usize,
    /// Key/value heads; each serves `query / kv` query heads.
    pub kv: usize,
    pub size: usize,
}

impl Heads {
    pub fn qkv_width(self) -> usize {
        (self.query + 2 * self.kv) * self.size
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.size
    }

    /// Query heads for each KV head.
    pub fn sharing(self) -> usize {
        self.query / self.kv
    }
}

/// A layer that the kernels have been prepared for, by [`crate::Kernels::attention_layer`].
#[derive(Clone, Copy, Debug)]
pub struct AttentionLayer {
    pub(crate) heads: Heads,
    pub(crate) group: usize,
    pub(crate) block_bytes: usize,
}

impl AttentionLayer {
    pub fn heads(self) -> Heads {
        self.heads
    }

    /// The group of layers whose block tables and window it has.
    pub fn group(self) -> usize {
        self.group
    }

    /// The bytes of its keys and values in one block, in the device's layout.
    pub fn block_bytes(self) -> usize {
        self.block_bytes
    }
}

/// What happens to each query and key first: any norm, and then the rotary embedding.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    pub norms: Option<&'a HeadNorms>,
    /// Each is a result of [`crate::Kernels::rotations`]. In most models they are the same.
    pub queries: &'a Tensor,
    pub keys: &'a Tensor,
}

impl<'a> Rotary<'a> {
    /// Without norms, and alike for queries and keys.
    pub fn new(rotations: &'a Tensor) -> Self {
        Self { norms: None, queries: rotations, keys: rotations }
    }
}

/// Multiplies a token's rotations, and so what they rotate, by `1 + beta * ln(1 + position / period)`. The quotient is
/// rounded down. Llama 4 introduced it, to keep attention sharp in long contexts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositionScaling {
    pub beta: f32,
    pub period: usize,
}

impl PositionScaling {
    pub const NONE: Self = Self { beta: 0.0, period: 1 };

    pub(crate) fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((1 + position / self.period) as f32).ln()
    }
}

/// QK norm: an RMS norm over each query head and each key head.
pub struct HeadNorms {
    pub query: Norm,
    pub key: Norm,
}

/// Where a layer's keys and values are written, and read back from.
#[derive(Clone, Copy)]
pub struct LayerCache<'a> {
    pub cache: &'a KvCache,
    pub scales: CacheScales,
}

impl<'a> LayerCache<'a> {
    pub fn unscaled(cache: &'a KvCache) -> Self {
        Self { cache, scales: CacheScales::ONE }
    }
}

/// Rotated keys and values are divided by these on their way into an FP8 cache, so that they fit its range.
/// Any other cache takes [`CacheScales::ONE`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheScales {
    pub key: f32,
    pub value: f32,
}

impl CacheScales {
    pub const ONE: Self = Self { key: 1.0, value: 1.0 };
}

/// Causal softmax attention over the cached positions that a layer sees.
#[derive(Clone, Copy)]
pub struct Attention {
    pub layer: AttentionLayer,
    /// The softmax scale, which is usually `1 / sqrt(head size)`.
    pub scale: f32,
}
