use candle_core::{DType, Device, Tensor};
use paceline_core::{BlockCopy, BlockId, BlockTable, LayerGroups, TokenId};
use paceline_kernels::{
    Attention, AttentionLayer, Batch, HeadNorms, Heads, Isa, Kernels, KvCache, LayerCache, Norm, PositionScaling,
    Processor, Rotary, Setup, Token, e4m3,
};

use crate::{assert_close, random, rows_of, variants};

/// More than two spans.
const TOKENS: usize = 530;

fn frequencies(heads: Heads) -> Vec<f32> {
    (0..heads.size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect()
}

fn score_scale(heads: Heads) -> f32 {
    0.9 / (heads.size as f32).sqrt()
}

/// The tests use the last group of layers.
fn with_window(setup: Setup, window: Option<usize>) -> Setup {
    Setup {
        groups: window.map_or(LayerGroups::ONE, |window| LayerGroups {
            full: 1,
            sliding: 1,
            window,
            ..LayerGroups::ONE
        }),
        ..setup
    }
}

struct Layer {
    kernels: Box<dyn Kernels>,
    setup: Setup,
    layer: AttentionLayer,
    cache: KvCache,
    head_norms: Option<[Norm; 2]>,
    /// Blocks that another layer has, which this one's table leaves out.
    other_blocks: usize,
}

impl Layer {
    /// Its cache is full of NaN.
    fn new(isa: Isa, threads: usize, setup: Setup, heads: Heads) -> Self {
        let kernels = Processor::Cpu { isa, threads }.kernels(setup).unwrap();
        let layer = kernels.attention_layer(heads, setup.groups.count() - 1).unwrap();
        let cache = kernels.kv_cache(layer.block_bytes(), TOKENS.div_ceil(setup.block_size)).unwrap();
        let layer = Self { kernels, setup, layer, cache, head_norms: None, other_blocks: 0 };
        layer.attend(&(random(TOKENS, heads.qkv_width(), 1) * f64::NAN).unwrap(), 0);
        layer
    }

    /// Through a scattered block table that has no more than the rows see.
    fn attend(&self, qkv: &Tensor, start: usize) -> Vec<Vec<f32>> {
        let Setup { block_size, groups, .. } = self.setup;
        let heads = self.layer.heads();
        let kernels = &self.kernels;
        let mut batch = Batch::default();
        let rows = qkv.dims()[0];
        let group = self.layer.group();
        let skipped = groups.first_seen(group, start) / block_size;
        let mut tables = vec![BlockTable::default(); group];
        let blocks =
            (0..TOKENS.div_ceil(block_size) as u32).rev().skip(self.other_blocks + skipped).map(BlockId).collect();
        tables.push(BlockTable { skipped, blocks });
        batch.push(vec![Token::Known(TokenId(0)); rows], start, &tables);
        let [rotations, out] =
            [heads.size, heads.query_width()].map(|width| kernels.buffer(DType::F32, rows, width).unwrap());
        kernels
            .rotations(
                &rotations,
                &Tensor::new(frequencies(heads), &Device::Cpu).unwrap(),
                PositionScaling::NONE,
                &batch,
            )
            .unwrap();
        let norm = |index: usize| self.head_norms.as_ref().map(|norms| &norms[index]);
        let rotary =
            Rotary { norms: HeadNorms { query: norm(0), key: norm(1), value: None }, ..Rotary::new(&rotations) };
        let attention = Attention::new(self.layer, score_scale(heads));
        let cache = LayerCache::unscaled(&self.cache);
        kernels.attention(&out, &qkv.force_contiguous().unwrap(), rotary, cache, attention, &batch).unwrap();
        rows_of(&out)
    }

    fn in_chunks(&self, qkv: &Tensor, chunk: usize) -> Vec<Vec<f32>> {
        let attend = |start| self.attend(&qkv.narrow(0, start, chunk.min(TOKENS - start)).unwrap(), start);
        (0..TOKENS).step_by(chunk).flat_map(attend).collect()
    }
}

fn plain(&Setup { groups, fp8_cache, .. }: &Setup, heads: Heads, qkv: &[Vec<f32>], position: usize) -> Vec<f32> {
    let head = |position: usize, head: usize| &qkv[position][head * heads.size..][..heads.size];
    let cached = move |value: f32| if fp8_cache { e4m3::decode(e4m3::encode(value)) } else { value };
    let frequencies = frequencies(heads);
    let rotated = |position: usize, index: usize| {
        let (first, second) = head(position, index).split_at(heads.size / 2);
        let turn = |pair: usize| {
            let (sine, cosine) = (position as f32 * frequencies[pair]).sin_cos();
            [first[pair] * cosine - second[pair] * sine, second[pair] * cosine + first[pair] * sine]
        };
        (0..heads.size / 2).flat_map(turn).collect::<Vec<f32>>()
    };
    let seen = |earlier: &usize| groups.sliding == 0 || position - earlier < groups.window;
    let attend = |query_head: usize| {
        let query = rotated(position, query_head);
        let kv_head = query_head / (heads.query / heads.kv);
        let score = |earlier| {
            query.iter().zip(rotated(earlier, heads.query + kv_head)).map(|(q, k)| q * cached(k)).sum::<f32>()
        };
        let weights: Vec<(usize, f32)> =
            (0..=position).filter(seen).map(|earlier| (earlier, (score(earlier) * score_scale(heads)).exp())).collect();
        let total: f32 = weights.iter().map(|(_, weight)| weight).sum();
        (0..heads.size).map(move |dimension| {
            let value = |earlier| cached(head(earlier, heads.query + heads.kv + kv_head)[dimension]);
            weights.iter().map(|&(earlier, weight)| weight * value(earlier)).sum::<f32>() / total
        })
    };
    (0..heads.query).flat_map(attend).collect()
}

/// Every instruction set with every type of cache.
fn setups(block_size: usize, window: Option<usize>) -> impl Iterator<Item = (Isa, Setup)> {
    let setup = move |dtype| with_window(Setup::new(dtype, block_size), window);
    let fp8 = move |isa| [DType::F32, DType::BF16].map(|dtype| (isa, Setup { fp8_cache: true, ..setup(dtype) }));
    let fp8 = Isa::supported().flat_map(fp8);
    variants().map(move |(isa, dtype)| (isa, setup(dtype))).chain(fp8)
}

#[test]
fn attention_matches_the_plain_formula() {
    for (query, kv, size, block_size, window) in [
        (6, 2, 64, 16, None),
        (2, 2, 24, 7, None),
        (14, 1, 80, 40, Some(270)),
        (2, 1, 32, 16, Some(10)),
        (1, 1, 8, 5, Some(1)),
    ] {
        let heads = Heads { query, kv, size };
        let qkv = (random(TOKENS, heads.qkv_width(), 1) * 2.0).unwrap();
        for (isa, setup) in setups(block_size, window) {
            let actual = Layer::new(isa, 2, setup, heads).in_chunks(&qkv, 100);
            let qkv = rows_of(&qkv);
            // A few roundings of values up to 2, in the type of the cache.
            let tolerance = match setup.dtype {
                DType::BF16 => 2e-2,
                DType::F16 => 2e-3,
                _ => 2e-5,
            };
            for position in [0, 1, 15, 16, 255, 256, 300, TOKENS - 1] {
                assert_close(
                    &actual[position],
                    &plain(&setup, heads, &qkv, position),
                    tolerance,
                    (isa, setup, position),
                );
            }
        }
    }
}

#[test]
fn decoding_and_any_chunking_give_the_same_bits() {
    // With several KV heads, a decoding task takes more than one.
    let [one, several] = [(3, 1), (6, 6)].map(|(query, kv)| Heads { query, kv, size: 32 });
    let with_one = setups(16, None).chain(setups(16, Some(37))).map(|(isa, setup)| (isa, setup, one));
    let with_several =
        setups(16, Some(300)).filter(|&(isa, _)| isa == Isa::detect()).map(|(isa, setup)| (isa, setup, several));
    for (isa, setup, heads) in with_one.chain(with_several) {
        let qkv = (random(TOKENS, heads.qkv_width(), 1) * 2.0).unwrap();
        let whole = Layer::new(isa, 1, setup, heads).in_chunks(&qkv, TOKENS);
        for (threads, chunk) in [(1, 1), (3, 1), (2, 5), (2, 129)] {
            assert!(
                Layer::new(isa, threads, setup, heads).in_chunks(&qkv, chunk) == whole,
                "{isa} {setup:?} {threads} {chunk}"
            );
        }
    }
}

/// One position's weight is 1, so its result is its value as the cache holds it.
#[test]
fn every_fp8_value_comes_back_from_the_cache_exactly() {
    let heads = Heads { query: 1, kv: 1, size: 256 };
    let values: Vec<f32> =
        (0..=u8::MAX).map(|code| if e4m3::is_nan(code) { 0.0 } else { e4m3::decode(code) }).collect();
    let row = [vec![0.0; 2 * heads.size], values.clone()].concat();
    for (isa, setup) in setups(16, Some(1)).filter(|(_, setup)| setup.fp8_cache) {
        let layer = Layer::new(isa, 1, setup, heads);
        // So many rows share a widened copy.
        for rows in [1, TOKENS] {
            let results = layer.attend(&Tensor::new(vec![row.clone(); rows], &Device::Cpu).unwrap(), 0);
            assert!(results.iter().all(|result| *result == values), "{isa} {setup:?} {rows}");
        }
    }
}

#[test]
fn head_norms_scale_each_query_and_key_but_no_value() {
    let heads = Heads { query: 2, kv: 1, size: 24 };
    let setup = Setup::new(DType::F32, 16);
    let qkv = random(20, heads.qkv_width(), 1);
    let [query, key] = [2, 3].map(|seed| Norm { weight: random(1, 24, seed).flatten_all().unwrap(), epsilon: 0.01 });
    let mut normed = rows_of(&qkv);
    for (head, norm) in normed.iter_mut().flat_map(|row| row.chunks_mut(24).zip([&query, &query, &key])) {
        let size = (head.iter().map(|value| value * value).sum::<f32>() / 24.0 + 0.01).sqrt();
        head.iter_mut().zip(norm.weight.to_vec1::<f32>().unwrap()).for_each(|(value, weight)| *value *= weight / size);
    }
    let layer = Layer { head_norms: Some([query, key]), ..Layer::new(Isa::detect(), 2, setup, heads) };
    assert_close(&layer.attend(&qkv, 0)[19], &plain(&setup, heads, &normed, 19), 2e-5, "head norms");
}

#[test]
fn a_layer_keeps_to_its_own_blocks_of_a_pool_that_was_sized_for_larger_heads() {
    let setup = Setup::new(DType::BF16, 16);
    let large = Heads { query: 4, kv: 2, size: 64 };
    let small = Heads { query: 3, kv: 1, size: 24 };
    let qkv = random(TOKENS - 32, large.qkv_width(), 1);
    let mut shared = Layer { other_blocks: 2, ..Layer::new(Isa::detect(), 2, setup, large) };
    let expected = shared.attend(&qkv, 0).split_off(TOKENS - 33);

    let large_layer = shared.layer;
    shared = Layer { layer: shared.kernels.attention_layer(small, 0).unwrap(), other_blocks: 0, ..shared };
    let small_qkv = random(32, small.qkv_width(), 2);
    assert!(shared.attend(&small_qkv, 0) == Layer::new(Isa::detect(), 2, setup, small).attend(&small_qkv, 0));

    shared = Layer { layer: large_layer, other_blocks: 2, ..shared };
    assert!(shared.attend(&qkv.narrow(0, TOKENS - 33, 1).unwrap(), TOKENS - 33) == expected);
}

#[test]
fn blocks_come_back_from_the_host_as_they_were() {
    let heads = Heads { query: 2, kv: 2, size: 24 };
    let layer = Layer::new(Isa::detect(), 2, Setup::new(DType::BF16, 16), heads);
    let qkv = random(33, 144, 1);
    let caches = std::slice::from_ref(&layer.cache);
    let host = layer.kernels.host_cache(layer.layer.block_bytes(), 1, 3).unwrap();
    let copies = [(33, 2), (32, 0)].map(|(block, slot)| BlockCopy { block: BlockId(block), slot });
    let last = qkv.narrow(0, 32, 1).unwrap();
    let expected = layer.attend(&qkv, 0).split_off(32);
    layer.kernels.copy_blocks(caches, &host, &copies, &[]).unwrap();
    layer.attend(&random(32, 144, 2), 0);
    assert_ne!(layer.attend(&last, 32), expected);
    layer.kernels.copy_blocks(caches, &host, &[], &copies).unwrap();
    assert_eq!(layer.attend(&last, 32), expected);
}
