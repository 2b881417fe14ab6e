//! The kernels on an NVIDIA GPU. candle owns the device and the tensors; the kernels' source is in `cuda/`.

mod address;
mod attention;
mod candidate;
mod cublaslt;
mod device;
mod driver_version;
mod experts;
mod inputs;
mod launch;
mod loading;
mod matmul;
mod memory;
mod metadata;
mod modules;
mod offload;
mod packing;
mod profile;
mod row_threads;
mod rowwise;
mod sample;
mod scales;
mod sensors;
mod split_k;
mod staging;
mod weights;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::CudaGraph;
use candle_core::cuda_backend::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use paceline_core::BlockCopy;

use self::address::{Address, address, uninitialised};
use self::attention::{PagedAttention, Tensors};
use self::candidate::Context;
use self::device::CudaGpu;
pub use self::device::open;
use self::experts::Moe;
use self::inputs::ROW_MULTIPLE;
use self::launch::{Argument, arguments};
use self::matmul::{Matmul, Projection};
use self::memory::Scratch;
use self::metadata::{GraphKey, MetadataBuilder};
use self::offload::Offload;
use self::profile::Profile;
use self::row_threads::row_threads;
use self::sample::Sampler;
use self::staging::Staging;
use self::weights::{DeviceMatrix, WeightType};
use crate::matrix::Opaque;
use crate::{
    Activation, AddNorm, Attention, Backends, Batch, Choice, Chosen, Experts, HostCache, Kernels, KvCache, Linear,
    Matrix, Mixture, Mlp, Norm, Setup, Shape, Source,
};

pub struct CudaKernels {
    graphs: RefCell<HashMap<GraphKey, Graph>>,
    builder: MetadataBuilder,
    plan: RefCell<Staging>,
    /// Of the batch whose pass is being queued.
    key: Cell<Option<GraphKey>>,
    input_scratch: Scratch,
    moe: Moe,
    attention: PagedAttention,
    sampler: RefCell<Sampler>,
    context: Context,
}

struct Graph(CudaGraph);

// SAFETY: a graph may move between threads; only using it from two at once is forbidden.
unsafe impl Send for Graph {}

impl CudaKernels {
    fn new(gpu: Arc<CudaGpu>, setup: Setup) -> Result<Self> {
        modules::expect_16_bits(setup.dtype)?;
        let builder = MetadataBuilder { setup, multiprocessors: gpu.multiprocessors };
        let context = Context::new(gpu, setup)?;
        Ok(Self {
            graphs: RefCell::default(),
            builder,
            plan: RefCell::new(Staging::new(&context.gpu, builder.max_words())?),
            key: Cell::new(None),
            input_scratch: Scratch::default(),
            moe: Moe::new(&context)?,
            attention: PagedAttention::new(&context, &builder)?,
            sampler: RefCell::new(Sampler::new(&context)?),
            context,
        })
    }

    fn cache_dtype(&self) -> DType {
        if self.context.setup.fp8_cache { DType::U8 } else { self.context.setup.dtype }
    }

    fn plan(&self, batch: &Batch, as_if_split: bool) -> Result<(GraphKey, Vec<u32>)> {
        Ok(self.builder.plan(batch, PagedAttention::resident_blocks(&self.context, batch.rows())?, as_if_split))
    }

    fn capture(&self, key: GraphKey, pass: &dyn Fn() -> Result<()>) -> Result<Graph> {
        let gpu = &self.context.gpu;
        // Loading a module may wait for the device, which a capture forbids.
        gpu.dry_run(|| self.queue(key, pass))?;
        gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        let queued = self.queue(key, pass);
        let graph = gpu.stream.end_capture(CUgraphInstantiate_flags(0));
        let graph = queued.and(graph.w())?.ok_or_else(|| Error::msg("the driver captured no graph"))?;
        graph.upload().w()?;
        Ok(Graph(graph))
    }

    fn queue(&self, key: GraphKey, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        self.key.set(Some(key));
        let result = pass();
        self.key.set(None);
        result
    }

