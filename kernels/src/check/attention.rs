//! Rotary embeddings, the cache write and attention together, over ragged batches with interleaved block tables.

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::{BlockId, BlockTable, TokenId};

use super::cases::{frequencies, norm};
use super::{Pair, Rows, download, poisoned, random, upload};
use crate::{
    Attention, Batch, CacheScales, HeadNorms, Heads, Kernels, LayerCache, PositionScaling, Rotary, Setup, Token,
};

/// Each sequence's tokens in a first batch, and in a second.
type Traffic = &'static [(usize, usize)];

const EDGES: Traffic = &[(0, 1), (1, 1), (15, 1), (16, 1), (31, 2), (32, 1), (63, 1), (64, 17), (5, 70)];
/// The second batch is padded and replayed from a recording, with a context that is split and one that is not.
const DECODING: Traffic = &[(290, 1), (3, 1)];
/// Splits a prompt's context too, so that the last part lies beyond some of its queries.
const LONG: Traffic = &[(1085, 9)];
/// The second batch has a prompt's later chunk beside a token that decodes.
const MIXED: Traffic = &[(23, 18), (16, 1)];
/// Enough for the norms, which work on each token alone.
const SHORT: Traffic = &[(6, 1), (3, 1)];

pub fn compare_all(pair: &mut Pair, heads: Heads, with_long: bool) -> Result<()> {
    let setup = pair.setup;
    let shape = (heads, setup.block_size, setup.groups, if setup.fp8_cache { "FP8" } else { "16-bit" });
    for (name, traffic) in
        [("edges", EDGES), ("decoding", DECODING)].into_iter().chain(with_long.then_some(("long", LONG)))
    {
        compare(pair, heads, (name, shape), traffic, false)?;
        pair.compare("attention", (name, "counting", shape), pair.one_rounding(), |kernels| {
            attend(kernels, &setup, heads, traffic, false, counting)
        })?;
    }
    compare_head_norms(pair, heads)
}

pub fn compare_briefly(pair: &mut Pair, heads: Heads, with_split: bool) -> Result<()> {
    compare(pair, heads, "decoding", if with_split { DECODING } else { SHORT }, false)?;
    compare(pair, heads, "mixed", MIXED, false)?;
    compare_head_norms(pair, heads)
}

/// Not with an FP8 cache, where a key's last bit could decide which way it is rounded.
fn compare_head_norms(pair: &mut Pair, heads: Heads) -> Result<()> {
    if pair.setup.fp8_cache { Ok(()) } else { compare(pair, heads, ("head norms", heads), SHORT, true) }
}

fn compare(pair: &mut Pair, heads: Heads, case: impl std::fmt::Debug, traffic: Traffic, normed: bool) -> Result<()> {
    let setup = pair.setup;
    let sharp = |heads: Heads, rows| random(rows, heads.qkv_width(), 1)? * 2.0;
    // Queries, keys, weights and the output are each rounded, and the exponential magnifies the first two.
    let tolerance = 6.0 * pair.one_rounding();
    pair.compare("attention", case, tolerance, |kernels| attend(kernels, &setup, heads, traffic, normed, sharp))
}

/// With equal scores and one 1 in each value, the output counts keys. One that is missed or read twice shows
/// even in a long context.
fn counting(heads: Heads, rows: usize) -> Result<Tensor> {
    let width = heads.qkv_width();
    let first_value = heads.query_width() + heads.kv_width();
    let value =
        |index: usize| index % width >= first_value && (index / width + index % width).is_multiple_of(heads.size);
    Tensor::from_iter((0..rows * width).map(|index| f32::from(value(index))), &Device::Cpu)?.reshape((rows, width))
}

