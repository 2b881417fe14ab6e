//! Each candidate routes in its own way, and multiplies in its own way.

use candle_core::Result;

use super::{Mix, Mixer, ROUTED_ROWS, Sweep};
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::inputs::{InputType, Inputs, Members};
use crate::cuda::launch::{Argument, arguments};
use crate::cuda::matmul::tiled::{self, Tiled, Visits};
use crate::cuda::matmul::{Output, plain};
use crate::cuda::weights::Kind;
use crate::{ExpertsShape, PLAIN};

/// As in `cuda/route.cu`.
const ROUTING_THREADS: usize = 256;
const SCORED_EXPERTS: usize = 16;

impl Mix<'_> {
    fn members(&self, sweep: &Sweep) -> Members {
        Members { count: self.member_count(), choices: self.routing.choices, experts: sweep.table.start }
    }

    fn prepare(&self, context: &Context, sweep: &Sweep, input: Inputs, input_type: InputType) -> Result<Inputs> {
        input.prepare(context, sweep.largest, input_type, &self.prepared.input_room, Some(self.members(sweep)))
    }
}

impl Candidate<Mixer> for Tiled {
    fn name(&self) -> &'static str {
        Tiled::name(*self)
    }

    fn supports(&self, context: &Context, shape: ExpertsShape, rows: usize) -> bool {
        self.takes(context, shape.format, rows)
    }

    fn needs(&self, _: &Context, _: ExpertsShape) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, mix: &Mix) -> Result<()> {
        let &Mix { prepared, routing, input, .. } = mix;
        let experts = prepared.shape.experts;
        let grid = (experts.div_ceil(SCORED_EXPERTS), input.rows.div_ceil(ROUTED_ROWS));
        let arguments = arguments![Argument::of(routing), Argument::of(prepared.router), input.start];
        context.kernel("route", "route_and_group")?.launch(grid, ROUTING_THREADS, arguments)?;

        let rows = mix.member_count();
        let size = routing.visit_size as usize;
        mix.run_experts(context, |sweep, input, out| {
            let visits = Visits {
                experts: sweep.table.start,
                members: routing.members,
                visits: routing.visits,
                rows,
                size,
                most: routing.max_visits as usize,
                likely: experts.min(rows).max(rows / size),
            };
            let input = mix.prepare(context, sweep, input, self.input_type(sweep.kind))?;
            tiled::multiply(context, sweep.kind, sweep.largest, input, out, visits)
        })
    }
}

pub struct Plain;

impl Candidate<Mixer> for Plain {
    fn name(&self) -> &'static str {
        PLAIN
    }

    fn supports(&self, _: &Context, _: ExpertsShape, _: usize) -> bool {
        true
    }

    fn needs(&self, _: &Context, _: ExpertsShape) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, mix: &Mix) -> Result<()> {
        let &Mix { prepared, routing, input, .. } = mix;
        let scores = Output::logits(routing.scores, prepared.shape.experts);
        plain::multiply(context, Kind::Floats, prepared.router, input, scores)?;
        context.kernel("plain", "route_plain")?.launch((input.rows.div_ceil(32), 1), 32, [Argument::of(routing)])?;
        mix.run_experts(context, |sweep, input, out| {
            let input = mix.prepare(context, sweep, input, InputType::Elements)?;
            plain::multiply_experts(context, sweep.kind, sweep.largest, input, out, mix.members(sweep))
        })
    }
}