    /// The current batch's key, and where its words start.
    fn planned(&self) -> Result<(GraphKey, Address)> {
        let key = self.key.get().ok_or_else(|| Error::msg("an operation that takes a batch belongs in its pass"))?;
        Ok((key, self.plan.borrow().address()?))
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
            Shape::Attention => self.context.candidates::<PagedAttention>((), rows),
            Shape::Experts(shape) => self.context.candidates::<Moe>(shape, rows),
            Shape::Sampling { vocab_size } => self.context.candidates::<Sampler>(vocab_size, rows),
        }
    }

    fn use_backends(&self, backends: Backends) {
        self.graphs.borrow_mut().clear();
        self.context.backends.replace(backends);
    }

    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeros((rows.next_multiple_of(ROW_MULTIPLE), width), dtype, self.device())?.narrow(0, 0, rows)
    }

    fn load_matrices(&self, sources: &[Source]) -> Result<Vec<Matrix>> {
        loading::load(&self.context, sources, &self.input_scratch)
    }

    fn mixture(&self, experts: Experts) -> Result<Mixture> {
        Ok(Mixture(Opaque::new(self.moe.prepare(&self.context, experts)?)))
    }

    fn kv_block_bytes(&self) -> usize {
        let Setup { heads, block_size, .. } = self.context.setup;
        2 * block_size * heads.kv_width() * self.cache_dtype().size_in_bytes()
    }

    fn kv_cache(&self, blocks: usize) -> Result<KvCache> {
        let Setup { heads, block_size, groups, .. } = self.context.setup;
        let lines = blocks * heads.kv * 2 * block_size;
        if i32::try_from(lines).is_err() {
            bail!("a KV pool of {blocks} blocks is more than the kernels can address; try a smaller --kv-cache-tokens");
        }
        let shape = [lines, heads.size];
        let dtype = self.cache_dtype();
        // A group that is short of layers never writes its blocks in some caches, and offload copies those too.
        let memory = match groups.count() {
            1 => uninitialised(self.device(), dtype, &shape),
            _ => Tensor::zeros(&shape, dtype, self.device()),
        };
        memory.map(KvCache)
    }

    fn host_cache(&self, caches: usize, slots: usize) -> Result<HostCache> {
        let offload = Offload::new(&self.context.gpu, self.activation_dtype(), self.kv_block_bytes(), caches, slots)?;
        Ok(HostCache(Opaque::new(offload)))
    }

    fn copy_blocks(
        &self,
        caches: &[KvCache],
        host: &HostCache,
        saves: &[BlockCopy],
        restores: &[BlockCopy],
    ) -> Result<()> {
        host.0.get::<Offload>()?.copy(caches, saves, restores)
    }

    fn run(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        let (key, words) = self.plan(batch, false)?;
        self.plan.borrow_mut().upload(&words)?;
        self.context.gpu.with_profile(|profile| profile.begin_pass(key.rows))?;
        match self.graphs.borrow().get(&key) {
            Some(Graph(graph)) => graph.launch().w(),
            None => self.queue(key, pass),
        }
    }

    fn record(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.context.gpu.is_profiled() {
            return Ok(());
        }
        let mut keys = vec![self.plan(batch, false)?.0, self.plan(batch, true)?.0];
        keys.dedup();
        for key in keys {
            let graph = self.capture(key, pass)?;
            self.graphs.borrow_mut().insert(key, graph);
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.context.gpu.stream.synchronize().w()
    }

    fn embed(&self, residual: &Tensor, table: &Matrix, scale: f32, _batch: &Batch) -> Result<()> {
        let (key, rows) = self.planned()?;
        let width = table.inputs;
        let out = address(residual, DType::F32, &[key.rows, width])?;
        let stored = table.stored.get::<DeviceMatrix>()?;
        let chosen = self.sampler.borrow().chosen_tokens()?;
        if stored.kind == WeightType::Int4 || stored.weights.order != 0 {
            bail!("an embedding table in INT4 or with reordered columns is not supported");
        }
        let arguments = arguments![out, Argument::of(stored.weights), rows, chosen, scale];
        self.context.kernel("basic", "embed")?.launch((key.rows, 1), row_threads(width)?, arguments)
    }

    fn rotations(&self, out: &Tensor, frequencies: &Tensor, _batch: &Batch) -> Result<()> {
        let (key, rows) = self.planned()?;
        let half = self.context.setup.heads.size / 2;
        let out = address(out, DType::F32, &[key.rows, 2 * half])?;
        let frequencies = address(frequencies, DType::F32, &[half])?;
        self.context.kernel("basic", "rotations")?.launch((key.rows, 1), half, arguments![out, frequencies, rows, half])
    }

    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        delta_norm: Option<&Norm>,
        norm: &Norm,
    ) -> Result<()> {
        let input = AddNorm { normed: out, residual, delta, delta_norm, norm };
        rowwise::add_norm(&self.context, rowwise::normed(&self.context, input)?, input)
    }

    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        let projection = Projection::new(&self.context, out, linear)?;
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
        let projection = Projection::gated(&self.context, gate_up, linear)?;
        let activated = projection.activated_in(out)?;
        projection.run_gated(projection.inputs_in(input)?, activation, activated, activated).map(drop)
    }

    fn normed_linear(&self, out: &Tensor, input: AddNorm, linear: &Linear) -> Result<()> {
        let projection = Projection::new(&self.context, out, linear)?;
        let normed = projection.inputs_for(input.normed)?;
        rowwise::add_norm(&self.context, normed, input)?;
        projection.run(normed)
    }

    fn normed_mlp(&self, out: &Tensor, input: AddNorm, mlp: Mlp) -> Result<()> {
        let gate_up = Projection::gated(&self.context, mlp.gate_up_room, mlp.gate_up)?;
        let down = Projection::new(&self.context, out, mlp.down)?;
        let normed = gate_up.inputs_for(input.normed)?;
        rowwise::add_norm(&self.context, normed, input)?;
        let wanted = down.inputs_for(mlp.activated_room)?;
        down.run(gate_up.run_gated(normed, mlp.activation, wanted, gate_up.activated_in(mlp.activated_room)?)?)
    }

    fn mix(&self, out: &Tensor, input: &Tensor, mixture: &Mixture) -> Result<()> {
        self.moe.mix(&self.context, out, input, mixture.0.get()?)
    }

    fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotations: &Tensor,
        layer: Attention,
        _batch: &Batch,
    ) -> Result<()> {
        let (key, words) = self.planned()?;
        self.attention.attend(&self.context, key, words, Tensors { out, qkv, rotations }, layer)
    }

    fn gather_picks(&self, out: &Tensor, input: &Tensor, _batch: &Batch) -> Result<()> {
        let (key, words) = self.planned()?;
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
