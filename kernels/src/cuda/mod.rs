//! The kernels on an NVIDIA GPU. candle owns the device and the tensors; the kernels' source is in `cuda/`.

mod attention;
mod device;
mod experts;
mod launch;
mod matmul;
mod memory;
mod offload;
mod packing;
mod plan;
mod sample;
mod sensors;
mod staging;
mod tiled;
mod tiling;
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

use self::attention::Attender;
pub use self::device::open;
use self::device::{CudaGpu, Module, uninitialised};
use self::experts::Mixer;
use self::launch::{Address, Argument, Kernel, address, arguments};
use self::matmul::Matmul;
use self::offload::Offload;
use self::plan::{Form, Planner};
use self::sample::Sampler;
use self::staging::Staging;
use self::weights::{Kind, Stored};
use crate::check::{Extra, FirstUse};
use crate::matrix::Opaque;
use crate::{
    Activation, Attention, Batch, Choice, Chosen, Experts, HostCache, Kernels, KvCache, Linear, Matrix, Mixture, Norm,
    Processor, Setup, Source,
};

/// What the norm kernel's 1,024 threads keep in registers.
const MAX_NORM_WIDTH: usize = 16384;

pub struct CudaKernels {
    graphs: RefCell<HashMap<Form, Graph>>,
    planner: Planner,
    plan: RefCell<Staging>,
    /// Of the batch whose pass is being queued.
    form: Cell<Option<Form>>,
    embed: Kernel,
    embed_fp8: Kernel,
    rotations: Kernel,
    add_norm: Kernel,
    gather_rows: Kernel,
    matmul: Matmul,
    mixer: Mixer,
    attention: Attender,
    sampler: RefCell<Sampler>,
    first_use: FirstUse,
    gpu: Arc<CudaGpu>,
}

struct Graph(CudaGraph);

// SAFETY: a graph may move between threads; only using it from two at once is forbidden.
unsafe impl Send for Graph {}

impl CudaKernels {
    fn new(gpu: Arc<CudaGpu>, setup: Setup) -> Result<Self> {
        let (module, planner) =
            (gpu.module(Module::Common, setup.dtype)?, Planner { setup, multiprocessors: gpu.multiprocessors });
        let load = |name| Kernel::load(&gpu, &module, name);
        Ok(Self {
            graphs: RefCell::default(),
            planner,
            plan: RefCell::new(Staging::new(&gpu, planner.max_words())?),
            form: Cell::new(None),
            embed: load("embed")?,
            embed_fp8: load("embed_fp8")?,
            rotations: load("rotations")?,
            add_norm: load("add_norm")?,
            gather_rows: load("gather_rows")?,
            matmul: Matmul::new(&gpu, &setup)?,
            mixer: Mixer::new(&gpu, setup)?,
            attention: Attender::new(&gpu, &planner)?,
            sampler: RefCell::new(Sampler::new(&gpu, &setup)?),
            first_use: FirstUse::new(Processor::Gpu(gpu.clone()), setup),
            gpu,
        })
    }

    fn cache_dtype(&self) -> DType {
        if self.planner.setup.fp8_cache { DType::U8 } else { self.planner.setup.dtype }
    }

    fn queue(&self, form: Form, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        self.form.set(Some(form));
        let result = pass();
        self.form.set(None);
        result
    }

    /// The current batch's form, and where its words start.
    fn planned(&self) -> Result<(Form, Address)> {
        let form = self.form.get().ok_or_else(|| Error::msg("an operation that takes a batch belongs in its pass"))?;
        Ok((form, self.plan.borrow().address()?))
    }
}

fn expect_aligned_rows(width: usize) -> Result<()> {
    if !width.is_multiple_of(8) {
        bail!("a layer is {width} wide; on a GPU, widths must be multiples of 8");
    }
    Ok(())
}

/// For a kernel whose threads move 4 values of a row at a time.
fn row_threads(width: usize) -> Result<usize> {
    expect_aligned_rows(width)?;
    Ok((width / 4).min(1024))
}

/// The `Norm` of `cuda/element.cuh`.
fn norm_argument(norm: Option<&Norm>, width: usize) -> Result<Argument> {
    let Some(Norm { weight, epsilon }) = norm else { return Ok(Argument::of([0u64; 2])) };
    Ok(Argument::of([address(weight, DType::F32, &[width])?, epsilon.to_bits().into()]))
}

impl Kernels for CudaKernels {
    fn device(&self) -> &Device {
        &self.gpu.device
    }

