//! A mixture of experts, routed on the device. Its launches depend only on the number of rows.

mod candidates;

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, Tensor, bail};

use super::address::{Address, address};
use super::candidate::{Candidate, Context, HotOperation};
use super::inputs::{self, Inputs};
use super::launch::arguments;
use super::matmul::tiled::{Tiled, can_apply_gate};
use super::matmul::{Output, block_tokens};
use super::memory::{Buffer, Scratch, room_for};
use super::row_threads::row_threads;
use super::rowwise;
use super::weights::{Kind, Stored, Weights};
use crate::{Activation, Experts, ExpertsShape, Linear, Shape};

/// As in `cuda/route.cu` and `cuda/plan.cuh`.
const MAX_EXPERTS: usize = 1024;
const ROUTED_ROWS: usize = 16;
const VISIT_BYTES: usize = 16;

pub struct Mixer {
    room: Scratch,
    input_room: Scratch,
    arrivals: Buffer,
}

impl HotOperation for Mixer {
    type Shape = ExpertsShape;
    type Needs = ();
    type Call<'a> = Mix<'a>;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&Tiled::Fp8Cores, &Tiled::Widened, &candidates::Plain];

    fn describe(shape: ExpertsShape) -> Shape {
        Shape::Experts(shape)
    }
}

/// What a [`crate::Mixture`] holds on a GPU.
pub struct Prepared {
    shape: ExpertsShape,
    router: Weights,
    gate_up: Vec<Sweep>,
    down: Vec<Sweep>,
    applies_gate: bool,
    room: Buffer,
    input_room: Buffer,
    experts: Experts,
}

/// One launch over all experts, for the parts that have the same place in their [`Linear`] and the same kind.
/// Usually that is all of them.
struct Sweep {
    kind: Kind,
    /// Each expert's [`Weights`], with no outputs where it takes no part.
    table: Buffer,
    /// These give the largest shape, and whether any has an order.
    largest: Weights,
}

/// Mirrors the record in `cuda/routing.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Routing {
    scores: Address,
    choices: Address,
    shares: Address,
    members: Address,
    visits: Address,
    arrivals: Address,
    rows: u32,
    experts: u32,
    chosen: u32,
    normalise: u32,
    visit_size: u32,
    max_visits: u32,
}

pub struct Mix<'a> {
    prepared: &'a Prepared,
    routing: Routing,
    input: Inputs,
    gate_up: Address,
    activated: Address,
    results: Address,
    out: Address,
}

impl Mixer {
    pub fn new(context: &Context) -> Result<Self> {
        let arrivals = Buffer::counters(&context.gpu, 1 + context.setup.max_rows.div_ceil(ROUTED_ROWS))?;
        Ok(Self { room: Scratch::default(), input_room: Scratch::default(), arrivals })
    }

    pub fn prepare(&self, context: &Context, experts: Experts) -> Result<Prepared> {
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
            format: experts.gate_up[0].parts[0].stored.get::<Stored>()?.format,
        };
        let gate_up = sweeps(context, &experts.gate_up)?;
        let down = sweeps(context, &experts.down)?;
        let input_bytes = |&Sweep { kind, largest, .. }: &Sweep| {
            inputs::room(gpu, kind, largest.order != 0, setup.max_rows * chosen, largest.inputs as usize)
        };
        let input_bytes = gate_up.iter().chain(&down).map(input_bytes).max().unwrap_or(0);
        let applies_gate =
            can_apply_gate(2 * shape.inner) && experts.gate_up.iter().all(|linear| linear.parts.len() == 1);
        Ok(Prepared {
            shape,
            router: experts.router.stored.get::<Stored>()?.weights,
            gate_up,
            down,
            applies_gate,
            room: self.room.at_least(gpu, room_for(&parts(shape, applies_gate, setup.max_rows)))?,
            input_room: self.input_room.at_least(gpu, input_bytes)?,
            experts,
        })
    }

    pub fn mix(&self, context: &Context, out: &Tensor, input: &Tensor, prepared: &Prepared) -> Result<()> {
        let ExpertsShape { experts, chosen, hidden, .. } = prepared.shape;
        let rows = input.dim(0)?;
        let activations = |tensor| address(tensor, context.setup.dtype, &[rows, hidden]);
        let [scores, choices, shares, members, visits, gate_up, activated, results] =
            prepared.room.divide(parts(prepared.shape, prepared.applies_gate, rows))?;
        let member_count = rows * chosen;
        // Room for twice the usual crowd, so that hardly any expert needs a second visit.
        let visit_size = block_tokens(rows.min((2 * member_count / experts).max(16)));
        let busy = experts.min(member_count);
        let max_visits = if visit_size >= rows { busy } else { member_count.min(busy + member_count / visit_size) };
        let routing = Routing {
            scores,
            choices,
            shares,
            members,
            visits,
            arrivals: self.arrivals.start,
            rows: rows as u32,
            experts: experts as u32,
            chosen: chosen as u32,
            normalise: prepared.experts.normalise.into(),
            visit_size: visit_size as u32,
            max_visits: max_visits as u32,
        };
        let input = Inputs::elements(activations(input)?, rows, hidden);
        let mix = Mix { prepared, routing, input, gate_up, activated, results, out: activations(out)? };
        context.choose::<Self>(prepared.shape, rows)?.launch(context, &mix)
    }
}

