//! The kernels on an NVIDIA GPU. candle owns the device and the tensors; the kernels' source is in `cuda/`.
//!
//! `matmul`, `attention`, `experts` and `sample` each hold an operation with its candidates, and `candidate` says how
//! to add one. `passes` runs or replays a forward pass, whose batch `metadata` encodes. The rest wraps the driver.

mod address;
mod attention;
mod candidate;
mod collectives;
mod cublaslt;
mod device;
mod driver_version;
mod encoding;
mod experts;
mod fp4_operands;
mod gate;
mod guesses;
mod hopper;
mod inputs;
mod latent;
mod launch;
mod loading;
mod lora;
mod matmul;
mod memory;
mod metadata;
mod modules;
mod nccl;
mod offload;
mod offloaded;
mod packing;
mod passes;
mod per_layer;
mod pinned;
mod profile;
mod recurrent;
mod row_threads;
mod rowwise;
mod sample;
mod scales;
mod sensors;
mod split_k;
mod staging;
mod states;
mod streams;
mod weights;

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::{D, DType, Device, Result, Tensor, bail};
use paceline_core::BlockCopy;

use self::address::{Address, address, uninitialised};
use self::attention::{Arguments, PagedAttention, line_bytes};
use self::candidate::Context;
use self::device::CudaGpu;
pub use self::device::open;
use self::experts::Moe;
use self::guesses::Guesses;
use self::inputs::{Inputs, ROW_MULTIPLE};
use self::latent::{Latent, Metadata, Selector};
use self::launch::{Argument, arguments};
use self::lora::Adapters;
use self::matmul::{Matmul, Projection};
use self::memory::Scratch;
use self::metadata::TaskShape;
use self::nccl::Nccl;
pub use self::nccl::connect;
use self::offload::Offload;
use self::offloaded::OffloadedWeights;
use self::passes::Passes;
use self::profile::Profile;
use self::recurrent::Recurrent;
use self::row_threads::row_threads;
use self::sample::Sampler;
use self::weights::as_table;
use crate::matrix::Opaque;
use crate::{
    Activation, AdapterLimits, AdapterPacker, AddNorm, Attention, AttentionLayer, Backends, Batch, Budget, Choice,
    Chosen, Collectives, Columns, Encoding, Experts, Guessing, Heads, HostCache, IndexHeads, IndexLayer, Indexer,
    Kernels, KvCache, LatentAttention, LatentHeads, LatentLayer, LatentUp, LayerCache, LayerState, Linear, LoraSite,
    Matrix, MatrixSource, MixInputs, Mixture, Mlp, Norm, OffloadSpeed, Offloaded, PerLayerGate, PositionScaling,
    PostNorm, Recurrence, RecurrentBuffers, RecurrentShape, Rotary, Setup, Shape, Source, StreamOp, StreamShape, Term,
};

pub struct CudaKernels {
    passes: Passes,
    input_scratch: Scratch,
    term_scratch: Scratch,
    moe: Moe,
    attention: RefCell<HashMap<Heads, PagedAttention>>,
    recurrent: Recurrent,
    latent: Latent,
    selector: Selector,
    sampler: RefCell<Sampler>,
    offloaded: RefCell<OffloadedWeights>,
    nccl: RefCell<Option<Nccl>>,
    guesses: RefCell<Guesses>,
    adapters: RefCell<Option<Adapters>>,
    context: Context,
}

impl CudaKernels {
    fn new(gpu: Arc<CudaGpu>, setup: Setup) -> Result<Self> {
        modules::expect_16_bits(setup.dtype)?;
        let context = Context::new(gpu, setup)?;
        Ok(Self {
            passes: Passes::new(&context)?,
            input_scratch: Scratch::default(),
            term_scratch: Scratch::default(),
            moe: Moe::new(&context)?,
            attention: RefCell::default(),
            recurrent: Recurrent::default(),
            latent: Latent::default(),
            selector: Selector::default(),
            sampler: RefCell::new(Sampler::new(&context)?),
            offloaded: RefCell::default(),
            nccl: RefCell::default(),
            guesses: RefCell::default(),
            adapters: RefCell::default(),
            context,
        })
    }

