//! The matmuls of `cuda/plain_matmul.cuh`.

use candle_core::Result;

use super::{Matmul, MatmulCall, Output, Requirements};
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::inputs::{Assignments, InputType, Inputs};
use crate::cuda::launch::{Argument, arguments};
use crate::cuda::weights::{WeightType, Weights};
use crate::{MatmulShape, PLAIN};

const BLOCK_ROWS: usize = 8;
const WARPS: usize = 8;
/// The warps take turns at any further outputs.
const MAX_BLOCKS: usize = 1024;

pub struct Plain;

impl Candidate<Matmul> for Plain {
    fn name(&self) -> &'static str {
        PLAIN
    }

    fn supports(&self, _: &Context, _: MatmulShape, _: usize) -> bool {
        true
    }

    fn requirements(&self, _: &Context, _: MatmulShape) -> Result<Requirements> {
        Ok(Requirements { input_type: InputType::Elements, applies_gate: true })
    }

    fn launch(&self, context: &Context, &MatmulCall { stored, weights, input, out, .. }: &MatmulCall) -> Result<()> {
        multiply(context, stored.kind, weights, input, out)
    }
}

pub fn multiply(context: &Context, kind: WeightType, weights: Weights, input: Inputs, out: Output) -> Result<()> {
    let grid = (input.rows.div_ceil(BLOCK_ROWS), blocks(weights, out));
    let arguments = arguments![Argument::of(out), Argument::of(weights), kind as usize, input.start, input.rows];
    context.kernel("plain", "matmul_plain")?.launch(grid, 32 * WARPS, arguments)
}

/// `largest` has the most outputs of any expert.
pub fn multiply_experts(
    context: &Context,
    kind: WeightType,
    largest: Weights,
    input: Inputs,
    out: Output,
    assignments: Assignments,
) -> Result<()> {
    let per_input = assignments.count / input.rows;
    let arguments =
        arguments![Argument::of(out), assignments.experts, kind as usize, input.start, assignments.choices, per_input];
    context.kernel("plain", "experts_plain")?.launch((assignments.count, blocks(largest, out)), 32 * WARPS, arguments)
}

fn blocks(weights: Weights, out: Output) -> usize {
    out.outputs_of(weights).div_ceil(WARPS).min(MAX_BLOCKS)
}
