//! Rotary embeddings, the cache write and attention. The candidates share their parameters and the cache's layout.

mod candidates;
mod wgmma;

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Error, Result, Tensor, bail};

use super::address::{Address, address};
use super::candidate::{Candidate, Context, Op};
use super::memory::Buffer;
use super::metadata::{GraphKey, TaskList, TaskRules, TaskShape, alike_groups, task_queries};
use super::rowwise::NormParams;
use crate::{Attention, Budget, CacheScales, Heads, LayerCache, NewKv, Rotary, Setup, Shape};

/// As in `cuda/merge.cuh`.
const PARTIAL_EXTRA: usize = 8;

/// The workspace for layers of one shape.
pub struct PagedAttention {
    /// The results of the parts of split contexts.
    partials: Buffer,
    arrivals: Buffer,
}

impl Op for PagedAttention {
    type Shape = Heads;
    type Requirements = TaskRules;
    type Call<'a> = AttentionCall;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&wgmma::FlashWgmma, &candidates::Flash, &candidates::Plain];

    fn describe(heads: Heads) -> Shape {
        Shape::Attention(heads)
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
    slots: Address,
    query_rotations: Address,
    key_rotations: Address,
    sinks: Address,
    selection: Address,
    partials: Address,
    arrivals: Address,
    query_norm: NormParams,
    key_norm: NormParams,
    heads: [u32; 4],
    row_width: u32,
    query_stride: u32,
    keys_at: u32,
    values_at: u32,
    new_kv: u32,
    rotated: u32,
    interleaved: u32,
    value_epsilon: f32,
    block_stride: u32,
    table_stride: u32,
    window: u32,
    score_scale: f32,
    key_scale: f32,
    value_scale: f32,
    fp8_cache: u32,
    stages: u32,
    rows_are_independent: u32,
    selection_width: u32,
}

pub struct AttentionCall {
    params: Params,
    rows: usize,
    list: TaskList,
    prompt_tasks: Address,
    /// The keys and values that the cache has room for.
    cache_lines: usize,
}

impl AttentionCall {
    /// The heads of a row that are rotated or stored.
    fn written_heads(&self) -> usize {
        (self.params.heads[0] + 2 * self.params.new_kv) as usize
    }

    fn has_queries(&self) -> bool {
        self.params.heads[0] > 0
    }
}

/// What [`crate::Kernels::attention`] was given.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub out: &'a Tensor,
    pub qkv: &'a Tensor,
    pub rotary: Rotary<'a>,
    pub cache: LayerCache<'a>,
    pub attention: Attention<'a>,
}

/// The size of the head that a kernel is compiled for.
fn padded_size(heads: Heads) -> usize {
    heads.size.next_power_of_two().max(64)
}

/// The bytes of one key or value in the cache.
pub fn line_bytes(setup: &Setup, heads: Heads) -> usize {
    heads.size * if setup.fp8_cache { 1 } else { setup.dtype.size_in_bytes() }
}

impl PagedAttention {
    /// Allocates for batches whose contexts are split into at most `most_parts` in all.
    pub fn new(context: &Context, heads: Heads, most_parts: usize) -> Result<Self> {
        if !heads.size.is_multiple_of(8) || heads.size > 512 {
            bail!("the head size is {}; on a GPU it must be a multiple of 8, up to 512", heads.size);
        }
        if context.setup.fp8_cache && !heads.size.is_multiple_of(16) {
            bail!("the head size is {}; --kv-cache-dtype fp8 on a GPU needs a multiple of 16", heads.size);
        }
        let blocks = most_parts * heads.kv;
        Ok(Self {
            partials: Buffer::new(
                &context.gpu,
                blocks * task_queries(heads) * (padded_size(heads) + PARTIAL_EXTRA) * 4,
            )?,
            arrivals: Buffer::counters(&context.gpu, blocks)?,
        })
    }

    pub fn task_rules(context: &Context, heads: Heads, rows: usize) -> Result<TaskRules> {
        context.choose::<Self>(heads, rows)?.requirements(context, heads)
    }

