//! SmolLM2-360M's attention, with the rotation of its inputs and the write to the cache.

use candle_core::Result;
use paceline_core::{BlockId, BlockTable, TokenId};
use paceline_kernels::{Attention, Batch, Heads, LayerCache, Rotary, Setup, Token};

use crate::limits::Resource;
use crate::{BLOCK_SIZE, Bench, MEMORY_BYTES, random, setup, written_cache};

const HEADS: Heads = Heads { query: 15, kv: 5, size: 64 };

pub fn all(bench: &mut Bench) -> Result<()> {
    for (sequences, tokens, context) in [(1, 1, 2048), (16, 1, 192), (1, 128, 512), (1, 128, 2048)] {
        [false, true].into_iter().try_for_each(|fp8_cache| one(bench, fp8_cache, sequences, tokens, context))?;
    }
    Ok(())
}

fn one(bench: &mut Bench, fp8_cache: bool, sequences: usize, tokens: usize, context: usize) -> Result<()> {
    let name =
        format!("{} attention, {sequences} x {tokens} rows at {context}", if fp8_cache { "fp8" } else { "bf16" });
    if !bench.wants(&name) {
        return Ok(());
    }
    let kernels = bench.processor.kernels(Setup { fp8_cache, ..setup() })?;
    let layer = kernels.attention_layer(HEADS, 0)?;
    let blocks = context / BLOCK_SIZE;
    let bytes = sequences * blocks * layer.block_bytes();
    let batch = |index: usize| {
        let mut batch = Batch::default();
        for sequence in 0..sequences {
            let table = (0..blocks).map(|block| BlockId(((index * blocks + block) * sequences + sequence) as u32));
            batch.push(vec![Token::Known(TokenId(0)); tokens], context - tokens, &[BlockTable::whole(table.collect())]);
        }
        batch
    };
    let batches: Vec<Batch> = (0..MEMORY_BYTES / bytes).map(batch).collect();
    let cache = written_cache(&*kernels, layer.block_bytes(), batches.len() * sequences * blocks)?;
    let rows = sequences * tokens;
    let (qkv, rotations) = (random(rows, HEADS.qkv_width())?, random(rows, HEADS.size)?);
    let out = kernels.buffer(qkv.dtype(), rows, HEADS.query_width())?;
    let products = rows * (2 * context - tokens) * HEADS.query_width();
    bench.report(&name, [(Resource::ReadBytes, bytes), (Resource::Bf16Products, products)], |call| {
        let (cache, batch) = (LayerCache::unscaled(&cache), &batches[call % batches.len()]);
        kernels.attention(&out, &qkv, Rotary::new(&rotations), cache, Attention::new(layer, 0.125), batch)
    })
}
