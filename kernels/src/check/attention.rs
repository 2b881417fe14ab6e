//! Rotary embeddings, the cache write and attention together, over ragged batches with interleaved block tables.

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::{BlockId, BlockTable, TokenId};

use super::cases::frequencies;
use super::{Pair, Rows, download, poisoned, random, upload};
use crate::{Attention, Batch, Heads, Kernels, Setup, Token};

/// Each sequence's tokens in a first batch, and in a second.
type Traffic = &'static [(usize, usize)];

const EDGES: Traffic = &[(0, 1), (1, 1), (15, 1), (16, 1), (31, 2), (32, 1), (63, 1), (64, 17), (5, 70)];
/// The second batch is padded and replayed from a recording, with a context that is split and one that is not.
const DECODING: Traffic = &[(290, 1), (3, 1)];
/// Splits a prompt's context too, so that the last part lies beyond some of its queries.
const LONG: Traffic = &[(1085, 9)];

pub fn compare_all(pair: &mut Pair, with_long: bool) -> Result<()> {
    let shape = (pair.setup.heads, pair.setup.block_size);
    for (name, traffic) in
        [("edges", EDGES), ("decoding", DECODING)].into_iter().chain(with_long.then_some(("long", LONG)))
    {
        compare(pair, (name, shape), traffic)?;
        let setup = pair.setup;
        pair.compare("attention", (name, "counting", shape), pair.one_rounding(), |kernels| {
            attend(kernels, &setup, traffic, counting)
        })?;
    }
    Ok(())
}

pub fn compare_briefly(pair: &mut Pair) -> Result<()> {
    compare(pair, "decoding", DECODING)
}

fn compare(pair: &mut Pair, case: impl std::fmt::Debug, traffic: Traffic) -> Result<()> {
    let setup = pair.setup;
    let sharp = |heads: Heads, rows| random(rows, heads.qkv_width(), 1)? * 2.0;
    // Queries, keys, weights and the output are each rounded, and the exponential magnifies the first two.
    pair.compare("attention", case, 6.0 * pair.one_rounding(), |kernels| attend(kernels, &setup, traffic, sharp))
}

/// With equal scores and one 1 in each value, the output counts keys. One that is missed or read twice shows
/// even in a long context.
fn counting(heads: Heads, rows: usize) -> Result<Tensor> {
    let (width, first_value) = (heads.qkv_width(), heads.query_width() + heads.kv_width());
    let value =
        |index: usize| index % width >= first_value && (index / width + index % width).is_multiple_of(heads.size);
    Tensor::from_iter((0..rows * width).map(|index| f32::from(value(index))), &Device::Cpu)?.reshape((rows, width))
}

fn attend(
    kernels: &dyn Kernels,
    &Setup { heads, block_size, .. }: &Setup,
    traffic: Traffic,
    inputs: impl Fn(Heads, usize) -> Result<Tensor>,
) -> Result<Rows> {
    let longest = traffic.iter().map(|(first, second)| (first + second).div_ceil(block_size)).max().unwrap_or(0);
    let (cache, frequencies) = (kernels.kv_cache(longest * traffic.len())?, frequencies(kernels, heads.size)?);
    let layer = Attention { cache: &cache, group: 0, scale: (heads.size as f32).sqrt().recip(), head_norms: None };
    let mut results = Vec::new();
    for is_second in [false, true] {
        let mut batch = Batch::default();
        for (sequence, &(first, second)) in traffic.iter().enumerate() {
            let (position, tokens) = if is_second { (first, second) } else { (0, first) };
            let table: Vec<_> =
                (0..longest).rev().map(|block| BlockId((block * traffic.len() + sequence) as u32)).collect();
            if tokens > 0 {
                batch.push(vec![Token::Known(TokenId(0)); tokens], position, &[BlockTable::whole(table)]);
            }
        }
        let real_rows = batch.rows();
        batch.pick(0..real_rows);
        let replayed = batch.only_decodes();
        batch.pad_to(real_rows + 2 * usize::from(replayed));

        let (rows, dtype) = (batch.rows(), kernels.activation_dtype());
        let qkv = upload(kernels, &inputs(heads, rows + 1)?.narrow(0, is_second.into(), rows)?, dtype)?;
        let rotations = poisoned(kernels, DType::F32, rows, heads.size)?;
        let out = poisoned(kernels, dtype, rows, heads.query_width())?;
        let pass = |batch: &Batch| {
            kernels.rotations(&rotations, &frequencies, batch)?;
            kernels.attention(&out, &qkv, &rotations, layer, batch)
        };
        if replayed {
            let blank = Batch::blank(rows);
            kernels.record(&blank, &|| pass(&blank))?;
        }
        kernels.run(&batch, &|| pass(&batch))?;
        results.extend(download(&out)?.into_iter().take(real_rows));
    }
    Ok(results)
}
