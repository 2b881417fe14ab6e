//! The candidates of `cuda/tiled.cuh`, for one matrix and for experts.

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::tiling::{Problem, VARIANTS, Widths, block_tokens};
use super::{FEW_ROWS, Matmul, MatmulCall, Output, Requirements};
use crate::cuda::address::Address;
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::inputs::{InputType, Inputs};
use crate::cuda::packing::STRIP;
use crate::cuda::weights::{WeightType, Weights};
use crate::{Epilogue, Format, MatmulShape};

/// Mirrors the struct in `cuda/tiled.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    weights: Weights,
    out: Output,
    experts: Address,
    row_blocks: Address,
    assignments: Address,
    input: Address,
    input_scales: Address,
    partials: Address,
    arrivals: Address,
    tokens: u32,
    assignments_per_input: u32,
    warp_units: u32,
    padding: u32,
}

impl Params {
    pub fn new(
        context: &Context,
        weights: Weights,
        input: Inputs,
        out: Output,
        row_blocks: RowBlocks,
        warp_units: usize,
    ) -> Self {
        Self {
            weights,
            out,
            experts: row_blocks.experts,
            row_blocks: row_blocks.row_blocks,
            assignments: row_blocks.assignments,
            input: input.start,
            input_scales: input.scales,
            partials: context.split_k.partials.start,
            arrivals: context.split_k.arrivals.start,
            tokens: row_blocks.rows as u32,
            assignments_per_input: (row_blocks.rows / input.rows) as u32,
            warp_units: warp_units as u32,
            padding: 0,
        }
    }
}

/// How the rows of a result are shared among blocks. For one matrix, the addresses are 0.
#[derive(Clone, Copy, Default)]
pub struct RowBlocks {
    /// Each expert's [`Weights`].
    pub experts: Address,
    /// What `cuda/route.cu` has worked out.
    pub assignments: Address,
    pub row_blocks: Address,
    pub rows: usize,
    pub size: usize,
    pub most: usize,
    pub likely: usize,
}

impl RowBlocks {
    pub fn of_one_matrix(rows: usize) -> Self {
        let size = block_tokens(rows);
        let count = rows.div_ceil(size);
        Self { rows, size, most: count, likely: count, ..Self::default() }
    }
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
        self == Self::Widened || (has_cores && rows > FEW_ROWS && WeightType::of(format) == WeightType::Fp8)
    }

    pub fn input_type(self, kind: WeightType) -> InputType {
        if self == Self::Fp8Cores && kind == WeightType::Fp8 { InputType::Fp8Rows } else { InputType::Elements }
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

    fn requirements(&self, _: &Context, shape: MatmulShape) -> Result<Requirements> {
        Ok(Requirements {
            input_type: self.input_type(WeightType::of(shape.format)),
            applies_gate: can_apply_gate(shape.outputs),
        })
    }

    fn launch(&self, context: &Context, &MatmulCall { stored, weights, input, out, .. }: &MatmulCall) -> Result<()> {
        multiply(context, stored.kind, weights, input, out, RowBlocks::of_one_matrix(input.rows))
    }
}

/// With experts, `weights` only give the largest shape.
pub fn multiply(
    context: &Context,
    kind: WeightType,
    weights: Weights,
    input: Inputs,
    out: Output,
    row_blocks: RowBlocks,
) -> Result<()> {
    let widths = |codes_bytes, record_bytes, input_bytes| Widths { codes_bytes, record_bytes, input_bytes };
    let (module, name, widths) = match kind {
        WeightType::Floats => ("tiled", "matmul_tiled", widths(2048, 0, 2)),
        WeightType::Fp8 if input.is_quantised() => ("fp8_cores", "matmul_fp8_cores", widths(1024, 128, 1)),
        WeightType::Fp8 => ("tiled", "matmul_fp8_tiled", widths(1024, 128, 2)),
        WeightType::Int4 => ("tiled", "matmul_int4_tiled", widths(512, 80, 2)),
        WeightType::Int8 => ("tiled_int8", "matmul_int8_tiled", widths(1024, 96, 2)),
        WeightType::Fp4 => ("tiled_fp4", "matmul_fp4_tiled", widths(512, 64, 2)),
    };
    let problem = Problem {
        widths,
        outputs: weights.outputs as usize,
        inputs: weights.inputs as usize,
        group_units: weights.group_units as usize,
        tokens: row_blocks.size.min(row_blocks.rows),
        row_blocks: row_blocks.most,
        likely_row_blocks: row_blocks.likely,
        multiprocessors: context.gpu.multiprocessors,
    };
    let tiling = problem.tiling();
    let params = Params::new(context, weights, input, out, row_blocks, tiling.warp_units);
    let [columns, row_blocks, splits] = tiling.blocks;
    let [across, tall, deep] = tiling.warps;
    let kernel = context.kernel(module, &format!("{name}_{}", VARIANTS[tiling.variant].0))?;
    // Neighbouring blocks have the same weights, so that all but the first find them in L2.
    kernel.launch_with([row_blocks, columns, splits], [32 * across, tall, deep], tiling.shared_bytes, &params)
}
