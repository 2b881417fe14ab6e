//! Runs matmuls as two jobs: one packs the inputs of all their passes, and one multiplies by all their strips.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::Stored;
use super::layout::{Input, Layout, Rows, Store, Strip};
use super::output::Columns;
use crate::cpu::memory::THREAD_SCRATCH;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::STRIP_WIDTH;
use crate::cpu::tile::LANES;
use crate::cpu::{Cpu, Isa};
use crate::layer::Gate;

/// A single walk through a strip is quickest when it prefetches just ahead of its own reads. Several prefetch the next strip.
const PREFETCH_BYTES: usize = 8192;
/// Fewer inputs are not worth a thread of their own.
const VALUES_PER_PACKING: usize = 4096;
const MAX_PARTS_OF_A_ROW: usize = 8;

/// One matrix's part of a product.
pub struct Matmul<'a> {
    layout: &'a dyn Layout,
    depths: &'a [usize],
    weights: &'a [u8],
    strip_bytes: usize,
    rows: &'a [f32],
    inputs: usize,
    input: Input<'a>,
    columns: Columns<'a>,
    /// With one, a task takes a strip of the gate and then that of the up projection.
    gate: Option<Gate>,
    /// Among those of all matmuls that run together.
    passes: Range<usize>,
    tasks: Range<usize>,
    packed: Range<usize>,
}

impl<'a> Matmul<'a> {
    pub fn new(
        stored: &'a Stored,
        weights: &'a [u8],
        (rows, inputs): (&'a [f32], usize),
        columns: Columns<'a>,
        gate: Option<Gate>,
    ) -> Self {
        let layout = &*stored.layout;
        let count = rows.len() / inputs;
        let pass_rows = layout.pass_rows(count.max(1));
        let input = Input { packed: &[], rows: count, pass_rows, packed_len: layout.packed_len(inputs) };
        let (depths, strip_bytes) = (&*stored.depths, layout.strip_bytes());
        let [passes, tasks, packed] = Default::default();
        Self { layout, depths, weights, strip_bytes, rows, inputs, input, columns, gate, passes, tasks, packed }
    }

    fn strip(&self, index: usize) -> Prefetch {
        Prefetch::of(self.weights, index * self.strip_bytes..(index + 1) * self.strip_bytes)
    }

    /// `next` is the strip that the thread reads afterwards.
    fn run_task(&self, isa: Isa, packed: &[f32], strip: usize, next: Prefetch) {
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            let gates_len = self.gate.map_or(0, |_| self.input.rows * STRIP_WIDTH);
            let [room, gates] = scratch.take_parts([self.layout.room_len(), gates_len]);
            let gates = cast_slice_mut(gates);
            let columns = &self.columns;
            let Some(factors) = self.gate else {
                return self.multiply(packed, strip, next, room, &mut |rows, sums| {
                    isa.vectorize(
                        #[inline(always)]
                        // SAFETY: each strip has one task.
                        || unsafe { columns.store(strip, rows, sums) },
                    );
                });
            };
            let up = strip + self.tasks.len();
            self.multiply(packed, strip, self.strip(up), room, &mut |rows, sums| {
                isa.vectorize(
                    #[inline(always)]
                    || columns.hold(gates, strip, rows, sums),
                );
            });
            self.multiply(packed, up, next, room, &mut |rows, sums| {
                isa.vectorize(
                    #[inline(always)]
                    // SAFETY: each strip has one task.
                    || unsafe { columns.store_gated((gates, factors), up, rows, sums) },
                );
            });
        });
    }

    fn multiply(&self, packed: &[f32], index: usize, next: Prefetch, room: &mut [f32], store: &mut Store) {
        let bytes = &self.weights[index * self.strip_bytes..][..self.strip_bytes];
        let upcoming = &match self.layout.reads_strip_once(self.input.rows) {
            true => [self.strip(index).after(PREFETCH_BYTES).for_one_use(), next.first(PREFETCH_BYTES).for_one_use()],
            false => [Prefetch::default(), next],
        };
        self.layout.multiply(
            Strip { index, bytes, upcoming, room, depths: self.depths },
            Input { packed, ..self.input },
            store,
        );
    }
}

pub fn run(cpu: &Cpu, matmuls: &mut [Matmul]) {
    let [mut passes, mut tasks, mut packed] = [0; 3];
    let next = |end: &mut usize, len: usize| std::mem::replace(end, *end + len)..*end;
    for matmul in &mut *matmuls {
        matmul.passes = next(&mut passes, matmul.input.pass_count());
        matmul.tasks = next(&mut tasks, matmul.columns.own.len().div_ceil(STRIP_WIDTH));
        matmul.packed = next(&mut packed, (matmul.input.rows * matmul.input.packed_len).next_multiple_of(LANES));
    }
    let matmuls = &*matmuls;
    let mut scratch = cpu.scratch.borrow_mut();
    let packed = scratch.take(packed);
    pack_inputs(cpu, packed, matmuls, passes);
    let (isa, packed) = (cpu.isa, &*packed);
    let locate = |task: usize| {
        let matmul = &matmuls[matmuls.partition_point(|matmul| matmul.tasks.end <= task)];
        (matmul, task - matmul.tasks.start)
    };
    cpu.pool.run_turns(if passes == 0 { 0 } else { tasks }, |turn| {
        let (matmul, strip) = locate(turn.task);
        let next = turn.next.map(locate).map(|(matmul, strip)| matmul.strip(strip));
        matmul.run_task(isa, &packed[matmul.packed.clone()], strip, next.unwrap_or_default());
    });
}

/// A thread packs the same columns of every pass, which it has mostly just computed.
fn pack_inputs(cpu: &Cpu, packed: &mut [f32], matmuls: &[Matmul], passes: usize) {
    let values: usize = matmuls.iter().map(|matmul| matmul.rows.len()).sum();
    let parts = cpu.pool.threads().min(values / VALUES_PER_PACKING).clamp(1, MAX_PARTS_OF_A_ROW);
    let packed = Disjoint::new(packed);
    cpu.pool.run(parts * passes, |task| {
        let (part, pass) = (task / passes, task % passes);
        let matmul = &matmuls[matmuls.partition_point(|matmul| matmul.passes.end <= pass)];
        let Matmul { layout, inputs, input: Input { rows, pass_rows, packed_len, .. }, .. } = *matmul;
        let width = inputs.div_ceil(parts).next_multiple_of(layout.packed_together());
        let columns = part * width..inputs.min((part + 1) * width);
        let first = (pass - matmul.passes.start) * pass_rows;
        let count = pass_rows.min(rows - first);
        if !columns.is_empty() {
            let start = matmul.packed.start + first * packed_len;
            let [start, end] = [columns.start, columns.end].map(|column| start + count * layout.packed_len(column));
            let rows = Rows {
                values: &matmul.rows[first * inputs + columns.start..],
                count,
                width: columns.len(),
                stride: inputs,
            };
            // SAFETY: the parts of the passes do not overlap, and each has one task.
            layout.pack_input(unsafe { packed.slice(start..end) }, rows);
        }
    });
}
