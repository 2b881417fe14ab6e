use candle_core::{DType, Device, Tensor};
use paceline_core::{BlockId, BlockTable, TokenId};
use paceline_kernels::{Attention, Batch, Heads, Isa, Token};

use crate::{assert_close, kernels_for, random, rows_of, variants};

/// More than two spans.
const TOKENS: usize = 530;

fn frequencies(heads: Heads) -> Vec<f32> {
    (0..heads.size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect()
}

/// Feeds one sequence in chunks, through a scattered block table over a cache full of NaN.
fn paged(
    (isa, threads): (Isa, usize),
    dtype: DType,
    heads: Heads,
    qkv: &Tensor,
    block_size: usize,
    chunk: usize,
) -> Vec<Vec<f32>> {
    let blocks = TOKENS.div_ceil(block_size);
    let kernels = kernels_for(isa, threads, dtype, heads, block_size);
    let cache = kernels.kv_cache(blocks).unwrap();
    let table = [BlockTable::whole((0..blocks as u32).rev().map(BlockId).collect())];
    let layer = Attention { cache: &cache, group: 0, scale: (heads.size as f32).sqrt().recip(), head_norms: None };
    let frequencies = Tensor::new(frequencies(heads), &Device::Cpu).unwrap();
    let attend = |qkv: &Tensor, start: usize| {
        let (mut batch, rows) = (Batch::default(), qkv.dims()[0]);
        batch.push(vec![Token::Known(TokenId(0)); rows], start, &table);
        let [rotations, out] =
            [heads.size, heads.query_width()].map(|width| kernels.buffer(DType::F32, rows, width).unwrap());
        kernels.rotations(&rotations, &frequencies, &batch).unwrap();
        kernels.attention(&out, qkv, &rotations, layer, &batch).unwrap();
        rows_of(&out)
    };
    attend(&(qkv * f64::NAN).unwrap(), 0);
    (0..TOKENS)
        .step_by(chunk)
        .flat_map(|start| attend(&qkv.narrow(0, start, chunk.min(TOKENS - start)).unwrap(), start))
        .collect()
}

fn plain(heads: Heads, qkv: &[Vec<f32>], position: usize) -> Vec<f32> {
    let head = |position: usize, head: usize| &qkv[position][head * heads.size..][..heads.size];
    let frequencies = frequencies(heads);
    let rotated = |position: usize, index: usize| {
        let (first, second) = head(position, index).split_at(heads.size / 2);
        let turn = |pair: usize| {
            let (sine, cosine) = (position as f32 * frequencies[pair]).sin_cos();
            [first[pair] * cosine - second[pair] * sine, second[pair] * cosine + first[pair] * sine]
        };
        (0..heads.size / 2).flat_map(turn).collect::<Vec<f32>>()
    };
    let attend = |query_head: usize| {
        let (query, kv_head) = (rotated(position, query_head), query_head / (heads.query / heads.kv));
        let score =
            |earlier| query.iter().zip(rotated(earlier, heads.query + kv_head)).map(|(q, k)| q * k).sum::<f32>();
        let weights: Vec<f32> =
            (0..=position).map(|earlier| (score(earlier) / (heads.size as f32).sqrt()).exp()).collect();
        let total: f32 = weights.iter().sum();
        (0..heads.size).map(move |dimension| {
            let value = |earlier| head(earlier, heads.query + heads.kv + kv_head)[dimension];
            weights.iter().enumerate().map(|(earlier, weight)| weight * value(earlier)).sum::<f32>() / total
        })
    };
    (0..heads.query).flat_map(attend).collect()
}

#[test]
fn attention_matches_the_plain_formula() {
    for (query, kv, size, block_size) in [(6, 2, 64, 16), (2, 2, 24, 7), (14, 1, 80, 40)] {
        let heads = Heads { query, kv, size };
        let qkv = (random(TOKENS, heads.qkv_width(), 1) * 2.0).unwrap();
        let expected = [0, 1, 15, 16, 255, 256, 300, TOKENS - 1]
            .map(|position| (position, plain(heads, &rows_of(&qkv), position)));
        for (isa, dtype) in variants() {
            let actual = paged((isa, 2), dtype, heads, &qkv, block_size, 100);
            // A few roundings of values up to 2, in the type of the cache.
            let tolerance = match dtype {
                DType::BF16 => 2e-2,
                DType::F16 => 2e-3,
                _ => 2e-5,
            };
            for (position, expected) in &expected {
                assert_close(&actual[*position], expected, tolerance, (isa, dtype, heads, position));
            }
        }
    }
}

#[test]
fn decoding_and_any_chunking_give_the_same_bits() {
    let heads = Heads { query: 3, kv: 1, size: 32 };
    let qkv = (random(TOKENS, heads.qkv_width(), 1) * 2.0).unwrap();
    for (isa, dtype) in variants() {
        let whole = paged((isa, 1), dtype, heads, &qkv, 16, TOKENS);
        for (threads, chunk) in [(1, 1), (3, 1), (2, 5), (2, 129)] {
            assert!(paged((isa, threads), dtype, heads, &qkv, 16, chunk) == whole, "{isa} {dtype:?} {threads} {chunk}");
        }
    }
}
