//! From tensors to the CPU kernels' slices.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{D, DType, Device, Error, Result, Tensor};
use paceline_core::{BlockCopy, TokenId};

use super::guesses::Tokens;
use super::linear::Product;
use super::memory::{self, Values, read, write};
use super::paging::Paging;
use super::rotary::{self, Projections, Turning};
use super::rowwise::Scaling;
use super::tile::with_cache_element;
use super::{
    Cpu, Isa, attention, cache_write, experts, gate, latent, linear, lora, offload, per_layer, rowwise, sample, streams,
};
use crate::kernels::pieces;
use crate::layer::Gate;
use crate::matrix::Opaque;
use crate::{
    Activation, AdapterLimits, AdapterPacker, Attention, AttentionLayer, Batch, Budget, Choice, Chosen, Columns,
    Encoding, Experts, Guessing, Heads, HostCache, IndexHeads, IndexLayer, Indexer, Kernels, KvCache, LatentAttention,
    LatentHeads, LatentLayer, LatentUp, LayerCache, LayerState, Linear, LoraSite, Matrix, MatrixSource, MixInputs,
    Mixture, NewKv, Norm, PerLayerGate, PositionScaling, PostNorm, Recurrence, RecurrentBuffers, Rotary, Setup, Source,
    StreamOp, StreamShape, Term, Token,
};

/// Blocks start on cache lines, as the tiles in them do.
const BLOCK_ALIGNMENT: usize = 64;

pub struct CpuKernels {
    pub(super) cpu: Cpu,
    setup: Setup,
    tokens: Tokens,
}

struct ReadNorm<'a>(Values<'a, f32>, f32);

impl<'a> ReadNorm<'a> {
    fn new(norm: &'a Norm, width: usize) -> Result<Self> {
        Ok(Self(read(&norm.weight, &[width])?, norm.epsilon))
    }

    fn of(norm: Option<&'a Norm>, width: usize) -> Result<Option<Self>> {
        norm.map(|norm| Self::new(norm, width)).transpose()
    }

    fn scaling(&self) -> Scaling<'_> {
        Scaling { weight: &self.0, epsilon: self.1 }
    }
}

impl CpuKernels {
    pub fn new(isa: Isa, threads: usize, setup: Setup) -> Result<Self> {
        Ok(Self { cpu: Cpu::new(isa, threads)?, setup, tokens: Tokens::default() })
    }

    fn cache_dtype(&self) -> DType {
        if self.setup.fp8_cache { DType::F8E4M3 } else { self.setup.dtype }
    }

    fn blocks(block_bytes: usize, count: usize) -> Result<Tensor> {
        memory::staggered(block_bytes.saturating_mul(count))
    }

    fn multiply(&self, out: &Tensor, input: &Tensor, linear: &Linear, gate: Option<Gate>) -> Result<()> {
        let rows = input.dim(0)?;
        let outputs = linear.outputs();
        let input = &read(input, &[rows, linear.parts[0].inputs])?;
        let bias = linear.bias.as_ref().map(|bias| read(bias, &[outputs])).transpose()?;
        write(out, &[rows, if gate.is_some() { outputs / 2 } else { outputs }], |out| {
            linear::multiply(
                &self.cpu,
                &mut [Product { out, input, parts: &linear.parts, bias: bias.as_deref(), gate }],
            )
        })?
    }

    fn resolve(&self, token: Token, vocab_size: usize) -> Result<TokenId> {
        let token = self.tokens.resolve(token);
        let outside = || Error::msg(format!("token id {} is outside the vocabulary of {vocab_size}", token.0));
        (token.index() < vocab_size).then_some(token).ok_or_else(outside)
    }
}

