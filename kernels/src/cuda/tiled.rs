//! Launches the matmul of `cuda/tiled.cuh`, after the kernels that prepare its inputs.

use std::cell::OnceCell;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Error, Result};

use super::device::{CudaGpu, Module};
use super::launch::{Address, Kernel, arguments};
use super::matmul::{Output, factors};
use super::memory::{Buffer, room_for};
use super::tiling::{MAX_SHARED_BYTES, PARTIAL_BYTES, Problem, VARIANTS, Widths, block_tokens};
use super::weights::{Kind, Weights};

/// As in `cuda/tiled.cu`.
const REORDERED_ROWS: usize = 16;
/// The sums of the smallest warp.
const WARP_SUMS_BYTES: usize = 2048;

/// Mirrors the record in `cuda/tiled.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    weights: Weights,
    experts: Address,
    visits: Address,
    members: Address,
    input: Address,
    input_scales: Address,
    out: Address,
    bias: Address,
    partials: Address,
    arrivals: Address,
    activation: [f32; 2],
    tokens: u32,
    members_per_input: u32,
    out_width: u32,
    warp_units: u32,
    gated: u32,
    logits: u32,
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub kind: Kind,
    /// With experts, these only give the largest shape, and whether any has an order.
    pub weights: Weights,
    pub routing: Option<Routing>,
    pub input: Address,
    pub input_room: &'a Buffer,
    /// Of the result.
    pub rows: usize,
    pub out: Output,
}

/// What `cuda/experts.cuh` has worked out, and the [`Weights`] of each expert.
#[derive(Clone, Copy, Default)]
pub struct Routing {
    pub experts: Address,
    pub choices: Address,
    pub members: Address,
    pub members_per_input: usize,
    pub visits: Address,
    pub visit_size: usize,
    pub max_visits: usize,
    pub likely_visits: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Floats,
    Fp8Widened,
    Fp8Cores,
    Int4,
}

impl Method {
    fn describe(self) -> (Module, &'static str, Widths) {
        let widths = |codes_bytes, record_bytes, input_bytes| Widths { codes_bytes, record_bytes, input_bytes };
        match self {
            Self::Floats => (Module::Tiled, "matmul_experts", widths(2048, 0, 2)),
            Self::Fp8Widened => (Module::Tiled, "matmul_fp8_widened", widths(1024, 128, 2)),
            Self::Fp8Cores => (Module::Fp8Cores, "matmul_fp8_cores", widths(1024, 128, 1)),
            Self::Int4 => (Module::Tiled, "matmul_int4", widths(512, 80, 2)),
        }
    }
}

struct Loaded {
    /// One for each of [`VARIANTS`].
    multiply: Vec<Kernel>,
    reorder: Kernel,
    quantise: Option<Kernel>,
}

pub struct Tiled {
    /// For each [`Method`]. The driver translates only the modules that a model needs.
    loaded: [OnceCell<Loaded>; 4],
    partials: Buffer,
    arrivals: Buffer,
    dtype: DType,
    gpu: Arc<CudaGpu>,
}

impl Tiled {
    pub fn new(gpu: &Arc<CudaGpu>, dtype: DType) -> Result<Self> {
        let bytes = gpu.multiprocessors * PARTIAL_BYTES;
        let (partials, arrivals) =
            (Buffer::new(gpu, bytes)?, Buffer::holding(gpu, &vec![0u32; bytes / WARP_SUMS_BYTES])?);
        Ok(Self { loaded: Default::default(), partials, arrivals, dtype, gpu: Arc::clone(gpu) })
    }

    /// Must come before the first product of this kind.
    pub fn prepare(&self, kind: Kind) -> Result<()> {
        for method in [false, true].map(|logits| self.method(kind, logits)) {
            if self.loaded[method as usize].get().is_some() {
                continue;
            }
            let (module, name, _) = method.describe();
            let load = |module, name: &str| Kernel::load(&self.gpu, &self.gpu.module(module, self.dtype)?, name);
            let variant =
                |&(tokens, _)| load(module, &format!("{name}_{tokens}"))?.with_shared_memory(MAX_SHARED_BYTES);
            let loaded = Loaded {
                multiply: VARIANTS.iter().map(variant).collect::<Result<_>>()?,
                reorder: load(Module::Tiled, "reorder_inputs")?,
                quantise: (method == Method::Fp8Cores).then(|| load(module, "quantise_inputs")).transpose()?,
            };
            self.loaded[method as usize].get_or_init(|| loaded);
        }
        Ok(())
    }

