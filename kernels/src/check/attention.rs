//! Rotary embeddings, the cache write and attention together, over ragged batches with interleaved block tables.

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::{BlockId, BlockTable, TokenId};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cases::{frequencies, norm};
use super::{Pair, Rows, download, poisoned, random, upload};
use crate::{
    Attention, Batch, Budget, CacheScales, HeadNorms, Heads, Kernels, LayerCache, NewKv, PositionScaling, QkvLayout,
    Rotary, Rotations, Setup, Token,
};

/// Each sequence's tokens in a first batch, and in a second.
pub type Traffic = &'static [(usize, usize)];

const EDGES: Traffic = &[(0, 1), (1, 1), (15, 1), (16, 1), (31, 2), (32, 1), (63, 1), (64, 17), (5, 70)];
/// The second batch is padded and replayed from a recording, with a context that is split and one that is not.
const DECODING: Traffic = &[(290, 1), (3, 1)];
/// Splits a prompt's context too, so that the last part lies beyond some of its queries.
const LONG: Traffic = &[(1085, 9)];
/// Goes round the stages of Hopper's kernel, and is too short to be split and so left to another.
const DEEP: Traffic = &[(1000, 9)];
/// The second batch has a prompt's later chunk beside a token that decodes.
const MIXED: Traffic = &[(23, 18), (16, 1)];
/// Enough for what works on each token alone.
const SHORT: Traffic = &[(6, 1), (3, 1)];
/// The same, with a prompt that fills a wide task whatever the heads.
const WIDE: Traffic = &[(17, 1)];
/// Longer than a sparse layer's budget.
const CHOOSING: Traffic = &[(8, 1), (2, 1)];

/// What a layer does beside plain attention.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Plain,
    /// Norms of queries and keys, which also differ in their rotations.
    HeadNorms,
    /// As in Qwen3.5 and gpt-oss: gates and sinks, and about a quarter of each head turns.
    GatesAndSinks,
    /// As in Gemma 4: the keys are the values, all are normed, and a second layer reads the cache.
    SharedKeys,
    /// As in GLM 4: about a quarter of each head turns, as neighbours.
    Interleaved,
    Unrotated,
    /// As in Qwen4: a token attends to selected positions.
    Sparse,
}

impl Style {
    fn layout(self) -> QkvLayout {
        let new = if self == Self::SharedKeys { NewKv::KeysAsValues } else { NewKv::KeysAndValues };
        QkvLayout { gated: self == Self::GatesAndSinks, new }
    }

    fn is_normed(self) -> bool {
        matches!(self, Self::HeadNorms | Self::SharedKeys)
    }

    fn rotated(self, heads: Heads) -> usize {
        let is_partial = matches!(self, Self::GatesAndSinks | Self::Interleaved);
        if is_partial { (heads.size / 4).next_multiple_of(8).min(heads.size) } else { heads.size }
    }
}

pub fn compare_all(pair: &mut Pair, heads: Heads, with_long: bool) -> Result<()> {
    let setup = pair.setup;
    let shape = (heads, setup.block_size, setup.groups, if setup.fp8_cache { "FP8" } else { "16-bit" });
    for (name, traffic) in
        [("edges", EDGES), ("decoding", DECODING)].into_iter().chain(with_long.then_some(("long", LONG)))
    {
        compare(pair, heads, (name, shape), traffic, Style::Plain)?;
        pair.compare("attention", (name, "counting", shape), pair.one_rounding(), |kernels| {
            attend(kernels, &setup, heads, traffic, Style::Plain, |rows| counting(heads, rows))
        })?;
    }
    compare_styles(pair, heads)
}

pub fn compare_briefly(pair: &mut Pair, heads: Heads, with_split: bool) -> Result<()> {
    compare(pair, heads, "decoding", if with_split { DECODING } else { SHORT }, Style::Plain)?;
    compare(pair, heads, "mixed", MIXED, Style::Plain)?;
    compare_styles(pair, heads)
}

/// With one KV head, which keeps the reference quick.
pub fn compare_deeply(pair: &mut Pair, heads: Heads) -> Result<()> {
    let heads = Heads { query: heads.sharing().min(2), kv: 1, ..heads };
    compare(pair, heads, ("deep", heads), DEEP, Style::Plain)
}

fn compare_styles(pair: &mut Pair, heads: Heads) -> Result<()> {
    for style in [Style::HeadNorms, Style::GatesAndSinks, Style::SharedKeys, Style::Interleaved, Style::Unrotated] {
        // With an FP8 cache, the last bit of a normed key could decide which way it is rounded.
        if !(pair.setup.fp8_cache && style.is_normed()) {
            compare(pair, heads, (style, heads), if style == Style::GatesAndSinks { WIDE } else { SHORT }, style)?;
        }
    }
    if pair.setup.groups.sliding == 0 {
        compare(pair, heads, (Style::Sparse, heads), CHOOSING, Style::Sparse)?;
    }
    Ok(())
}