impl Mix<'_> {
    fn member_count(&self) -> usize {
        self.input.rows * self.prepared.shape.chosen
    }

    /// All that follows the routing.
    fn run_experts(&self, context: &Context, multiply: impl Fn(&Sweep, Inputs, Output) -> Result<()>) -> Result<()> {
        let Prepared { shape: ExpertsShape { chosen, hidden, inner, .. }, ref gate_up, ref down, .. } = *self.prepared;
        let sweep = |sweeps: &[Sweep], input, out| sweeps.iter().try_for_each(|sweep| multiply(sweep, input, out));
        let activated = Inputs::elements(self.activated, self.member_count(), inner);
        if self.prepared.applies_gate {
            sweep(gate_up, self.input, Output::gated(activated, Activation::Silu))?;
        } else {
            sweep(gate_up, self.input, Output::activations(self.gate_up, 2 * inner))?;
            rowwise::gate(context, activated, self.gate_up, Activation::Silu)?;
        }
        sweep(down, activated, Output::activations(self.results, hidden))?;
        let arguments = arguments![self.out, self.results, self.routing.shares, chosen, hidden];
        context.kernel("basic", "sum_experts")?.launch((self.input.rows, 1), row_threads(hidden)?, arguments)
    }
}

fn sweeps(context: &Context, linears: &[Linear]) -> Result<Vec<Sweep>> {
    let mut tables: Vec<((usize, Kind), Vec<Weights>)> = Vec::new();
    for (expert, linear) in linears.iter().enumerate() {
        let mut first_output = 0;
        for (place, part) in linear.parts.iter().enumerate() {
            let &Stored { kind, weights, .. } = part.stored.get()?;
            let index = tables.iter().position(|(key, _)| *key == (place, kind)).unwrap_or_else(|| {
                tables.push(((place, kind), vec![Weights::default(); linears.len()]));
                tables.len() - 1
            });
            tables[index].1[expert] = weights.starting_at(first_output);
            first_output += part.outputs;
        }
    }
    let sweep = |((_, kind), table): (_, Vec<Weights>)| {
        let mut largest = table.iter().copied().max_by_key(|weights| weights.outputs).unwrap_or_default();
        largest.order = table.iter().map(|weights| weights.order).max().unwrap_or(0);
        Ok(Sweep { kind, table: Buffer::holding(&context.gpu, &table)?, largest })
    };
    tables.into_iter().map(sweep).collect()
}

/// The bytes of what a [`Mix`] keeps between its kernels.
fn parts(shape: ExpertsShape, applies_gate: bool, rows: usize) -> [usize; 8] {
    let members = rows * shape.chosen;
    let gate_up_width = if applies_gate { 0 } else { 2 * shape.inner };
    let [gate_up, activated, results] = [gate_up_width, shape.inner, shape.hidden].map(|width| members * width * 2);
    let list = members * 4;
    [rows * shape.experts * 4, list, list, list, members * VISIT_BYTES, gate_up, activated, results]
}
