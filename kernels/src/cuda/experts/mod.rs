//! A mixture of experts, routed on the device. Its launches depend only on the number of rows.

mod candidates;
mod routing;

use candle_core::{Result, Tensor, bail};

use self::routing::RoutingParams;
use super::address::{Address, address};
use super::candidate::{Candidate, Context, Op};
use super::gate;
use super::inputs::{self, Inputs};
use super::launch::{Argument, arguments};
use super::matmul::tiled::{Tiled, can_apply_gate};
use super::matmul::wgmma::{self, Wgmma};
use super::matmul::{Output, block_tokens};
use super::memory::{Buffer, Scratch, bytes_for};
use super::offloaded::{OffloadedWeights, RoutedExperts};
use super::row_threads::row_threads;
use super::rowwise::NormParams;
use super::weights::{DeviceMatrix, WeightType, Weights};
use crate::{Elsewhere, Experts, ExpertsShape, Linear, MixInputs, Scoring, Shape, Term};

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

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&Wgmma, &Tiled::Fp8Cores, &Tiled::Widened, &candidates::Plain];

    fn describe(shape: ExpertsShape) -> Shape {
        Shape::Experts(shape)
    }
}

/// What a [`crate::Mixture`] holds on a GPU.
pub struct MoeLayer {
    shape: ExpertsShape,
    router: Weights,
    routing: RoutingParams,
    gate_up: Projections,
    down: Projections,
    applies_gate: bool,
    scratch: Buffer,
    input_scratch: Buffer,
    experts: Experts,
}

/// One projection of all experts.
struct Projections {
    matmuls: Vec<GroupedMatmul>,
    /// The address of each expert's bias.
    biases: Option<Buffer>,
    offloaded: Option<RoutedExperts>,
}

/// One launch for all experts. Parts that differ in their weights' type or their place in a [`Linear`] need one each.
struct GroupedMatmul {
    kind: WeightType,
    /// Each expert's [`Weights`], with no outputs where it takes no part.
    table: Buffer,
    /// Each expert's tensor map, if they are in FP8 and `wgmma` can multiply them.
    maps: Option<Buffer>,
    /// These give the largest shape, and whether any has an order.
    largest: Weights,
}

pub struct MoeCall<'a> {
    layer: &'a MoeLayer,
    offloaded: &'a OffloadedWeights,
    routing: RoutingParams,
    router_input: Inputs,
    input: Inputs,
    shared: Address,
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

    pub fn prepare(&self, context: &Context, offloaded: &OffloadedWeights, experts: Experts) -> Result<MoeLayer> {
        let Context { gpu, setup, .. } = context;
        let count = experts.count();
        let chosen = experts.router.routing.chosen;
        experts.router.routing.check(count)?;
        if count > MAX_EXPERTS {
            bail!("a layer has {count} experts; on a GPU there may be at most {MAX_EXPERTS}");
        }
        let routing = RoutingParams::new(&experts.router, count)?;
        let shape = ExpertsShape {
            experts: count,
            chosen,
            hidden: experts.width(),
            inner: experts.inner(),
            format: experts.gate_up[0].parts[0].stored.get::<DeviceMatrix>()?.format,
            gated: experts.activation.gate().is_some(),
            bias: experts.down[0].bias.is_some(),
            sigmoid: experts.router.routing.scoring != Scoring::Softmax,
        };
        let elsewhere = experts.elsewhere;
        let projections = |linears: &[Linear]| -> Result<Projections> {
            Ok(Projections {
                matmuls: grouped_matmuls(context, linears, elsewhere)?,
                biases: bias_table(context, linears, elsewhere)?,
                offloaded: offloaded.routed_experts(context, linears, elsewhere.before, count)?,
            })
        };
        let gate_up = projections(&experts.gate_up)?;
        let down = projections(&experts.down)?;
        let input_bytes = |&GroupedMatmul { kind, largest, .. }: &GroupedMatmul| {
            inputs::scratch_bytes(gpu, kind, largest.order != 0, setup.max_rows * chosen, largest.inputs as usize)
        };
        let input_bytes = gate_up.matmuls.iter().chain(&down.matmuls).map(input_bytes).max().unwrap_or(0);
        let is_whole = experts.gate_up.iter().all(|linear| linear.parts.len() == 1);
        let applies_gate = shape.gated && can_apply_gate(2 * shape.inner) && is_whole;
        let scratch = self.scratch.at_least(gpu, bytes_for(&parts(shape, &routing, applies_gate, setup.max_rows)))?;
        if elsewhere.count() > 0 {
            // The rows of other GPUs' experts are never written, and pass through the kernels between the matmuls.
            scratch.clear(gpu)?;
        }
        Ok(MoeLayer {
            shape,
            router: experts.router.matrix.stored.get::<DeviceMatrix>()?.weights,
            routing,
            gate_up,
            down,
            applies_gate,
            scratch,
            input_scratch: self.input_scratch.at_least(gpu, input_bytes)?,
            experts,
        })
    }

    pub fn mix(
        &self,
        context: &Context,
        offloaded: &OffloadedWeights,
        out: &Tensor,
        inputs: MixInputs,
        layer: &MoeLayer,
    ) -> Result<()> {
        let ExpertsShape { experts, chosen, hidden, .. } = layer.shape;
        let rows = out.dim(0)?;
        let elements = |tensor, width| {
            address(tensor, context.setup.dtype, &[rows, width]).map(|start| Inputs::elements(start, rows, width))
        };
        let [logits, keys, choices, shares, assignments, row_blocks, gate_up, activated, results] =
            layer.scratch.divide(parts(layer.shape, &layer.routing, layer.applies_gate, rows))?;
        let assignment_count = rows * chosen;
        // A block takes twice an expert's average rows, so that hardly any expert needs a second one.
        let row_block_size = block_tokens(rows.min((2 * assignment_count / experts).max(16)));
        let busy = experts.min(assignment_count);
        let max_row_blocks =
            if row_block_size >= rows { busy } else { assignment_count.min(busy + assignment_count / row_block_size) };
        let routing = RoutingParams {
            logits,
            keys: if layer.routing.has_keys() { keys } else { logits },
            choices,
            shares,
            assignments,
            row_blocks,
            arrivals: self.arrivals.start,
            rows: rows as u32,
            row_block_size: row_block_size as u32,
            max_row_blocks: max_row_blocks as u32,
            ..layer.routing
        };
        let call = MoeCall {
            layer,
            offloaded,
            routing,
            router_input: elements(inputs.router, layer.router.inputs as usize)?,
            input: elements(inputs.experts, hidden)?,
            shared: inputs.shared.map_or(Ok(0), |shared| elements(shared, hidden).map(|shared| shared.start))?,
            gate_up,
            activated,
            results,
            out: elements(out, hidden)?.start,
        };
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
        let layer = self.layer;
        let ExpertsShape { hidden, inner, .. } = layer.shape;
        let activation = layer.experts.activation;
        let run = |Projections { matmuls, biases, offloaded }: &Projections, input, out: Output| {
            if let Some(experts) = offloaded {
                let choices = (self.routing.choices, self.assignment_count());
                self.offloaded.bring_experts(context, experts, self.input.rows, choices)?;
            }
            let out = out.with_expert_biases(biases.as_ref().map_or(0, |table| table.start));
            matmuls.iter().try_for_each(|matmul| multiply(matmul, input, out))
        };
        let activated = Inputs::elements(self.activated, self.assignment_count(), inner);
        if layer.applies_gate {
            run(&layer.gate_up, self.input, Output::gated(activated, activation))?;
        } else {
            let out = Output::activations(self.gate_up, activation.projections() * inner);
            run(&layer.gate_up, self.input, out)?;
            gate::run(context, activated, self.gate_up, activation)?;
        }
        run(&layer.down, activated, Output::activations(self.results, hidden))?;
        let (first, held) = (layer.experts.elsewhere.before, layer.experts.down.len());
        let arguments =
            arguments![self.out, self.results, self.shared, hidden, Argument::of(self.routing), first, held];
        context.kernel("sums", "sum_experts")?.launch((self.input.rows, 1), row_threads(hidden)?, arguments)
    }
}

