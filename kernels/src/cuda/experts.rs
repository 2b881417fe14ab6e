//! A mixture of experts, routed on the device. Its launches depend only on the number of rows.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::device::{CudaGpu, Module};
use super::launch::{Address, Kernel, address, arguments};
use super::matmul::{Matmul, Output, fuses_gate};
use super::memory::{Buffer, Scratch, room_for};
use super::row_threads;
use super::tiled::{Product, Routing};
use super::tiling::block_tokens;
use super::weights::{Kind, Stored, Weights};
use crate::{Activation, Experts, Linear, Setup};

/// As in `cuda/experts.cuh` and `cuda/plan.cuh`.
const MAX_EXPERTS: usize = 1024;
const VISIT_BYTES: usize = 16;

pub struct Mixer {
    route: Kernel,
    group: Kernel,
    sum: Kernel,
    room: Scratch,
    input_room: Scratch,
    setup: Setup,
    gpu: Arc<CudaGpu>,
}

/// What a [`crate::Mixture`] holds on a GPU.
pub struct Prepared {
    experts: Experts,
    gate_up: Vec<Sweep>,
    down: Vec<Sweep>,
    fuses_gate: bool,
    room: Buffer,
    input_room: Buffer,
}

/// One launch over all experts, for the parts that have the same place in their [`Linear`] and the same kind.
/// Usually that is all of them.
struct Sweep {
    kind: Kind,
    /// Each expert's [`Weights`], with no outputs where it takes no part.
    table: Buffer,
    largest: Weights,
}

impl Mixer {
    pub fn new(gpu: &Arc<CudaGpu>, setup: Setup) -> Result<Self> {
        let module = gpu.module(Module::Common, setup.dtype)?;
        Ok(Self {
            route: Kernel::load(gpu, &module, "route")?,
            group: Kernel::load(gpu, &module, "group_by_expert")?,
            sum: Kernel::load(gpu, &module, "sum_experts")?,
            room: Scratch::default(),
            input_room: Scratch::default(),
            setup,
            gpu: Arc::clone(gpu),
        })
    }

    pub fn prepare(&self, matmul: &Matmul, experts: Experts) -> Result<Prepared> {
        let (count, chosen) = (experts.router.outputs, experts.chosen);
        if count > MAX_EXPERTS || !(1..=count).contains(&chosen) {
            bail!("a layer chooses {chosen} of {count} experts; on a GPU there may be at most {MAX_EXPERTS}");
        }
        let (gate_up, down) = (self.sweeps(&experts.gate_up)?, self.sweeps(&experts.down)?);
        let (members, mut input_bytes) = (self.setup.max_rows * chosen, 0);
        for &Sweep { kind, largest, .. } in gate_up.iter().chain(&down) {
            matmul.tiled.prepare(kind)?;
            let bytes = matmul.tiled.input_room(kind, largest.order != 0, members, largest.inputs as usize);
            input_bytes = bytes.max(input_bytes);
        }
        let fuses_gate = experts.gate_up.iter().all(fuses_gate);
        let room = self.room.at_least(&self.gpu, room_for(&parts(&experts, fuses_gate, self.setup.max_rows)))?;
        let input_room = self.input_room.at_least(&self.gpu, input_bytes)?;
        Ok(Prepared { experts, gate_up, down, fuses_gate, room, input_room })
    }

    fn sweeps(&self, linears: &[Linear]) -> Result<Vec<Sweep>> {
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
            Ok(Sweep { kind, table: Buffer::holding(&self.gpu, &table)?, largest })
        };
        tables.into_iter().map(sweep).collect()
    }

    pub fn mix(&self, matmul: &Matmul, out: &Tensor, input: &Tensor, prepared: &Prepared) -> Result<()> {
        let (experts, rows) = (&prepared.experts, input.dim(0)?);
        let (count, chosen, width, inner) =
            (experts.router.outputs, experts.chosen, experts.router.inputs, inner(experts));
        let activations = |tensor| address(tensor, self.setup.dtype, &[rows, width]);
        let (out, input, member_count) = (activations(out)?, activations(input)?, rows * chosen);
        let [scores, choices, shares, members, visits, gate_up, activated, results] =
            prepared.room.divide(parts(experts, prepared.fuses_gate, rows))?;

        matmul.part(&experts.router, 0, input, rows, Output { logits: true, ..Output::plain(scores, count) })?;
        let normalise = usize::from(experts.normalise);
        self.route.launch((rows, 1), 32, arguments![choices, shares, scores, count, chosen, normalise])?;
        // Room for twice the usual crowd, so that hardly any expert needs a second visit.
        let visit_size = block_tokens(rows.min((2 * member_count / count).max(16)));
        let busy = count.min(member_count);
        let max_visits = if visit_size >= rows { busy } else { member_count.min(busy + member_count / visit_size) };
        let arguments = arguments![visits, members, choices, member_count, count, visit_size, max_visits];
        self.group.launch((1, 1), member_count.clamp(count, MAX_EXPERTS), arguments)?;

        let likely_visits = busy.max(member_count / visit_size);
        let routing = Routing { choices, members, visits, visit_size, max_visits, likely_visits, ..Routing::default() };
        let multiply = |sweeps: &[Sweep], input: Address, members_per_input: usize, out: Output| {
            sweeps.iter().try_for_each(|&Sweep { kind, ref table, largest: weights }| {
                let routing = Some(Routing { experts: table.start, members_per_input, ..routing });
                let input_room = &prepared.input_room;
                matmul.tiled.multiply(&Product { kind, weights, routing, input, input_room, rows: member_count, out })
            })
        };
        let gated = Output { gate: Some(Activation::Silu), ..Output::plain(activated, inner) };
        if prepared.fuses_gate {
            multiply(&prepared.gate_up, input, chosen, gated)?;
        } else {
            multiply(&prepared.gate_up, input, chosen, Output::plain(gate_up, 2 * inner))?;
            matmul.gate(gated, gate_up, member_count)?;
        }
        multiply(&prepared.down, activated, 1, Output::plain(results, width))?;
        self.sum.launch((rows, 1), row_threads(width)?, arguments![out, results, shares, chosen, width])
    }
}

fn inner(experts: &Experts) -> usize {
    experts.gate_up[0].outputs() / 2
}

/// The bytes of what [`Mixer::mix`] keeps between its kernels.
fn parts(experts: &Experts, fuses_gate: bool, rows: usize) -> [usize; 8] {
    let (members, word) = (rows * experts.chosen, DType::F32.size_in_bytes());
    let [gate_up, activated, results] =
        [if fuses_gate { 0 } else { 2 * inner(experts) }, inner(experts), experts.router.inputs]
            .map(|width| members * width * 2);
    let (scores, list) = (rows * experts.router.outputs * word, members * word);
    [scores, list, list, list, members * VISIT_BYTES, gate_up, activated, results]
}