    fn prepare_attention(
        &self,
        heads: Heads,
        group: usize,
        budget: Option<Budget>,
        is_two_way: bool,
    ) -> Result<AttentionLayer> {
        let setup = &self.context.setup;
        if let Entry::Vacant(entry) = self.attention.borrow_mut().entry(heads) {
            entry.insert(PagedAttention::new(&self.context, heads, self.passes.most_parts(heads))?);
        }
        let block_bytes = 2 * setup.block_size * heads.kv * line_bytes(setup, heads);
        let layer = AttentionLayer { heads, group, block_bytes, budget, is_two_way };
        self.passes.add_shape(&self.context, TaskShape::of(layer, setup.groups))?;
        Ok(layer)
    }
}

impl Kernels for CudaKernels {
    fn device(&self) -> &Device {
        &self.context.gpu.device
    }

    fn activation_dtype(&self) -> DType {
        self.context.setup.dtype
    }

    fn candidates(&self, shape: Shape, rows: usize) -> Vec<&'static str> {
        match shape {
            Shape::Matmul(shape) => self.context.candidates::<Matmul>(shape, rows),
            Shape::Attention(heads) => self.context.candidates::<PagedAttention>(heads, rows),
            Shape::Recurrent(shape) => self.context.candidates::<Recurrent>(shape, rows),
            Shape::LatentAttention(heads) => self.context.candidates::<Latent>(heads, rows),
            Shape::Indexer(heads) => self.context.candidates::<Selector>(heads, rows),
            Shape::Experts(shape) => self.context.candidates::<Moe>(shape, rows),
            Shape::Sampling { vocab_size } => self.context.candidates::<Sampler>(vocab_size, rows),
        }
    }

    fn use_backends(&self, backends: Backends) {
        self.passes.forget_graphs();
        self.context.backends.replace(backends);
    }

    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeros((rows.next_multiple_of(ROW_MULTIPLE), width), dtype, self.device())?.narrow(0, 0, rows)
    }

    fn load_with_progress(&self, sources: &[Source], loaded: &(dyn Fn(usize) + Sync)) -> Result<Vec<Matrix>> {
        loading::load(&self.context, sources, &self.input_scratch, loaded)
    }

    fn load_offloaded(&self, groups: Vec<Offloaded>, loaded: &(dyn Fn(usize) + Sync)) -> Result<Vec<Vec<Matrix>>> {
        let (offloaded, matrices) = OffloadedWeights::load(&self.context, groups, &self.input_scratch, loaded)?;
        self.offloaded.replace(offloaded);
        Ok(matrices)
    }

    fn time_offload(&self) -> Result<OffloadSpeed> {
        self.offloaded.borrow().time(&self.context)
    }

    fn collectives(&self) -> Result<&dyn Collectives> {
        Ok(self)
    }

    fn sibling(&self, setup: Setup) -> Result<Box<dyn Kernels>> {
        Ok(Box::new(Self::new(Arc::clone(&self.context.gpu), setup)?))
    }

    fn guessing(&self) -> &dyn Guessing {
        self
    }

    fn encoding(&self) -> &dyn Encoding {
        self
    }

    fn prepare_adapters(&self, sites: &[LoraSite], limits: AdapterLimits) -> Result<Arc<dyn AdapterPacker>> {
        let (adapters, packer) = Adapters::new(&self.context, sites, limits)?;
        self.adapters.replace(Some(adapters));
        Ok(packer)
    }

    fn add_lora(&self, out: &Tensor, input: &Tensor, site: &LoraSite, batch: &Batch) -> Result<()> {
        let Some(adapters) = &*self.adapters.borrow() else { bail!("no room was set aside for adapters") };
        adapters.add(&self.context, out, input, site, batch.rows())
    }

    fn activate(&self, out: &Tensor, gate_up: &Tensor, activation: Activation) -> Result<()> {
        let (rows, width) = out.dims2()?;
        let start = |tensor, width| address(tensor, self.activation_dtype(), &[rows, width]);
        let out = Inputs::elements(start(out, width)?, rows, width);
        gate::run(&self.context, out, start(gate_up, activation.projections() * width)?, activation)
    }

    fn copy_columns(&self, out: Columns, input: &Tensor) -> Result<()> {
        rowwise::copy_columns(&self.context, out, input)
    }

    fn mixture(&self, experts: Experts) -> Result<Mixture> {
        Ok(Mixture(Opaque::new(self.moe.prepare(&self.context, &self.offloaded.borrow(), experts)?)))
    }

    fn attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer> {
        self.prepare_attention(heads, group, None, false)
    }

    fn two_way_attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer> {
        self.prepare_attention(heads, group, None, true)
    }

    fn sparse_attention_layer(&self, heads: Heads, group: usize, budget: Budget) -> Result<AttentionLayer> {
        self.prepare_attention(heads, group, Some(budget), false)
    }

    fn recurrent_layer(&self, shape: RecurrentShape) -> Result<()> {
        self.recurrent.prepare(&self.context, shape)
    }

    fn kv_cache(&self, block_bytes: usize, blocks: usize) -> Result<KvCache> {
        let setup = &self.context.setup;
        let attention = self.attention.borrow();
        let lines = |&heads: &Heads| blocks.saturating_mul(block_bytes) / line_bytes(setup, heads);
        if attention.keys().any(|heads| i32::try_from(lines(heads)).is_err()) {
            bail!("a KV pool of {blocks} blocks is more than the kernels can address; try a smaller --kv-cache-tokens");
        }
        if self.recurrent.is_used() {
            self.passes.reserve_states(&self.context, blocks)?;
        }
        let shape = [blocks, block_bytes];
        // With unlike layers or in a draft, some bytes are never written, and offload copies those too.
        let is_plain = setup.groups.count() == 1 && attention.len() == 1 && !self.recurrent.is_used();
        let memory = match is_plain && !setup.is_draft {
            true => uninitialised(self.device(), DType::U8, &shape)?,
            false => Tensor::zeros(&shape, DType::U8, self.device())?,
        };
        Ok(KvCache { memory, block_bytes })
    }

    fn host_cache(&self, block_bytes: usize, caches: usize, slots: usize) -> Result<HostCache> {
        let offload = Offload::new(&self.context.gpu, self.activation_dtype(), block_bytes, caches, slots)?;
        Ok(HostCache { memory: Opaque::new(offload), block_bytes })
    }

    fn copy_blocks(
        &self,
        caches: &[KvCache],
        host: &HostCache,
        saves: &[BlockCopy],
        restores: &[BlockCopy],
    ) -> Result<()> {
        host.expect_blocks_like(caches)?;
        host.memory.get::<Offload>()?.copy(caches, saves, restores)
    }

    fn run(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        let context = &self.context;
        let run = || self.passes.run(context, batch, &|| self.offloaded.borrow().around(context, batch.rows(), pass));
        if !batch.has_adapters {
            return run();
        }
        self.adapters.borrow_mut().iter_mut().try_for_each(|adapters| adapters.begin_pass(context, batch))?;
        run()?;
        self.adapters.borrow().iter().try_for_each(|adapters| adapters.end_pass(context))
    }

    fn record(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        let can_record = !self.context.gpu.is_profiled() && self.offloaded.borrow().can_record(batch.rows());
        if can_record { self.passes.record(&self.context, batch, pass) } else { Ok(()) }
    }

    fn finish(&self) -> Result<()> {
        self.context.gpu.stream.synchronize().w()
    }

    fn embed(&self, residual: &Tensor, table: &Matrix, scale: f32, _batch: &Batch) -> Result<()> {
        let (key, rows) = self.passes.current()?;
        let width = table.inputs;
        let out = address(residual, DType::F32, &[key.rows, width])?;
        let weights = as_table(table)?;
        let chosen = self.sampler.borrow().chosen_tokens()?;
        let arguments = arguments![out, Argument::of(weights), rows, chosen, scale];
        self.context.kernel("basic", "embed")?.launch((key.rows, 1), row_threads(width)?, arguments)
    }

    fn rotations(&self, out: &Tensor, frequencies: &Tensor, scaling: PositionScaling, _batch: &Batch) -> Result<()> {
        let (key, rows) = self.passes.current()?;
        let half = frequencies.dim(D::Minus1)?;
        let axes = frequencies.elem_count() / half;
        let out = address(out, DType::F32, &[key.rows, 2 * half])?;
        let frequencies = address(frequencies, DType::F32, frequencies.dims())?;
        self.context.kernel("basic", "rotations")?.launch(
            (key.rows, 1),
            half,
            arguments![out, frequencies, rows, half, axes, scaling.gain, scaling.beta, scaling.period],
        )
    }

    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        delta_norm: Option<PostNorm>,
        norm: Option<&Norm>,
    ) -> Result<()> {
        let input = AddNorm { normed: out, residual, delta, delta_norm, norm };
        rowwise::add_norm(&self.context, rowwise::normed(&self.context, input)?, input)
    }

    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        let offloaded = &*self.offloaded.borrow();
        let projection = Projection::new(&self.context, offloaded, out, linear)?;
        projection.run(projection.inputs_in(input)?)
    }

    fn gated_linear(
        &self,
        out: &Tensor,
        gate_up: &Tensor,
        input: &Tensor,
        linear: &Linear,
        activation: Activation,
    ) -> Result<()> {
        let offloaded = &*self.offloaded.borrow();
        let projection = Projection::gated(&self.context, offloaded, gate_up, linear, activation)?;
        let activated = projection.activated_in(out, activation)?;
        projection.run_gated(projection.inputs_in(input)?, activation, activated, activated).map(drop)
    }

    fn normed_linear(&self, out: &Tensor, input: AddNorm, linear: &Linear) -> Result<()> {
        let offloaded = &*self.offloaded.borrow();
        let projection = Projection::new(&self.context, offloaded, out, linear)?;
        let normed = projection.inputs_for(input.normed)?;
        rowwise::add_norm(&self.context, normed, input)?;
        projection.run(normed)
    }

    fn normed_mlp(&self, out: &Tensor, input: AddNorm, mlp: Mlp) -> Result<()> {
        let offloaded = &*self.offloaded.borrow();
        let gate_up = Projection::gated(&self.context, offloaded, mlp.gate_up_scratch, mlp.gate_up, mlp.activation)?;
        let down = Projection::new(&self.context, offloaded, out, mlp.down)?;
        let normed = gate_up.inputs_for(input.normed)?;
        rowwise::add_norm(&self.context, normed, input)?;
        let wanted = down.inputs_for(mlp.activated_scratch)?;
        let elements = gate_up.activated_in(mlp.activated_scratch, mlp.activation)?;
        down.run(gate_up.run_gated(normed, mlp.activation, wanted, elements)?)
    }

    fn mix(&self, out: &Tensor, inputs: MixInputs, mixture: &Mixture) -> Result<()> {
        self.moe.mix(&self.context, &self.offloaded.borrow(), out, inputs, mixture.0.get()?)
    }

    fn sum_terms(&self, out: &Tensor, terms: [Term; 2]) -> Result<()> {
        experts::sum_terms(&self.context, out, terms)
    }

    fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotary: Rotary,
        cache: LayerCache,
        attention: Attention,
        _batch: &Batch,
    ) -> Result<()> {
        let (key, metadata) = self.passes.current()?;
        let workspaces = self.attention.borrow();
        let Some(workspace) = workspaces.get(&attention.layer.heads) else {
            bail!("a layer was prepared by other kernels");
        };
        workspace.attend(&self.context, &key, metadata, Arguments { out, qkv, rotary, cache, attention })
    }

    fn recur(&self, buffers: RecurrentBuffers, layer: Recurrence, state: LayerState, _batch: &Batch) -> Result<()> {
        self.recurrent.run(&self.context, self.passes.states()?, buffers, layer, state)
    }

    fn gate_per_layer(&self, out: &Tensor, input: PerLayerGate, _batch: &Batch) -> Result<()> {
        let (key, metadata) = self.passes.current()?;
        per_layer::gate(&self.context, &key, metadata, out, input)
    }

    fn stream_op(&self, shape: StreamShape, op: StreamOp, _batch: &Batch) -> Result<()> {
        let chosen = self.sampler.borrow().chosen_tokens()?;
        streams::Streams { context: &self.context, passes: &self.passes, shape, chosen }.run(op)
    }

    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()> {
        rowwise::soft_cap(&self.context, logits, cap)
    }

    fn latent_layer(&self, heads: LatentHeads, group: usize) -> Result<LatentLayer> {
        let shape = Latent::task_shape(&self.context.setup, heads);
        self.passes.add_shape(&self.context, shape)?;
        self.latent.prepare(&self.context, heads, group, self.passes.most_parts(shape.heads))
    }

    fn index_layer(&self, heads: IndexHeads, group: usize, after: usize) -> Result<IndexLayer> {
        self.passes.add_shape(&self.context, Selector::TASKS)?;
        self.selector.prepare(&self.context, heads, group, after)
    }

    fn latent_up(&self, heads: LatentHeads, source: &dyn MatrixSource) -> Result<LatentUp> {
        latent::load_up(&self.context, heads, source)
    }

    fn norm_columns(&self, out: &Tensor, input: Columns, norm: &Norm) -> Result<()> {
        latent::norm_columns(&self.context, out, input, norm)
    }

    fn latent_attention(&self, out: &Tensor, attention: LatentAttention, _batch: &Batch) -> Result<()> {
        let (key, start) = self.passes.current()?;
        self.latent.attend(&self.context, Metadata { key: &key, start }, out, attention)
    }

    fn select_positions(&self, out: &Tensor, indexer: Indexer, _batch: &Batch) -> Result<()> {
        let (key, start) = self.passes.current()?;
        self.selector.select(&self.context, Metadata { key: &key, start }, out, indexer)
    }

    fn gather_picks(&self, out: &Tensor, input: &Tensor, _batch: &Batch) -> Result<()> {
        let (key, words) = self.passes.current()?;
        let dtype = input.dtype();
        let width = input.dim(1)?;
        let out = address(out, dtype, &[key.picks.count, width])?;
        let input = address(input, dtype, &[key.rows, width])?;
        let picks = words + 4 * key.picks.at as Address;
        let chunks = width * dtype.size_in_bytes() / 16;
        self.context.kernel("basic", "gather_rows")?.launch(
            (key.picks.count, 1),
            row_threads(width)?,
            arguments![out, input, picks, chunks],
        )
    }

    fn logits_buffer(&self, rows: usize, vocab_size: usize) -> Result<Tensor> {
        self.sampler.borrow_mut().reserve(&self.context, rows * vocab_size)?;
        self.buffer(DType::F32, rows, vocab_size)
    }

    fn choose(
        &self,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        self.sampler.borrow_mut().start(&self.context, choices, rows_at_once, logits)?;
        self.context.gpu.with_profile(Profile::end_step)
    }

    fn chosen(&self) -> Result<Vec<Chosen>> {
        let chosen = self.sampler.borrow_mut().finish()?;
        self.context.gpu.with_profile(Profile::write)?;
        Ok(chosen)
    }
}
