//! Matmul. A task is one strip of weights, which stays in L2 while every group of rows passes over it.
//! Each pass prefetches its part of the next strip, so weights cross the memory bus once, and do so
//! while the arithmetic runs.

use std::ops::Range;

use super::Cpu;
use super::math::add;
use super::pool::Disjoint;
use super::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH, Strip};
use super::tile::{Element, LANES, Lanes};
use super::weights::Packed;

/// A single pass is bound by memory, and is quickest when it prefetches just ahead of its own reads.
const ONE_PASS_PREFETCH_BYTES: usize = 4096;

pub struct Job<'a, W> {
    pub input: &'a [f32],
    pub weights: &'a [W],
    pub shape: Packed,
    pub bias: Option<&'a [f32]>,
}

impl<W: Element> Job<'_, W> {
    pub fn run(&self, cpu: &Cpu, out: &mut [f32]) {
        let (isa, shape) = (cpu.isa, self.shape);
        let multiplier = Multiplier::<W>::new(isa);
        let rows = self.input.len() / shape.inputs;
        let groups: Vec<Range<usize>> = multiplier.row_groups(rows).collect();
        let row_len = shape.depth() * multiplier.piece_len();

        let mut scratch = cpu.scratch.borrow_mut();
        let packed = scratch.take(rows * row_len);
        let packing = Disjoint::new(packed);
        cpu.pool.run(groups.len(), |group| {
            let group = groups[group].clone();
            // SAFETY: groups do not overlap, and each has one task.
            let packed = unsafe { packing.slice(group.start * row_len..group.end * row_len) };
            let input = &self.input[group.start * shape.inputs..group.end * shape.inputs];
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, values) in input.chunks_exact(shape.inputs).enumerate() {
                        multiplier.put_row(packed, row, group.len(), values);
                    }
                },
            );
        });

        let depths: Vec<usize> = (0..shape.depth()).map(|depth| Packed::tile_start(depth, 0)).collect();
        let ahead = if groups.len() == 1 { ONE_PASS_PREFETCH_BYTES / size_of::<W>() } else { shape.strip_len() };
        let out = Disjoint::new(out);
        cpu.pool.run(shape.strips(), |index| {
            let start = index * shape.strip_len();
            let panels = std::array::from_fn(|panel| start + Packed::tile_start(0, panel));
            let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
            for (pass, group) in groups.iter().enumerate() {
                let part = |pass| start + ahead + shape.strip_len() * pass / groups.len();
                let strip =
                    Strip { values: self.weights, panels, depths: &depths, prefetch: part(pass)..part(pass + 1) };
                multiplier.multiply(&mut sums, &packed[group.start * row_len..], group.len(), &strip);
                isa.vectorize(
                    #[inline(always)]
                    || self.store(&out, &sums, group.clone(), index * STRIP_WIDTH),
                );
            }
        });
    }

    /// Writes one strip's sums for `rows`, from column `first` on.
    #[inline(always)]
    fn store(&self, out: &Disjoint<f32>, sums: &[Lanes], rows: Range<usize>, first: usize) {
        let outputs = self.shape.outputs;
        for (sums, column) in sums.chunks_exact(rows.len()).take(STRIP).zip((first..outputs).step_by(LANES)) {
            let width = LANES.min(outputs - column);
            for (mut sums, row) in sums.iter().copied().zip(rows.clone()) {
                if let Some(bias) = self.bias {
                    add(&mut sums, &bias[column..column + width]);
                }
                // SAFETY: these columns belong to this strip, which has one task.
                let out = unsafe { out.slice(row * outputs + column..row * outputs + column + width) };
                // A length that is known at compile time makes the copy one store.
                match out.first_chunk_mut::<LANES>() {
                    Some(out) => *out = sums,
                    None => out.copy_from_slice(&sums[..width]),
                }
            }
        }
    }
}
