//! Runs matmuls as two jobs: one packs the inputs of all their passes, and one multiplies by all their strips.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::Stored;
use super::layout::{Input, Layout, Store, Strip};
use super::output::Columns;
use crate::cpu::memory::THREAD_SCRATCH;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::LANES;
use crate::cpu::{Cpu, Isa};
use crate::layer::Gate;

/// A single pass is bound by memory, and is quickest when it prefetches just ahead of its own reads.
const PREFETCH_BYTES: usize = 8192;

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
        let input = Input { packed: &[], rows: count, pass_rows, packed_len: layout.packed_len() };
        let (depths, strip_bytes) = (&*stored.depths, layout.strip_bytes());
        let [passes, tasks, packed] = Default::default();
        Self { layout, depths, weights, strip_bytes, rows, inputs, input, columns, gate, passes, tasks, packed }
    }

    fn strip(&self, index: usize) -> Prefetch {
        Prefetch::of(self.weights, index * self.strip_bytes..(index + 1) * self.strip_bytes)
    }

    /// How far it prefetches ahead of what it reads.
    fn lead(&self) -> usize {
        if self.input.rows > self.input.pass_rows { self.strip_bytes } else { PREFETCH_BYTES.min(self.strip_bytes) }
    }

    /// `next` starts with the weights that the thread reads afterwards.
    fn run_task(&self, isa: Isa, packed: &[f32], strip: usize, next: Prefetch) {
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            let gates_len = self.gate.map_or(0, |_| self.input.rows * STRIP);
            let [room, gates] = scratch.take_lines([self.layout.room_len().div_ceil(LANES), gates_len]);
            let (room, gates) = (room.as_flattened_mut(), cast_slice_mut(gates));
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
        let upcoming = &[self.strip(index).after(self.lead()), next.first(self.lead())];
        self.layout.multiply(
            Strip { index, bytes, upcoming, room, depths: self.depths },
            Input { packed, ..self.input },
            store,
        );
    }
}

/// With `keeps_order`, the same matmuls follow these in every forward pass.
pub fn run(cpu: &Cpu, matmuls: &mut [Matmul], keeps_order: bool) {
    let [mut passes, mut tasks, mut packed] = [0; 3];
    let next = |end: &mut usize, len: usize| std::mem::replace(end, *end + len)..*end;
    for matmul in &mut *matmuls {
        matmul.passes = next(&mut passes, matmul.input.pass_count());
        matmul.tasks = next(&mut tasks, matmul.columns.own.len().div_ceil(STRIP_WIDTH));
        matmul.packed = next(&mut packed, (matmul.input.rows * matmul.input.packed_len).next_multiple_of(LANES));
    }
    let matmuls = &*matmuls;
    let Some(first) = matmuls.first().filter(|_| passes > 0) else { return };
    let mut scratch = cpu.scratch.borrow_mut();
    let packed = scratch.take(packed);
    pack_inputs(cpu, packed, matmuls, passes);
    let packed = &*packed;

    let own = Prefetch::of(first.weights, 0..first.tasks.len() * first.strip_bytes);
    let following = if keeps_order { cpu.order.borrow_mut().follow(own) } else { Prefetch::default() };
    let (isa, threads) = (cpu.isa, cpu.pool.threads());
    let locate = |task: usize| {
        let matmul = &matmuls[matmuls.partition_point(|matmul| matmul.tasks.end <= task)];
        (matmul, task - matmul.tasks.start)
    };
    cpu.pool.run_turns(tasks, Some(following), |turn| {
        let (matmul, strip) = locate(turn.task);
        let next = turn.next.map(locate).map(|(matmul, strip)| matmul.strip(strip));
        if turn.is_first {
            matmul.strip(strip).first(PREFETCH_BYTES).all();
        }
        let next = next.unwrap_or_else(|| following.part(turn.thread, threads));
        matmul.run_task(isa, &packed[matmul.packed.clone()], strip, next);
    });
}

fn pack_inputs(cpu: &Cpu, packed: &mut [f32], matmuls: &[Matmul], passes: usize) {
    let packed = Disjoint::new(packed);
    cpu.pool.run(passes, |pass| {
        let matmul = &matmuls[matmuls.partition_point(|matmul| matmul.passes.end <= pass)];
        let Input { rows, pass_rows, packed_len, .. } = matmul.input;
        let first = (pass - matmul.passes.start) * pass_rows;
        let end = rows.min(first + pass_rows);
        // SAFETY: passes do not overlap, and each has one task.
        let out =
            unsafe { packed.slice(matmul.packed.start + first * packed_len..matmul.packed.start + end * packed_len) };
        matmul.layout.pack_input(out, &matmul.rows[first * matmul.inputs..end * matmul.inputs]);
    });
}