    pub fn input_room(&self, kind: Kind, reorders: bool, rows: usize, inputs: usize) -> usize {
        room_for(&input_parts(self.method(kind, false), reorders, rows, inputs))
    }

    /// Logits decide between close tokens, so their inputs keep 16 bits.
    fn method(&self, kind: Kind, logits: bool) -> Method {
        match kind {
            Kind::Floats => Method::Floats,
            Kind::Fp8 if self.gpu.has_fp8_cores && !logits => Method::Fp8Cores,
            Kind::Fp8 => Method::Fp8Widened,
            Kind::Int4 => Method::Int4,
        }
    }

    pub fn multiply(&self, &Product { kind, weights, routing, input, input_room, rows, out }: &Product) -> Result<()> {
        let method = self.method(kind, out.logits);
        let loaded = self.loaded[method as usize].get().ok_or_else(|| Error::msg("a matrix is from other kernels"))?;
        let visits = rows.div_ceil(block_tokens(rows));
        let dense = Routing { members_per_input: 1, max_visits: visits, likely_visits: visits, ..Routing::default() };
        let routing = routing.unwrap_or(Routing { visit_size: block_tokens(rows), ..dense });
        let mut job = Job {
            weights,
            experts: routing.experts,
            visits: routing.visits,
            members: routing.members,
            input,
            input_scales: 0,
            out: out.start,
            bias: out.bias,
            partials: self.partials.start,
            arrivals: self.arrivals.start,
            activation: factors(out.gate),
            tokens: rows as u32,
            members_per_input: routing.members_per_input as u32,
            out_width: out.width as u32,
            warp_units: 0,
            gated: out.gate.is_some().into(),
            logits: out.logits.into(),
        };
        let room = input_room.divide(input_parts(method, weights.order != 0, rows, weights.inputs as usize))?;
        let problem = Problem {
            widths: method.describe().2,
            outputs: weights.outputs as usize,
            inputs: weights.inputs as usize,
            group_units: weights.group_units as usize,
            tokens: routing.visit_size.min(rows),
            visits: routing.max_visits,
            likely_visits: routing.likely_visits,
            earlier_reads: loaded.prepare_inputs(&mut job, routing.choices, room)?,
            multiprocessors: self.gpu.multiprocessors,
        };
        let tiling = problem.tiling();
        job.warp_units = tiling.warp_units as u32;
        let ([columns, visits, splits], [across, tall, deep]) = (tiling.blocks, tiling.warps);
        // Neighbouring blocks have the same weights, so that all but the first find them in L2.
        let (grid, block) = ([visits, columns, splits], [32 * across, tall, deep]);
        loaded.multiply[tiling.variant].launch_record(grid, block, tiling.shared_bytes, &job)
    }
}

/// The bytes of the reordered inputs, of their FP8 codes, and of their scales.
fn input_parts(method: Method, reorders: bool, rows: usize, inputs: usize) -> [usize; 3] {
    let quantised_rows = if method == Method::Fp8Cores { rows } else { 0 };
    [usize::from(reorders) * rows * inputs * 2, quantised_rows * inputs, quantised_rows * 4]
}

impl Loaded {
    /// Points `job` at the inputs as its kernel takes them. Returns the bytes that this reads.
    fn prepare_inputs(
        &self,
        job: &mut Job,
        choices: Address,
        [reordered, codes, scales]: [Address; 3],
    ) -> Result<usize> {
        let (rows, width, mut reads) = (job.tokens as usize, job.weights.inputs as usize, 0);
        if job.weights.order != 0 {
            let (order, per_input) = (job.weights.order, job.members_per_input as usize);
            let grid = (if job.experts == 0 { rows.div_ceil(REORDERED_ROWS) } else { rows }, width.div_ceil(128));
            let arguments = arguments![reordered, job.input, order, job.experts, choices, rows, width, per_input];
            self.reorder.launch(grid, 128, arguments)?;
            (job.input, job.members_per_input) = (reordered, 1);
            reads += 2 * rows * width;
        }
        if let Some(quantise) = &self.quantise {
            let (rows, sixteens) = (rows / job.members_per_input as usize, width / 16);
            quantise.launch((rows, 1), sixteens.min(1024), arguments![codes, scales, job.input, sixteens])?;
            (job.input, job.input_scales) = (codes, scales);
            reads += 2 * rows * width;
        }
        Ok(reads)
    }
}