    /// `metadata` is where the batch's words start.
    pub fn attend(&self, context: &Context, key: &GraphKey, metadata: Address, arguments: Arguments) -> Result<()> {
        let Setup { dtype, block_size, fp8_cache, groups, .. } = context.setup;
        let Arguments { out, qkv, rotary, cache: LayerCache { cache, scales }, attention } = arguments;
        let layer = attention.layer;
        let heads = layer.heads;
        let shape = TaskShape::of(layer, groups);
        let list = key.task_lists.iter().find(|list| list.shape == shape);
        let list = *list.ok_or_else(|| Error::msg("a layer was prepared by other kernels"))?;
        let at = |offset: usize| metadata + 4 * offset as Address;
        let alike = alike_groups(groups, shape.slides);
        let window = if shape.slides { groups.window } else { usize::MAX };
        let scales = if fp8_cache { scales } else { CacheScales::ONE };
        let layout = attention.layout;
        let has_queries = layout.new != NewKv::WithoutQueries;
        let rotated = rotary.rotated(heads)?;
        if !rotated.is_multiple_of(8) {
            bail!("{rotated} of a head's dimensions are rotated; on a GPU it must be a multiple of 8");
        }
        let rotations = |table| address(table, DType::F32, &[key.rows, rotated]);
        let selection_width = layer.budget.map_or(0, Budget::width);
        let params = Params {
            out: if has_queries { address(out, dtype, &[key.rows, heads.query_width()])? } else { 0 },
            qkv: address(qkv, dtype, &[key.rows, layout.width(heads)])?,
            cache: address(&cache.memory, DType::U8, cache.memory.dims())?,
            tasks: at(list.tasks.at),
            tables: at(key.tables_at + layer.group - alike.start),
            slots: at(key.slots_at + layer.group * key.rows),
            query_rotations: rotary.rotations.map_or(Ok(0), |both| rotations(both.queries))?,
            key_rotations: rotary.rotations.map_or(Ok(0), |both| rotations(both.keys))?,
            sinks: attention.sinks.map_or(Ok(0), |sinks| address(sinks, DType::F32, &[heads.query]))?,
            selection: attention
                .selected()?
                .map_or(Ok(0), |(tensor, _)| address(tensor, DType::F32, &[key.rows, selection_width]))?,
            partials: self.partials.start,
            arrivals: self.arrivals.start,
            query_norm: NormParams::new(rotary.norms.query, heads.size)?,
            key_norm: NormParams::new(rotary.norms.key, heads.size)?,
            heads: [usize::from(has_queries) * heads.query, heads.kv, heads.size, block_size].map(|count| count as u32),
            row_width: layout.width(heads) as u32,
            query_stride: layout.query_stride(heads) as u32,
            keys_at: layout.keys_at(heads) as u32,
            values_at: layout.values_at(heads) as u32,
            new_kv: if layout.new == NewKv::Nothing { 0 } else { heads.kv as u32 },
            rotated: rotated as u32,
            interleaved: rotary.rotations.is_some_and(|both| both.interleaved).into(),
            value_epsilon: rotary.norms.value.unwrap_or(-1.0),
            block_stride: cache.block_stride(layer.block_bytes, line_bytes(&context.setup, heads))? as u32,
            table_stride: alike.len() as u32,
            window: window.min(i32::MAX as usize) as u32,
            score_scale: LOG2_E * attention.scale * scales.key,
            key_scale: scales.key,
            value_scale: scales.value,
            fp8_cache: fp8_cache.into(),
            stages: 0,
            rows_are_independent: list.rows_are_independent.into(),
            selection_width: selection_width as u32,
        };
        let cache_lines = cache.memory.elem_count() / line_bytes(&context.setup, heads);
        let call = AttentionCall { params, rows: key.rows, list, prompt_tasks: at(list.prompt_tasks.at), cache_lines };
        context.choose::<Self>(heads, key.rows)?.launch(context, &call)
    }
}
