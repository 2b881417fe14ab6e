//! Matmul. A task is one strip of weights, which stays in L2 while every group of rows passes over it.
//! Each pass prefetches its part of the next strip, so weights cross the memory bus once, and do so
//! while the arithmetic runs.

use std::ops::Range;

use super::Cpu;
use super::math::add;
use super::pool::Disjoint;
use super::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH, Strip};
use super::tile::{Element, LANES, Lanes};
use super::weights::{Packed, Weights};

pub struct Job<'a, W> {
    pub input: &'a [f32],
    pub weights: Weights<'a, W>,
    pub bias: Option<&'a [f32]>,
}

impl<W: Element> Job<'_, W> {
    pub fn run(&self, cpu: &Cpu, out: &mut [f32]) {
        let (isa, shape) = (cpu.isa, self.weights.shape);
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
        let (panels, out) = (std::array::from_fn(|panel| Packed::tile_start(0, panel)), Disjoint::new(out));
        cpu.pool.run(shape.strips(), |index| {
            let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
            self.weights.read_strip(isa, index, (rows, groups.len()), |part, values, prefetch| {
                for (pass, group) in groups.iter().enumerate() {
                    let (depths, prefetch) = (&depths[..part.len()], prefetch.part(pass, groups.len()));
                    let strip = Strip { values, panels, depths, prefetch, resumes: part.start > 0 };
                    let input = &packed[group.start * row_len + part.start * group.len() * multiplier.piece_len()..];
                    multiplier.multiply(&mut sums, input, group.len(), &strip);
                    if part.end == shape.depth() {
                        isa.vectorize(
                            #[inline(always)]
                            || self.store(&out, &sums, group.clone(), index * STRIP_WIDTH),
                        );
                    }
                }
            });
        });
    }

    /// Writes one strip's sums for `rows`, from column `first` on.
    #[inline(always)]
    fn store(&self, out: &Disjoint<f32>, sums: &[Lanes], rows: Range<usize>, first: usize) {
        let outputs = self.weights.shape.outputs;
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
