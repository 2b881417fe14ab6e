//! Each candidate routes in its own way, and multiplies in its own way.

use candle_core::Result;

use super::{GroupedMatmul, Moe, MoeCall, ROUTED_ROWS};
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::inputs::{Assignments, InputType, Inputs};
use crate::cuda::launch::{Argument, arguments};
use crate::cuda::matmul::tiled::{self, RowBlocks, Tiled};
use crate::cuda::matmul::wgmma::{self, Wgmma};
use crate::cuda::matmul::{Output, plain};
use crate::cuda::weights::WeightType;
use crate::{ExpertsShape, Format, PLAIN};

/// As in `cuda/route.cu`.
const ROUTING_THREADS: usize = 256;
const SCORED_EXPERTS: usize = 16;

impl MoeCall<'_> {
    fn assignments(&self, matmul: &GroupedMatmul) -> Assignments {
        Assignments { count: self.assignment_count(), choices: self.routing.choices, experts: matmul.table.start }
    }

    fn route_and_group(&self, context: &Context) -> Result<()> {
        let &Self { layer, routing, router_input: input, .. } = self;
        let grid = ((routing.row_len as usize).div_ceil(SCORED_EXPERTS), input.rows.div_ceil(ROUTED_ROWS));
        let arguments = arguments![Argument::of(routing), Argument::of(layer.router), input.start];
        context.kernel("route", "route_and_group")?.launch(grid, ROUTING_THREADS, arguments)
    }

    fn row_blocks(&self, matmul: &GroupedMatmul) -> RowBlocks {
        let rows = self.assignment_count();
        let size = self.routing.row_block_size as usize;
        RowBlocks {
            experts: matmul.table.start,
            assignments: self.routing.assignments,
            row_blocks: self.routing.row_blocks,
            rows,
            size,
            most: self.routing.max_row_blocks as usize,
            likely: self.layer.shape.experts.min(rows).max(rows / size),
        }
    }

    fn prepare(
        &self,
        context: &Context,
        matmul: &GroupedMatmul,
        input: Inputs,
        input_type: InputType,
    ) -> Result<Inputs> {
        input.prepare(context, matmul.largest, input_type, &self.layer.input_scratch, Some(self.assignments(matmul)))
    }
}

impl Candidate<Moe> for Tiled {
    fn name(&self) -> &'static str {
        Tiled::name(*self)
    }

    fn supports(&self, context: &Context, shape: ExpertsShape, rows: usize) -> bool {
        self.takes(context, shape.format, rows) && (*self == Self::Widened || !shape.bias)
    }

    fn requirements(&self, _: &Context, _: ExpertsShape) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, call: &MoeCall) -> Result<()> {
        call.route_and_group(context)?;
        call.run_experts(context, |matmul, input, out| {
            let input = call.prepare(context, matmul, input, self.input_type(matmul.kind))?;
            tiled::multiply(context, matmul.kind, matmul.largest, input, out, call.row_blocks(matmul))
        })
    }
}

impl Candidate<Moe> for Wgmma {
    fn name(&self) -> &'static str {
        wgmma::NAME
    }

    fn supports(&self, context: &Context, shape: ExpertsShape, rows: usize) -> bool {
        wgmma::takes_rows(context, rows)
            && match shape.format {
                Some(Format::Fp8 { group }) => wgmma::takes_fp8_groups(group, shape.hidden),
                format => wgmma::is_4_bit(WeightType::of(format)),
            }
    }

    fn requirements(&self, _: &Context, _: ExpertsShape) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, call: &MoeCall) -> Result<()> {
        call.route_and_group(context)?;
        call.run_experts(context, |matmul @ &GroupedMatmul { kind, largest, .. }, input, out| {
            let maps = matmul.maps.as_ref().map(|maps| maps.start);
            let input_type = if maps.is_some() { InputType::Fp8Rows } else { InputType::Elements };
            let input = call.prepare(context, matmul, input, input_type)?;
            let row_blocks = call.row_blocks(matmul);
            if maps.is_some() || wgmma::is_4_bit(kind) {
                wgmma::multiply(context, (kind, maps.unwrap_or(0)), largest, input, out, row_blocks)
            } else {
                // These are stored unlike the first expert, which stands for all in the shape.
                tiled::multiply(context, kind, largest, input, out, row_blocks)
            }
        })
    }
}

pub struct Plain;

impl Candidate<Moe> for Plain {
    fn name(&self) -> &'static str {
        PLAIN
    }

    fn supports(&self, _: &Context, _: ExpertsShape, _: usize) -> bool {
        true
    }

    fn requirements(&self, _: &Context, _: ExpertsShape) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, call: &MoeCall) -> Result<()> {
        let &MoeCall { layer, routing, router_input: input, .. } = call;
        let logits = Output::logits(routing.logits, routing.row_len as usize);
        plain::multiply(context, WeightType::Floats, layer.router, input, logits)?;
        context.kernel("plain", "route_plain")?.launch((input.rows.div_ceil(32), 1), 32, [Argument::of(routing)])?;
        call.run_experts(context, |matmul, input, out| {
            let input = call.prepare(context, matmul, input, InputType::Elements)?;
            plain::multiply_experts(context, matmul.kind, matmul.largest, input, out, call.assignments(matmul))
        })
    }
}
