//! The candidates of `cuda/tiled.cuh`, for one matrix and for experts.

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::tiling::{Problem, VARIANTS, Widths, block_tokens};
use super::{FEW_ROWS, Matmul, Needs, Output, Product};
use crate::cuda::address::Address;
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::inputs::{InputType, Inputs};
use crate::cuda::packing::STRIP;
use crate::cuda::weights::{Kind, Weights};
use crate::{Epilogue, Format, MatmulShape};

/// Mirrors the record in `cuda/tiled.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    weights: Weights,
    out: Output,
    experts: Address,
    visits: Address,
    members: Address,
    input: Address,
    input_scales: Address,
    partials: Address,
    arrivals: Address,
    tokens: u32,
    members_per_input: u32,
    warp_units: u32,
    padding: u32,
}

/// How the rows of a result are shared among blocks. For one matrix, the addresses are 0.
#[derive(Clone, Copy, Default)]
pub struct Visits {
    /// Each expert's [`Weights`].
    pub experts: Address,
    /// What `cuda/route.cu` has worked out.
    pub members: Address,
    pub visits: Address,
    pub rows: usize,
    pub size: usize,
    pub most: usize,
    pub likely: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tiled {
    /// Weights are widened to 16 bits in registers.
    Widened,
    /// FP8 weights take inputs that are rounded to FP8.
    Fp8Cores,
}

/// Whether a warp can take the same outputs of the gate and of the up projection.
pub fn can_apply_gate(outputs: usize) -> bool {
    outputs.is_multiple_of(2 * STRIP)
}

impl Tiled {
    pub fn name(self) -> &'static str {
        match self {
            Self::Widened => "tiled",
            Self::Fp8Cores => "fp8_cores",
        }
    }

    /// For a few rows, FP8 inputs would cost a kernel and save nothing. For sm_90 and sm_100, `ptxas` turns FP8
    /// `mma.sync` into 16-bit multiplications.
    pub fn takes(self, context: &Context, format: Option<Format>, rows: usize) -> bool {
        let has_cores = matches!(context.gpu.architecture, 89 | 120..);
        self == Self::Widened || (has_cores && rows > FEW_ROWS && Kind::of(format) == Kind::Fp8)
    }

    pub fn input_type(self, kind: Kind) -> InputType {
        if self == Self::Fp8Cores && kind == Kind::Fp8 { InputType::Fp8Rows } else { InputType::Elements }
    }
}

impl Candidate<Matmul> for Tiled {
    fn name(&self) -> &'static str {
        Tiled::name(*self)
    }

    /// Logits decide between close tokens, so their inputs keep 16 bits.
    fn supports(&self, context: &Context, shape: MatmulShape, rows: usize) -> bool {
        self.takes(context, shape.format, rows) && (*self == Self::Widened || shape.epilogue != Epilogue::Logits)
    }

    fn needs(&self, _: &Context, shape: MatmulShape) -> Result<Needs> {
        Ok(Needs { input_type: self.input_type(Kind::of(shape.format)), applies_gate: can_apply_gate(shape.outputs) })
    }

    fn launch(&self, context: &Context, &Product { stored, weights, input, out, .. }: &Product) -> Result<()> {
        let size = block_tokens(input.rows);
        let count = input.rows.div_ceil(size);
        let visits = Visits { rows: input.rows, size, most: count, likely: count, ..Visits::default() };
        multiply(context, stored.kind, weights, input, out, visits)
    }
}

/// With experts, `weights` only give the largest shape.
pub fn multiply(
    context: &Context,
    kind: Kind,
    weights: Weights,
    input: Inputs,
    out: Output,
    visits: Visits,
) -> Result<()> {
    let widths = |codes_bytes, record_bytes, input_bytes| Widths { codes_bytes, record_bytes, input_bytes };
    let (module, name, widths) = match kind {
        Kind::Floats => ("tiled", "matmul_tiled", widths(2048, 0, 2)),
        Kind::Fp8 if input.is_quantised() => ("fp8_cores", "matmul_fp8_cores", widths(1024, 128, 1)),
        Kind::Fp8 => ("tiled", "matmul_fp8_tiled", widths(1024, 128, 2)),
        Kind::Int4 => ("tiled", "matmul_int4_tiled", widths(512, 80, 2)),
    };
    let problem = Problem {
        widths,
        outputs: weights.outputs as usize,
        inputs: weights.inputs as usize,
        group_units: weights.group_units as usize,
        tokens: visits.size.min(visits.rows),
        visits: visits.most,
        likely_visits: visits.likely,
        multiprocessors: context.gpu.multiprocessors,
    };
    let tiling = problem.tiling();
    let job = Job {
        weights,
        out,
        experts: visits.experts,
        visits: visits.visits,
        members: visits.members,
        input: input.start,
        input_scales: input.scales,
        partials: context.split_sums.partials.start,
        arrivals: context.split_sums.arrivals.start,
        tokens: visits.rows as u32,
        members_per_input: (visits.rows / input.rows) as u32,
        warp_units: tiling.warp_units as u32,
        padding: 0,
    };
    let [columns, visits, splits] = tiling.blocks;
    let [across, tall, deep] = tiling.warps;
    let kernel = context.kernel(module, &format!("{name}_{}", VARIANTS[tiling.variant].0))?;
    // Neighbouring blocks have the same weights, so that all but the first find them in L2.
    kernel.launch_record([visits, columns, splits], [32 * across, tall, deep], tiling.shared_bytes, &job)
}