fn compare(pair: &mut Pair, heads: Heads, case: impl std::fmt::Debug, traffic: Traffic, style: Style) -> Result<()> {
    let setup = pair.setup;
    let sharp = |rows| random(rows, style.layout().width(heads), 1)? * 2.0;
    // Queries, keys, weights and the output are each rounded, and the exponential magnifies the first two.
    let tolerance = 6.0 * pair.one_rounding();
    pair.compare("attention", case, tolerance, |kernels| attend(kernels, &setup, heads, traffic, style, sharp))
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
    style: Style,
    inputs: impl Fn(usize) -> Result<Tensor>,
) -> Result<Rows> {
    let budget = (style == Style::Sparse).then_some(Budget { top_k: 2, run: 2 });
    let prepare = |group| match budget {
        Some(budget) => kernels.sparse_attention_layer(heads, group, budget),
        None => kernels.attention_layer(heads, group),
    };
    let layers = (0..groups.count()).map(prepare).collect::<Result<Vec<_>>>()?;
    // The case with norms also has a pool that was sized for larger heads.
    let block_bytes = layers[0].block_bytes() * if style.is_normed() { 2 } else { 1 };
    let cache = kernels.kv_cache(block_bytes, longest_table(setup, traffic) * traffic.len() * groups.count())?;
    let query_norm = norm(kernels, heads.size, 1)?;
    let key_norm = norm(kernels, heads.size, 9)?;
    let value = (style == Style::SharedKeys).then_some(0.05);
    let norms = HeadNorms { query: Some(&query_norm), key: Some(&key_norm), value };
    let norms = if style.is_normed() { norms } else { HeadNorms::default() };
    let sinks = upload(kernels, &(random(1, heads.query, 4)? * 3.0)?.flatten_all()?, DType::F32)?;
    let sinks = (style == Style::GatesAndSinks).then_some(&sinks);
    let rotated = style.rotated(heads);
    let scale = 0.9 / (heads.size as f32).sqrt();
    // Powers of 2 round nothing. These clip the largest keys and flush the smallest values, so they cannot be ignored.
    let scales = if fp8_cache { CacheScales { key: 1.0 / 256.0, value: 64.0 } } else { CacheScales::ONE };
    let cache = LayerCache { cache: &cache, scales };
    let frequencies = frequencies(kernels, rotated)?;
    let mut results = Vec::new();
    for is_second in [false, true] {
        let mut batch = batch(setup, traffic, is_second);
        let real_rows = batch.rows();
        batch.pick(0..real_rows);
        let replayed = batch.only_decodes();
        batch.pad_to(real_rows + 2 * usize::from(replayed));

        let rows = batch.rows();
        let dtype = kernels.activation_dtype();
        let values = inputs(rows + groups.count())?;
        let buffers = |group| {
            let qkv = upload(kernels, &values.narrow(0, usize::from(is_second) + group, rows)?, dtype)?;
            Ok((qkv, poisoned(kernels, dtype, rows, heads.query_width())?))
        };
        let buffers = (0..groups.count()).map(buffers).collect::<Result<Vec<_>>>()?;
        // With an FP8 cache these stay, so that keys are exact and both sides round them alike.
        let rotations = upload(kernels, &random(rows, rotated, 2)?, DType::F32)?;
        // Where there are norms, the queries also have rotations of their own.
        let of_queries = upload(kernels, &random(rows, rotated, 3)?, DType::F32)?;
        let queries = if style.is_normed() { &of_queries } else { &rotations };
        let both = Rotations { queries, keys: &rotations, interleaved: style == Style::Interleaved };
        let rotary = Rotary { norms, rotations: (style != Style::Unrotated).then_some(both) };
        let later_queries = upload(kernels, &random(rows, heads.query_width(), 5)?, dtype)?;
        let later_out = poisoned(kernels, dtype, rows, heads.query_width())?;
        let selection =
            budget.map(|budget| upload(kernels, &some_positions(&batch, budget)?, DType::F32)).transpose()?;
        let pass = |batch: &Batch| {
            if !fp8_cache {
                kernels.rotations(&rotations, &frequencies, PositionScaling::NONE, batch)?;
            }
            for (&layer, (qkv, out)) in layers.iter().zip(&buffers) {
                let attention =
                    Attention { layer, scale, layout: style.layout(), sinks, selection: selection.as_ref() };
                kernels.attention(out, qkv, rotary, cache, attention, batch)?;
            }
            if style == Style::SharedKeys {
                let layout = QkvLayout { gated: false, new: NewKv::Nothing };
                let attention = Attention { layout, ..Attention::new(layers[0], scale) };
                kernels.attention(&later_out, &later_queries, rotary, cache, attention, batch)?;
            }
            Ok(())
        };
        if replayed {
            let blank = Batch::blank(rows);
            kernels.record(&blank, &|| pass(&blank))?;
        }
        kernels.run(&batch, &|| pass(&batch))?;
        for out in buffers.iter().map(|(_, out)| out).chain((style == Style::SharedKeys).then_some(&later_out)) {
            results.extend(download(out)?.into_iter().take(real_rows));
        }
    }
    Ok(results)
}

pub fn longest_table(setup: &Setup, traffic: Traffic) -> usize {
    traffic.iter().map(|(first, second)| (first + second).div_ceil(setup.block_size)).max().unwrap_or(0)
}

pub fn batch(setup @ &Setup { block_size, groups, .. }: &Setup, traffic: Traffic, is_second: bool) -> Batch {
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

/// A selection as an indexer leaves it: the bits of each row's rising positions.
pub fn some_positions(batch: &Batch, budget: Budget) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(5);
    let mut selection = vec![f32::NAN; batch.rows() * budget.width()];
    for (row, position) in batch.segments().iter().flat_map(|segment| segment.rows_and_positions()) {
        let mut all: Vec<u32> = (0..=position as u32).collect();
        while all.len() > budget.positions(position) {
            all.swap_remove(rng.random_range(0..all.len()));
        }
        all.sort_unstable();
        selection[row * budget.width()..][..all.len()].copy_from_slice(bytemuck::cast_slice(&all));
    }
    Tensor::from_vec(selection, (batch.rows(), budget.width()), &Device::Cpu)
}
