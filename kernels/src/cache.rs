use candle_core::{DType, Result, Tensor};
use paceline_core::CacheShape;

use crate::Kernels;
use crate::cpu::memory::{self, Pages};
use crate::cpu::paging::Paging;

/// The attention heads of a layer. A row of `qkv` holds all queries, then all keys, then all values.
#[derive(Clone, Copy, Debug)]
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
}

/// One layer's keys and values for the whole pool, in the device's own layout.
pub struct KvCache {
    pub(crate) data: Tensor,
    pub(crate) paging: Paging,
}

impl Kernels {
    /// The bytes that one block takes in one layer.
    pub fn kv_block_bytes(&self, dtype: DType, heads: Heads, block_size: usize) -> usize {
        Paging::new(heads, block_size).block_len() * dtype.size_in_bytes()
    }

    /// An empty cache. A block takes memory from when it is first written.
    pub fn kv_cache(&self, dtype: DType, heads: Heads, shape: CacheShape) -> Result<KvCache> {
        let paging = Paging::new(heads, shape.block_size);
        let data = memory::zeroed(dtype, paging.block_len().saturating_mul(shape.blocks), Pages::Small)?;
        Ok(KvCache { data, paging })
    }
}
