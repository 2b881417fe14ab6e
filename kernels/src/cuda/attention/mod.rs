//! Rotary embeddings, the cache write and attention, whose candidates share their parameters and one layout of the cache.

mod candidates;

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor, bail};

use super::address::{Address, address};
use super::candidate::{Candidate, Context, Op};
use super::memory::Buffer;
use super::metadata::{GraphKey, MetadataBuilder, TASK_QUERIES, alike_groups};
use super::rowwise::NormParams;
use crate::{Attention, CacheScales, Heads, Setup, Shape};

/// As in `cuda/merge.cuh`.
const PARTIAL_EXTRA: usize = 8;

pub struct PagedAttention {
    partials: Buffer,
    arrivals: Buffer,
}

impl Op for PagedAttention {
    type Shape = ();
    /// How many blocks a multiprocessor holds, which contexts are split to fill; 0 if they must stay whole.
    type Requirements = usize;
    type Call<'a> = AttentionCall;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&candidates::Flash, &candidates::Plain];

    fn describe((): ()) -> Shape {
        Shape::Attention
    }
}

/// Mirrors the struct in `cuda/attention.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    out: Address,
    qkv: Address,
    cache: Address,
    tasks: Address,
    tables: Address,
    lines: Address,
    rotations: Address,
    partials: Address,
    arrivals: Address,
    query_norm: NormParams,
    key_norm: NormParams,
    heads: [u32; 4],
    table_stride: u32,
    window: u32,
    score_scale: f32,
    key_scale: f32,
    value_scale: f32,
    fp8_cache: u32,
    stages: u32,
    rows_are_independent: u32,
}

pub struct AttentionCall {
    params: Params,
    key: GraphKey,
    tasks: usize,
}

/// The tensors of a call.
#[derive(Clone, Copy)]
pub struct Tensors<'a> {
    pub out: &'a Tensor,
    pub qkv: &'a Tensor,
    pub rotations: &'a Tensor,
}

/// The size of the head that a kernel is compiled for.
fn padded_size(heads: Heads) -> usize {
    heads.size.next_power_of_two().max(64)
}

impl PagedAttention {
    pub fn new(context: &Context, builder: &MetadataBuilder) -> Result<Self> {
        let Setup { heads, fp8_cache, .. } = context.setup;
        if !heads.size.is_multiple_of(8) || heads.size > 256 {
            bail!("the head size is {}; on a GPU it must be a multiple of 8, up to 256", heads.size);
        }
        if fp8_cache && !heads.size.is_multiple_of(16) {
            bail!("the head size is {}; --kv-cache-dtype fp8 on a GPU needs a multiple of 16", heads.size);
        }
        let blocks = builder.most_parts() * heads.kv;
        Ok(Self {
            partials: Buffer::new(&context.gpu, blocks * TASK_QUERIES * (padded_size(heads) + PARTIAL_EXTRA) * 4)?,
            arrivals: Buffer::counters(&context.gpu, blocks)?,
        })
    }

    pub fn resident_blocks(context: &Context, rows: usize) -> Result<usize> {
        context.choose::<Self>((), rows)?.requirements(context, ())
    }

    /// `words` is where the batch's plan starts.
    pub fn attend(
        &self,
        context: &Context,
        key: GraphKey,
        words: Address,
        tensors: Tensors,
        layer: Attention,
    ) -> Result<()> {
        let Setup { dtype, heads, block_size, fp8_cache, groups, .. } = context.setup;
        let at = |offset: usize| words + 4 * offset as Address;
        let slides = layer.group >= groups.full;
        let alike = alike_groups(groups)[usize::from(slides)].clone();
        let tasks = key.tasks[usize::from(slides)];
        let window = if slides { groups.window } else { usize::MAX };
        let scales = if fp8_cache { layer.cache_scales } else { CacheScales::ONE };
        let params = Params {
            out: address(tensors.out, dtype, &[key.rows, heads.query_width()])?,
            qkv: address(tensors.qkv, dtype, &[key.rows, heads.qkv_width()])?,
            cache: address(&layer.cache.0, layer.cache.0.dtype(), layer.cache.0.dims())?,
            tasks: at(tasks.at),
            tables: at(key.tables_at + layer.group - alike.start),
            lines: at(key.lines_at + layer.group * key.rows),
            rotations: address(tensors.rotations, DType::F32, &[key.rows, heads.size])?,
            partials: self.partials.start,
            arrivals: self.arrivals.start,
            query_norm: NormParams::new(layer.head_norms.map(|norms| &norms.query), heads.size)?,
            key_norm: NormParams::new(layer.head_norms.map(|norms| &norms.key), heads.size)?,
            heads: [heads.query, heads.kv, heads.size, block_size].map(|count| count as u32),
            table_stride: alike.len() as u32,
            window: window.min(i32::MAX as usize) as u32,
            score_scale: LOG2_E * layer.scale * scales.key,
            key_scale: scales.key,
            value_scale: scales.value,
            fp8_cache: fp8_cache.into(),
            stages: 0,
            rows_are_independent: key.rows_are_independent.into(),
        };
        context.choose::<Self>((), key.rows)?.launch(context, &AttentionCall { params, key, tasks: tasks.count })
    }
}