    fn activation_dtype(&self) -> DType {
        self.planner.setup.dtype
    }

    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeros((rows, width), dtype, self.device())
    }

    fn load_matrices(&self, sources: &[Source]) -> Result<Vec<Matrix>> {
        for &source in sources {
            match Kind::of(source) {
                Kind::Floats => {}
                Kind::Fp8 => self.first_use.verify(Extra::Fp8)?,
                Kind::Int4 => self.first_use.verify(Extra::Int4)?,
            }
        }
        self.matmul.load(sources)
    }

    fn mixture(&self, experts: Experts) -> Result<Mixture> {
        self.first_use.verify(Extra::Experts)?;
        Ok(Mixture(Opaque::new(self.mixer.prepare(&self.matmul, experts)?)))
    }

    fn kv_block_bytes(&self) -> usize {
        let Setup { heads, block_size, .. } = self.planner.setup;
        2 * block_size * heads.kv_width() * self.cache_dtype().size_in_bytes()
    }

    fn kv_cache(&self, blocks: usize) -> Result<KvCache> {
        let Setup { heads, block_size, groups, .. } = self.planner.setup;
        let lines = blocks * heads.kv * 2 * block_size;
        if i32::try_from(lines).is_err() {
            bail!("a KV pool of {blocks} blocks is more than the kernels can address; try a smaller --kv-cache-tokens");
        }
        let (shape, dtype) = ([lines, heads.size], self.cache_dtype());
        // A group that is short of layers never writes its blocks in some caches, and offload copies those too.
        let memory = match groups.count() {
            1 => uninitialised(self.device(), dtype, &shape),
            _ => Tensor::zeros(&shape, dtype, self.device()),
        };
        memory.map(KvCache)
    }

    fn host_cache(&self, caches: usize, slots: usize) -> Result<HostCache> {
        self.first_use.verify(Extra::Offload)?;
        let offload = Offload::new(&self.gpu, self.activation_dtype(), self.kv_block_bytes(), caches, slots)?;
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
        let (form, words) = self.planner.plan(batch, false);
        self.plan.borrow_mut().upload(&words)?;
        match self.graphs.borrow().get(&form) {
            Some(Graph(graph)) => graph.launch().w(),
            None => self.queue(form, pass),
        }
    }

    fn record(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        for as_if_split in [false, true] {
            let (form, stream) = (self.planner.plan(batch, as_if_split).0, &self.gpu.stream);
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
            let queued = self.queue(form, pass);
            let graph = stream.end_capture(CUgraphInstantiate_flags(0));
            let graph = queued.and(graph.w())?.ok_or_else(|| Error::msg("the driver captured no graph"))?;
            graph.upload().w()?;
            self.graphs.borrow_mut().insert(form, Graph(graph));
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.gpu.stream.synchronize().w()
    }

    fn embed(&self, residual: &Tensor, table: &Matrix, scale: f32, _batch: &Batch) -> Result<()> {
        let ((form, rows), width) = (self.planned()?, table.inputs);
        let out = address(residual, DType::F32, &[form.rows, width])?;
        let (stored, chosen) = (table.stored.get::<Stored>()?, self.sampler.borrow().chosen_tokens()?);
        let kernel = match stored.kind {
            Kind::Floats => &self.embed,
            Kind::Fp8 if stored.weights.order == 0 => &self.embed_fp8,
            _ => bail!("an embedding table in INT4 or with reordered columns is not supported"),
        };
        let arguments = arguments![out, Argument::of(stored.weights), rows, chosen, scale];
        kernel.launch((form.rows, 1), row_threads(width)?, arguments)
    }

    fn rotations(&self, out: &Tensor, frequencies: &Tensor, _batch: &Batch) -> Result<()> {
        let ((form, rows), half) = (self.planned()?, self.planner.setup.heads.size / 2);
        let out = address(out, DType::F32, &[form.rows, 2 * half])?;
        let frequencies = address(frequencies, DType::F32, &[half])?;
        self.rotations.launch((form.rows, 1), half, arguments![out, frequencies, rows, half])
    }

    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        delta_norm: Option<&Norm>,
        norm: &Norm,
    ) -> Result<()> {
        let (rows, width) = residual.dims2()?;
        if width > MAX_NORM_WIDTH {
            bail!("the hidden size is {width}; on a GPU it may be at most {MAX_NORM_WIDTH}");
        }
        let activations = |tensor| address(tensor, self.activation_dtype(), &[rows, width]);
        let (out, delta) = (activations(out)?, delta.map_or(Ok(0), activations)?);
        let residual = address(residual, DType::F32, &[rows, width])?;
        let (delta_norm, norm) = (norm_argument(delta_norm, width)?, norm_argument(Some(norm), width)?);
        self.add_norm.launch((rows, 1), row_threads(width)?, arguments![out, residual, delta, delta_norm, norm, width])
    }

    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        self.matmul.linear(out, input, linear)
    }

    fn gated_linear(
        &self,
        out: &Tensor,
        gate_up: &Tensor,
        input: &Tensor,
        linear: &Linear,
        activation: Activation,
    ) -> Result<()> {
        self.matmul.gated(out, gate_up, input, linear, activation)
    }

    fn mix(&self, out: &Tensor, input: &Tensor, mixture: &Mixture) -> Result<()> {
        self.mixer.mix(&self.matmul, out, input, mixture.0.get()?)
    }

    fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotations: &Tensor,
        layer: Attention,
        _batch: &Batch,
    ) -> Result<()> {
        self.attend(out, qkv, rotations, layer)
    }

    fn gather_picks(&self, out: &Tensor, input: &Tensor, _batch: &Batch) -> Result<()> {
        let ((form, words), dtype, width) = (self.planned()?, input.dtype(), input.dim(1)?);
        let (out, input) =
            (address(out, dtype, &[form.picks.count, width])?, address(input, dtype, &[form.rows, width])?);
        let (picks, chunks) = (words + 4 * form.picks.at as Address, width * dtype.size_in_bytes() / 16);
        self.gather_rows.launch((form.picks.count, 1), row_threads(width)?, arguments![out, input, picks, chunks])
    }

    fn choose(
        &self,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        self.sampler.borrow_mut().start(choices, rows_at_once, logits)
    }

    fn chosen(&self) -> Result<Vec<Chosen>> {
        self.sampler.borrow_mut().finish()
    }
}