/// All groups of layers share one cache, and differ in their inputs.
fn attend(
    kernels: &dyn Kernels,
    setup @ &Setup { fp8_cache, groups, .. }: &Setup,
    heads: Heads,
    traffic: Traffic,
    normed: bool,
    inputs: impl Fn(Heads, usize) -> Result<Tensor>,
) -> Result<Rows> {
    let layers = (0..groups.count()).map(|group| kernels.attention_layer(heads, group)).collect::<Result<Vec<_>>>()?;
    // The case with norms also has a pool that was sized for larger heads.
    let block_bytes = layers[0].block_bytes() * if normed { 2 } else { 1 };
    let cache = kernels.kv_cache(block_bytes, longest_table(setup, traffic) * traffic.len() * groups.count())?;
    let norms = HeadNorms { query: norm(kernels, heads.size, 1)?, key: norm(kernels, heads.size, 9)? };
    let scale = 0.9 / (heads.size as f32).sqrt();
    // Powers of 2 round nothing. These clip the largest keys and flush the smallest values, so they cannot be ignored.
    let scales = if fp8_cache { CacheScales { key: 1.0 / 256.0, value: 64.0 } } else { CacheScales::ONE };
    let cache = LayerCache { cache: &cache, scales };
    let frequencies = frequencies(kernels, heads.size)?;
    let mut results = Vec::new();
    for is_second in [false, true] {
        let mut batch = batch(setup, traffic, is_second);
        let real_rows = batch.rows();
        batch.pick(0..real_rows);
        let replayed = batch.only_decodes();
        batch.pad_to(real_rows + 2 * usize::from(replayed));

        let rows = batch.rows();
        let dtype = kernels.activation_dtype();
        let values = inputs(heads, rows + groups.count())?;
        let buffers = |group| {
            let qkv = upload(kernels, &values.narrow(0, usize::from(is_second) + group, rows)?, dtype)?;
            Ok((qkv, poisoned(kernels, dtype, rows, heads.query_width())?))
        };
        let buffers = (0..groups.count()).map(buffers).collect::<Result<Vec<_>>>()?;
        // With an FP8 cache these stay, so that keys are exact and both sides round them alike.
        let rotations = upload(kernels, &random(rows, heads.size, 2)?, DType::F32)?;
        // Where there are norms, the queries also have rotations of their own.
        let of_queries = upload(kernels, &random(rows, heads.size, 3)?, DType::F32)?;
        let rotary = match normed {
            true => Rotary { norms: Some(&norms), queries: &of_queries, keys: &rotations },
            false => Rotary::new(&rotations),
        };
        let pass = |batch: &Batch| {
            if !fp8_cache {
                kernels.rotations(&rotations, &frequencies, PositionScaling::NONE, batch)?;
            }
            layers.iter().zip(&buffers).try_for_each(|(&layer, (qkv, out))| {
                kernels.attention(out, qkv, rotary, cache, Attention { layer, scale }, batch)
            })
        };
        if replayed {
            let blank = Batch::blank(rows);
            kernels.record(&blank, &|| pass(&blank))?;
        }
        kernels.run(&batch, &|| pass(&batch))?;
        for (_, out) in &buffers {
            results.extend(download(out)?.into_iter().take(real_rows));
        }
    }
    Ok(results)
}

fn longest_table(setup: &Setup, traffic: Traffic) -> usize {
    traffic.iter().map(|(first, second)| (first + second).div_ceil(setup.block_size)).max().unwrap_or(0)
}

fn batch(setup @ &Setup { block_size, groups, .. }: &Setup, traffic: Traffic, is_second: bool) -> Batch {
    let mut batch = Batch::default();
    for (sequence, &(first, second)) in traffic.iter().enumerate() {
        let (position, tokens) = if is_second { (first, second) } else { (0, first) };
        let table = |group| {
            let skipped = groups.first_seen(group, position) / block_size;
            let id = |block| BlockId(((block * traffic.len() + sequence) * groups.count() + group) as u32);
            BlockTable { skipped, blocks: (0..longest_table(setup, traffic)).rev().skip(skipped).map(id).collect() }
        };
        if tokens > 0 {
            let tables: Vec<_> = (0..groups.count()).map(table).collect();
            batch.push(vec![Token::Known(TokenId(0)); tokens], position, &tables);
        }
    }
    batch
}
