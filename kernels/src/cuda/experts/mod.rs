//! A mixture of experts, routed on the device. Its launches depend only on the number of rows.

mod candidates;

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, Tensor, bail};

use super::address::{Address, address};
use super::candidate::{Candidate, Context, Op};
use super::inputs::{self, Inputs};
use super::launch::arguments;
use super::matmul::tiled::{Tiled, can_apply_gate};
use super::matmul::{Output, block_tokens};
use super::memory::{Buffer, Scratch, bytes_for};
use super::row_threads::row_threads;
use super::rowwise;
use super::weights::{DeviceMatrix, WeightType, Weights};
use crate::{Activation, Experts, ExpertsShape, Linear, Shape};

/// As in `cuda/route.cu` and `cuda/metadata.cuh`.
const MAX_EXPERTS: usize = 1024;
const ROUTED_ROWS: usize = 16;
const ROW_BLOCK_BYTES: usize = 16;

pub struct Moe {
    scratch: Scratch,
    input_scratch: Scratch,
    arrivals: Buffer,
}

impl Op for Moe {
    type Shape = ExpertsShape;
    type Requirements = ();
    type Call<'a> = MoeCall<'a>;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&Tiled::Fp8Cores, &Tiled::Widened, &candidates::Plain];

    fn describe(shape: ExpertsShape) -> Shape {
        Shape::Experts(shape)
    }
}

/// What a [`crate::Mixture`] holds on a GPU.
pub struct MoeLayer {
    shape: ExpertsShape,
    router: Weights,
    gate_up: Vec<GroupedMatmul>,
    down: Vec<GroupedMatmul>,
    applies_gate: bool,
    scratch: Buffer,
    input_scratch: Buffer,
    experts: Experts,
}

/// One launch for all experts. Parts that differ in their weights' type or their place in a [`Linear`] need one each.
struct GroupedMatmul {
    kind: WeightType,
    /// Each expert's [`Weights`], with no outputs where it takes no part.
    table: Buffer,
    /// These give the largest shape, and whether any has an order.
    largest: Weights,
}

/// Mirrors the struct in `cuda/routing.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Routing {
    scores: Address,
    choices: Address,
    shares: Address,
    assignments: Address,
    row_blocks: Address,
    arrivals: Address,
    rows: u32,
    experts: u32,
    chosen: u32,
    normalise: u32,
    row_block_size: u32,
    max_row_blocks: u32,
}

pub struct MoeCall<'a> {
    layer: &'a MoeLayer,
    routing: Routing,
    input: Inputs,
    gate_up: Address,
    activated: Address,
    results: Address,
    out: Address,
}

impl Moe {
    pub fn new(context: &Context) -> Result<Self> {
        let arrivals = Buffer::counters(&context.gpu, 1 + context.setup.max_rows.div_ceil(ROUTED_ROWS))?;
        Ok(Self { scratch: Scratch::default(), input_scratch: Scratch::default(), arrivals })
    }

    pub fn prepare(&self, context: &Context, experts: Experts) -> Result<MoeLayer> {
        let Context { gpu, setup, .. } = context;
        let count = experts.router.outputs;
        let chosen = experts.chosen;
        if count > MAX_EXPERTS || !(1..=count).contains(&chosen) {
            bail!("a layer chooses {chosen} of {count} experts; on a GPU there may be at most {MAX_EXPERTS}");
        }
        let shape = ExpertsShape {
            experts: count,
            chosen,
            hidden: experts.router.inputs,
            inner: experts.gate_up[0].outputs() / 2,
            format: experts.gate_up[0].parts[0].stored.get::<DeviceMatrix>()?.format,
        };
        let gate_up = grouped_matmuls(context, &experts.gate_up)?;
        let down = grouped_matmuls(context, &experts.down)?;
        let input_bytes = |&GroupedMatmul { kind, largest, .. }: &GroupedMatmul| {
            inputs::scratch_bytes(gpu, kind, largest.order != 0, setup.max_rows * chosen, largest.inputs as usize)
        };
        let input_bytes = gate_up.iter().chain(&down).map(input_bytes).max().unwrap_or(0);
        let applies_gate =
            can_apply_gate(2 * shape.inner) && experts.gate_up.iter().all(|linear| linear.parts.len() == 1);
        Ok(MoeLayer {
            shape,
            router: experts.router.stored.get::<DeviceMatrix>()?.weights,
            gate_up,
            down,
            applies_gate,
            scratch: self.scratch.at_least(gpu, bytes_for(&parts(shape, applies_gate, setup.max_rows)))?,
            input_scratch: self.input_scratch.at_least(gpu, input_bytes)?,
            experts,
        })
    }