impl Kernels for CpuKernels {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
        memory::buffer(dtype, rows * width)?.reshape((rows, width))
    }

    fn load_with_progress(&self, sources: &[Source], loaded: &(dyn Fn(usize) + Sync)) -> Result<Vec<Matrix>> {
        linear::load(&self.cpu, &self.setup, sources, loaded)
    }

    fn sibling(&self, setup: Setup) -> Result<Box<dyn Kernels>> {
        Ok(Box::new(Self { cpu: self.cpu.sibling(), setup, tokens: Tokens::default() }))
    }

    fn guessing(&self) -> &dyn Guessing {
        &self.tokens
    }

    fn encoding(&self) -> &dyn Encoding {
        self
    }

    fn prepare_adapters(&self, _: &[LoraSite], _: AdapterLimits) -> Result<Arc<dyn AdapterPacker>> {
        Ok(Arc::new(lora::Packer(self.setup.dtype)))
    }

    fn add_lora(&self, out: &Tensor, input: &Tensor, site: &LoraSite, batch: &Batch) -> Result<()> {
        let rows = out.dim(0)?;
        let input = read(input, &[rows, site.inputs])?;
        write(out, &[rows, site.outputs.iter().sum()], |out| lora::run(&self.cpu, out, &input, site, batch))?
    }

    fn copy_columns(&self, out: Columns, input: &Tensor) -> Result<()> {
        let (rows, width) = input.dims2()?;
        let stride = out.stride(width)?;
        let input = read::<f32>(input, &[rows, width])?;
        write(out.tensor, &[rows, stride], |all: &mut [f32]| {
            for (row, input) in all.chunks_exact_mut(stride).zip(input.chunks_exact(width)) {
                row[out.first..][..width].copy_from_slice(input);
            }
        })
    }

    fn mixture(&self, experts: Experts) -> Result<Mixture> {
        experts.router.routing.check(experts.count())?;
        Ok(Mixture(Opaque::new(experts)))
    }

    fn attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer> {
        let block_len = Paging::new(heads, self.setup.block_size).block_len();
        let block_bytes = block_len * self.cache_dtype().size_in_bytes();
        Ok(AttentionLayer { heads, group, block_bytes, budget: None, is_two_way: false })
    }

    fn two_way_attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer> {
        Ok(AttentionLayer { is_two_way: true, ..self.attention_layer(heads, group)? })
    }

    /// A page takes memory from when it is first written.
    fn kv_cache(&self, block_bytes: usize, blocks: usize) -> Result<KvCache> {
        Ok(KvCache { memory: Self::blocks(block_bytes, blocks)?, block_bytes })
    }

    fn host_cache(&self, block_bytes: usize, caches: usize, slots: usize) -> Result<HostCache> {
        Ok(HostCache { memory: Opaque::new(Self::blocks(block_bytes, caches.saturating_mul(slots))?), block_bytes })
    }

    fn copy_blocks(
        &self,
        caches: &[KvCache],
        host: &HostCache,
        saves: &[BlockCopy],
        restores: &[BlockCopy],
    ) -> Result<()> {
        host.expect_blocks_like(caches)?;
        offload::copy_blocks(caches, host.memory.get()?, host.block_bytes, saves, restores)
    }

    fn run(&self, _batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        pass()
    }

    fn record(&self, _batch: &Batch, _pass: &dyn Fn() -> Result<()>) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn embed(&self, residual: &Tensor, table: &Matrix, scale: f32, batch: &Batch) -> Result<()> {
        write(residual, &[batch.rows(), table.inputs], |out| {
            out.chunks_exact_mut(table.inputs).zip(batch.tokens()).try_for_each(|(row, &token)| {
                linear::unpack_row(row, table, self.resolve(token, table.outputs)?.index())?;
                row.iter_mut().for_each(|value| *value *= scale);
                Ok(())
            })
        })?
    }

    fn rotations(&self, out: &Tensor, frequencies: &Tensor, scaling: PositionScaling, batch: &Batch) -> Result<()> {
        let half = frequencies.dim(D::Minus1)?;
        let frequencies = read(frequencies, frequencies.dims())?;
        write(out, &[batch.rows(), 2 * half], |out| rotary::fill_rotations(out, &frequencies, half, scaling, batch))
    }

    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        delta_norm: Option<PostNorm>,
        norm: Option<&Norm>,
    ) -> Result<()> {
        let shape = residual.dims();
        let width = residual.dim(1)?;
        let delta = delta.map(|delta| read(delta, shape)).transpose()?;
        let norm = ReadNorm::of(norm, width)?;
        let norm = norm.as_ref().map(ReadNorm::scaling);
        let sum_scale = delta_norm.and_then(|post| post.sum_scale).map(|scale| read::<f32>(scale, &[1])).transpose()?;
        let sum_scale = sum_scale.map_or(1.0, |scale| scale[0]);
        let delta_norm = ReadNorm::of(delta_norm.map(|post| post.norm), width)?;
        let delta_norm = delta_norm.as_ref().map(|norm| (norm.scaling(), sum_scale));
        write(out, shape, |out| {
            write(residual, shape, |residual| {
                rowwise::add_norm(&self.cpu, out, residual, width, delta.as_deref(), delta_norm, norm);
            })
        })?
    }

    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        self.multiply(out, input, linear, None)
    }

    fn gated_linear(
        &self,
        out: &Tensor,
        gate_up: &Tensor,
        input: &Tensor,
        linear: &Linear,
        activation: Activation,
    ) -> Result<()> {
        if let Some(gate) = linear::fused_gate(&linear.parts, activation) {
            return self.multiply(out, input, linear, Some(gate));
        }
        self.linear(gate_up, input, linear)?;
        self.activate(out, gate_up, activation)
    }

    fn activate(&self, out: &Tensor, gate_up: &Tensor, activation: Activation) -> Result<()> {
        let (rows, width) = out.dims2()?;
        let gate_up = read(gate_up, &[rows, activation.projections() * width])?;
        write(out, &[rows, width], |out| gate::run(&self.cpu, out, &gate_up, width, activation))
    }

    fn mix(&self, out: &Tensor, inputs: MixInputs, mixture: &Mixture) -> Result<()> {
        experts::mix(&self.cpu, out, inputs, mixture.0.get()?)
    }

    fn sum_terms(&self, out: &Tensor, terms: [Term; 2]) -> Result<()> {
        experts::sum_terms(&self.cpu, out, terms)
    }

    fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotary: Rotary,
        cache: LayerCache,
        attention: Attention,
        batch: &Batch,
    ) -> Result<()> {
        let AttentionLayer { heads, group: layer_group, block_bytes, budget, is_two_way } = attention.layer;
        let LayerCache { cache, scales } = cache;
        let rows = batch.rows();
        let stride_bytes = BLOCK_ALIGNMENT * cache.block_stride(block_bytes, BLOCK_ALIGNMENT)?;
        let paging =
            Paging::new(heads, self.setup.block_size).with_stride(stride_bytes / self.cache_dtype().size_in_bytes());
        let layout = attention.layout;
        let rotated = rotary.rotated(heads)?;
        let query_rotations = rotary.rotations.map(|both| read(both.queries, &[rows, rotated])).transpose()?;
        let key_rotations = rotary.rotations.map(|both| read(both.keys, &[rows, rotated])).transpose()?;
        let query_norm = ReadNorm::of(rotary.norms.query, heads.size)?;
        let key_norm = ReadNorm::of(rotary.norms.key, heads.size)?;
        let interleaved = rotary.rotations.is_some_and(|both| both.interleaved);
        let turning = |norm, rotations| Turning { norm, rotations, rotated, interleaved };
        let qkv = read(qkv, &[rows, layout.width(heads)])?;
        let sinks = attention.sinks.map(|sinks| read(sinks, &[heads.query])).transpose()?;
        let input = Projections {
            qkv: &qkv,
            heads,
            layout,
            queries: turning(query_norm.as_ref().map(ReadNorm::scaling), query_rotations.as_deref().unwrap_or(&[])),
            keys: turning(key_norm.as_ref().map(ReadNorm::scaling), key_rotations.as_deref().unwrap_or(&[])),
            value_epsilon: rotary.norms.value,
            sinks: sinks.as_deref(),
        };
        let selection = attention.selected()?.map(|(tensor, budget)| read::<f32>(tensor, &[rows, budget.width()]));
        let selection = selection.transpose()?;
        let selection = selection.as_deref().map(cast_slice).zip(budget);
        let layer_groups = self.setup.groups;
        with_cache_element!(self.cache_dtype(), W => write(&cache.memory, cache.memory.dims(), |cache: &mut [u8]| {
            let cache: &mut [W] = cast_slice_mut(cache);
            if layout.new != NewKv::Nothing {
                cache_write::run(&self.cpu, cache, paging, input, batch, layer_group, scales);
            }
            if layout.new == NewKv::WithoutQueries {
                return Ok(());
            }
            let scale = attention.scale * scales.key;
            let value_scale = scales.value;
            let is_bf16 = self.setup.dtype == DType::BF16;
            let job =
                attention::Job {
                input, cache, paging, batch, layer_groups, layer_group, is_two_way, selection, scale, value_scale, is_bf16,
            };
            write(out, &[rows, heads.query_width()], |out| job.run(&self.cpu, out))
        })?)
    }

    fn recur(&self, buffers: RecurrentBuffers, layer: Recurrence, state: LayerState, batch: &Batch) -> Result<()> {
        super::recurrent::run(&self.cpu, buffers, layer, state, batch)
    }

    fn gate_per_layer(&self, out: &Tensor, input: PerLayerGate, batch: &Batch) -> Result<()> {
        per_layer::gate(&self.cpu, out, input, batch)
    }

    fn stream_op(&self, shape: StreamShape, op: StreamOp, batch: &Batch) -> Result<()> {
        let tokens = || batch.tokens().iter().map(|&token| Ok(self.resolve(token, usize::MAX)?.0)).collect();
        streams::run(&self.cpu, shape, op, batch, tokens)
    }

    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()> {
        let vocab_size = logits.dim(1)?;
        write(logits, logits.dims(), |logits| rowwise::soft_cap(&self.cpu, logits, vocab_size, cap))
    }

    fn sparse_attention_layer(&self, heads: Heads, group: usize, budget: Budget) -> Result<AttentionLayer> {
        Ok(AttentionLayer { budget: Some(budget), ..self.attention_layer(heads, group)? })
    }

    fn latent_layer(&self, heads: LatentHeads, group: usize) -> Result<LatentLayer> {
        Ok(LatentLayer::new(heads, group, self.setup.block_size, self.cache_dtype().size_in_bytes()))
    }

    fn index_layer(&self, heads: IndexHeads, group: usize, after: usize) -> Result<IndexLayer> {
        Ok(IndexLayer::new(&self.setup, heads, group, after))
    }

    fn latent_up(&self, heads: LatentHeads, source: &dyn MatrixSource) -> Result<LatentUp> {
        latent::load_up(self.setup.dtype, heads, source)
    }

    fn norm_columns(&self, out: &Tensor, input: Columns, norm: &Norm) -> Result<()> {
        latent::norm_columns(&self.cpu, out, input, norm)
    }

    fn latent_attention(&self, out: &Tensor, attention: LatentAttention, batch: &Batch) -> Result<()> {
        latent::attention(&self.cpu, &self.setup, out, attention, batch)
    }

    fn select_positions(&self, out: &Tensor, indexer: Indexer, batch: &Batch) -> Result<()> {
        latent::select_positions(&self.cpu, &self.setup, out, indexer, batch)
    }

    fn gather_picks(&self, out: &Tensor, input: &Tensor, batch: &Batch) -> Result<()> {
        let width = input.dim(1)?;
        let input = read::<f32>(input, &[batch.rows(), width])?;
        write(out, &[batch.picks().len(), width], |out| {
            for (out, row) in out.chunks_exact_mut(width).zip(batch.picks()) {
                out.copy_from_slice(&input[row * width..][..width]);
            }
        })
    }

    fn choose(
        &self,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        let mut chosen = Vec::with_capacity(choices.len());
        for rows in pieces(choices.len(), rows_at_once) {
            let logits = logits(rows.clone())?;
            let choices = &choices[rows];
            let vocab_size = logits.dim(1)?;
            let shape = [choices.len(), vocab_size];
            chosen.extend(write(&logits, &shape, |logits| sample::run(&self.cpu, logits, vocab_size, choices))?);
        }
        self.tokens.chosen.replace(chosen);
        Ok(())
    }

    fn chosen(&self) -> Result<Vec<Chosen>> {
        Ok(self.tokens.chosen.borrow().clone())
    }
}
