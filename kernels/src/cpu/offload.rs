//! Copies of KV blocks outside the pool, as `[slot][cache]`.

use candle_core::{Result, Tensor};
use paceline_core::BlockCopy;

use super::memory::write;
use crate::KvCache;

pub fn copy_blocks(
    caches: &[KvCache],
    host: &Tensor,
    block_bytes: usize,
    saves: &[BlockCopy],
    restores: &[BlockCopy],
) -> Result<()> {
    if saves.is_empty() && restores.is_empty() {
        return Ok(());
    }
    write(host, host.dims(), |host: &mut [u8]| {
        caches.iter().enumerate().try_for_each(|(index, KvCache { memory: cache, .. })| {
            let places = |copy: &BlockCopy| {
                [copy.block.index(), copy.slot * caches.len() + index]
                    .map(|at| at * block_bytes..(at + 1) * block_bytes)
            };
            write(cache, cache.dims(), |cache: &mut [u8]| {
                saves.iter().map(places).for_each(|[block, slot]| host[slot].copy_from_slice(&cache[block]));
                restores.iter().map(places).for_each(|[block, slot]| cache[block].copy_from_slice(&host[slot]));
            })
        })
    })?
}