pub fn sum_terms(context: &Context, out: &Tensor, [first, second]: [Term; 2]) -> Result<()> {
    let (rows, width) = out.dims2()?;
    let start = |tensor| address(tensor, context.setup.dtype, &[rows, width]);
    let norm = |term: Term| NormParams::new(term.norm, width).map(Argument::of);
    let arguments =
        arguments![start(out)?, start(first.values)?, norm(first)?, start(second.values)?, norm(second)?, width];
    context.kernel("sums", "sum_terms")?.launch((rows, 1), row_threads(width)?, arguments)
}

fn bias_table(context: &Context, linears: &[Linear], elsewhere: Elsewhere) -> Result<Option<Buffer>> {
    let start = |linear: &Linear| Some(address(linear.bias.as_ref()?, context.setup.dtype, &[linear.outputs()]));
    let table: Option<Result<Vec<Address>>> = linears.iter().map(start).collect();
    let for_all = |own| [vec![0; elsewhere.before], own, vec![0; elsewhere.after]].concat();
    table.map(|own| Buffer::holding(&context.gpu, &for_all(own?))).transpose()
}

fn grouped_matmuls(context: &Context, linears: &[Linear], elsewhere: Elsewhere) -> Result<Vec<GroupedMatmul>> {
    let mut tables: Vec<((usize, WeightType), Vec<Weights>)> = Vec::new();
    for (expert, linear) in (elsewhere.before..).zip(linears) {
        let mut first_output = 0;
        for (place, part) in linear.parts.iter().enumerate() {
            let &DeviceMatrix { kind, weights, .. } = part.stored.get()?;
            let index = tables.iter().position(|(key, _)| *key == (place, kind)).unwrap_or_else(|| {
                tables.push(((place, kind), vec![Weights::default(); linears.len() + elsewhere.count()]));
                tables.len() - 1
            });
            tables[index].1[expert] = weights.starting_at(first_output);
            first_output += part.outputs;
        }
    }
    let matmul = |((_, kind), table): (_, Vec<Weights>)| {
        let mut largest = table.iter().copied().max_by_key(|weights| weights.outputs).unwrap_or_default();
        largest.order = table.iter().map(|weights| weights.order).max().unwrap_or(0);
        let maps = if kind == WeightType::Fp8 { wgmma::fp8_maps(&context.gpu, &table)? } else { None };
        let maps = maps.map(|maps| Buffer::holding(&context.gpu, &maps)).transpose()?;
        Ok(GroupedMatmul { kind, table: Buffer::holding(&context.gpu, &table)?, maps, largest })
    };
    tables.into_iter().map(matmul).collect()
}

/// The bytes of what a [`MoeCall`] keeps between its kernels.
fn parts(shape: ExpertsShape, routing: &RoutingParams, applies_gate: bool, rows: usize) -> [usize; 9] {
    let assignments = rows * shape.chosen;
    let gate_up_width = if applies_gate { 0 } else { shape.gate_up_outputs() };
    let [gate_up, activated, results] = [gate_up_width, shape.inner, shape.hidden].map(|width| assignments * width * 2);
    let list = assignments * 4;
    let logits = rows * routing.row_len as usize * 4;
    let keys = if routing.has_keys() { logits } else { 0 };
    [logits, keys, list, list, list, assignments * ROW_BLOCK_BYTES, gate_up, activated, results]
}