    pub fn mix(&self, context: &Context, out: &Tensor, input: &Tensor, layer: &MoeLayer) -> Result<()> {
        let ExpertsShape { experts, chosen, hidden, .. } = layer.shape;
        let rows = input.dim(0)?;
        let activations = |tensor| address(tensor, context.setup.dtype, &[rows, hidden]);
        let [scores, choices, shares, assignments, row_blocks, gate_up, activated, results] =
            layer.scratch.divide(parts(layer.shape, layer.applies_gate, rows))?;
        let assignment_count = rows * chosen;
        // A block takes twice an expert's average rows, so that hardly any expert needs a second one.
        let row_block_size = block_tokens(rows.min((2 * assignment_count / experts).max(16)));
        let busy = experts.min(assignment_count);
        let max_row_blocks =
            if row_block_size >= rows { busy } else { assignment_count.min(busy + assignment_count / row_block_size) };
        let routing = Routing {
            scores,
            choices,
            shares,
            assignments,
            row_blocks,
            arrivals: self.arrivals.start,
            rows: rows as u32,
            experts: experts as u32,
            chosen: chosen as u32,
            normalise: layer.experts.normalise.into(),
            row_block_size: row_block_size as u32,
            max_row_blocks: max_row_blocks as u32,
        };
        let input = Inputs::elements(activations(input)?, rows, hidden);
        let call = MoeCall { layer, routing, input, gate_up, activated, results, out: activations(out)? };
        context.choose::<Self>(layer.shape, rows)?.launch(context, &call)
    }
}

impl MoeCall<'_> {
    fn assignment_count(&self) -> usize {
        self.input.rows * self.layer.shape.chosen
    }

    /// All that follows the routing.
    fn run_experts(
        &self,
        context: &Context,
        multiply: impl Fn(&GroupedMatmul, Inputs, Output) -> Result<()>,
    ) -> Result<()> {
        let MoeLayer { shape: ExpertsShape { chosen, hidden, inner, .. }, ref gate_up, ref down, .. } = *self.layer;
        let run = |all: &[GroupedMatmul], input, out| all.iter().try_for_each(|matmul| multiply(matmul, input, out));
        let activated = Inputs::elements(self.activated, self.assignment_count(), inner);
        if self.layer.applies_gate {
            run(gate_up, self.input, Output::gated(activated, Activation::Silu))?;
        } else {
            run(gate_up, self.input, Output::activations(self.gate_up, 2 * inner))?;
            rowwise::gate(context, activated, self.gate_up, Activation::Silu)?;
        }
        run(down, activated, Output::activations(self.results, hidden))?;
        let arguments = arguments![self.out, self.results, self.routing.shares, chosen, hidden];
        context.kernel("basic", "sum_experts")?.launch((self.input.rows, 1), row_threads(hidden)?, arguments)
    }
}

fn grouped_matmuls(context: &Context, linears: &[Linear]) -> Result<Vec<GroupedMatmul>> {
    let mut tables: Vec<((usize, WeightType), Vec<Weights>)> = Vec::new();
    for (expert, linear) in linears.iter().enumerate() {
        let mut first_output = 0;
        for (place, part) in linear.parts.iter().enumerate() {
            let &DeviceMatrix { kind, weights, .. } = part.stored.get()?;
            let index = tables.iter().position(|(key, _)| *key == (place, kind)).unwrap_or_else(|| {
                tables.push(((place, kind), vec![Weights::default(); linears.len()]));
                tables.len() - 1
            });
            tables[index].1[expert] = weights.starting_at(first_output);
            first_output += part.outputs;
        }
    }
    let matmul = |((_, kind), table): (_, Vec<Weights>)| {
        let mut largest = table.iter().copied().max_by_key(|weights| weights.outputs).unwrap_or_default();
        largest.order = table.iter().map(|weights| weights.order).max().unwrap_or(0);
        Ok(GroupedMatmul { kind, table: Buffer::holding(&context.gpu, &table)?, largest })
    };
    tables.into_iter().map(matmul).collect()
}

/// The bytes of what a [`MoeCall`] keeps between its kernels.
fn parts(shape: ExpertsShape, applies_gate: bool, rows: usize) -> [usize; 8] {
    let assignments = rows * shape.chosen;
    let gate_up_width = if applies_gate { 0 } else { 2 * shape.inner };
    let [gate_up, activated, results] = [gate_up_width, shape.inner, shape.hidden].map(|width| assignments * width * 2);
    let list = assignments * 4;
    [rows * shape.experts * 4, list, list, list, assignments * ROW_BLOCK_BYTES, gate_up, activated, results]
}
