//! The candidate of `cuda/matmul_wgmma.cu`, for one matrix and for experts.

use candle_core::Result;

use super::tiled::{Params, RowBlocks, can_apply_gate};
use super::{FEW_ROWS, Matmul, MatmulCall, Output, Requirements};
use crate::MatmulShape;
use crate::cuda::address::Address;
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::device::CudaGpu;
use crate::cuda::hopper::{DenseMatrix, PIPELINE_BLOCK, PIPELINE_BYTES, TensorMap, has_wgmma};
use crate::cuda::inputs::{InputType, Inputs};
use crate::cuda::packing::{STRIP, UNIT};
use crate::cuda::split_k::PARTIAL_BYTES;
use crate::cuda::weights::{WeightType, Weights};

/// As in `cuda/matmul_wgmma.cuh`.
const BLOCK_OUTPUTS: usize = 8 * STRIP;
const STAGE_UNITS: usize = 4;
const FEWEST_TOKENS: usize = 32;
/// A shallower block would spend more on filling its stages and adding up than splitting saves.
const FEWEST_STEPS: usize = 4;
const MAX_SPLITS: usize = 8;

pub const NAME: &str = "wgmma";

pub struct Wgmma;

pub fn takes_rows(context: &Context, rows: usize) -> bool {
    has_wgmma(&context.gpu) && rows > FEW_ROWS
}

pub fn is_4_bit(kind: WeightType) -> bool {
    matches!(kind, WeightType::Int4 | WeightType::Fp4)
}

/// An FP8 stage has one scale for each output.
pub fn takes_fp8_groups(group: usize, inputs: usize) -> bool {
    group >= inputs || group.is_multiple_of(STAGE_UNITS * UNIT)
}

/// The map of each FP8 matrix. None if the kernel cannot multiply them all.
pub fn fp8_maps(gpu: &CudaGpu, experts: &[Weights]) -> Result<Option<Vec<TensorMap>>> {
    let is_taken = |weights: &Weights| takes_fp8_groups(weights.group_units as usize * UNIT, weights.inputs as usize);
    let map = |weights: &Weights| {
        let rows = (weights.outputs as usize).next_multiple_of(STRIP);
        let matrix = DenseMatrix { start: weights.data, rows, columns: weights.inputs as usize, element_bytes: 1 };
        if rows == 0 { Ok(TensorMap::default()) } else { TensorMap::new(gpu, matrix, STRIP) }
    };
    (has_wgmma(gpu) && experts.iter().all(is_taken)).then(|| experts.iter().map(map).collect()).transpose()
}

impl Candidate<Matmul> for Wgmma {
    fn name(&self) -> &'static str {
        NAME
    }

    /// cuBLASLt serves 16-bit and FP8 weights.
    fn supports(&self, context: &Context, shape: MatmulShape, rows: usize) -> bool {
        takes_rows(context, rows) && is_4_bit(WeightType::of(shape.format))
    }

    fn requirements(&self, _: &Context, shape: MatmulShape) -> Result<Requirements> {
        Ok(Requirements { input_type: InputType::Elements, applies_gate: can_apply_gate(shape.outputs) })
    }

    fn launch(&self, context: &Context, &MatmulCall { stored, weights, input, out, .. }: &MatmulCall) -> Result<()> {
        multiply(context, (stored.kind, 0), weights, input, out, RowBlocks::of_one_matrix(input.rows))
    }
}

/// With experts, `weights` only give the largest shape. FP8 comes with the address of their `maps`.
pub fn multiply(
    context: &Context,
    (kind, maps): (WeightType, Address),
    weights: Weights,
    input: Inputs,
    out: Output,
    row_blocks: RowBlocks,
) -> Result<()> {
    let format = match kind {
        WeightType::Fp8 => "fp8",
        WeightType::Fp4 => "fp4",
        _ => "int4",
    };
    let tokens = row_blocks.size.max(FEWEST_TOKENS);
    let columns = (weights.outputs as usize).div_ceil(BLOCK_OUTPUTS);
    let steps = (weights.inputs as usize).div_ceil(STAGE_UNITS * UNIT);
    // Each multiprocessor runs one block, and the workspace has room for its sums.
    const { assert!(128 * BLOCK_OUTPUTS * size_of::<f32>() <= PARTIAL_BYTES) };
    let splits = context.gpu.multiprocessors / (row_blocks.most * columns);
    let block_steps = steps.div_ceil(splits.min(steps / FEWEST_STEPS).clamp(1, MAX_SPLITS));
    let params = Params::new(context, weights, input, out, row_blocks, block_steps * STAGE_UNITS);
    let kernel = context.kernel("matmul_wgmma", &format!("matmul_{format}_wgmma_{tokens}"))?;
    let grid = [row_blocks.most, columns, steps.div_ceil(block_steps)];
    kernel.launch_with_pair(grid, PIPELINE_BLOCK, PIPELINE_BYTES, (&params, &maps))
}
