//! A matmul's input in 8 bits, with a scale for every 32 values.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{DEPTH, PASS_ROWS};
use crate::cpu::Cpu;
use crate::cpu::memory::Scratch;
use crate::cpu::pool::Disjoint;

/// This many rows fill whole cache lines, so no two threads write the same line.
const ROWS_PER_TASK: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// Four signed bytes each, from -127 to 127.
    pub words: [i32; DEPTH / 4],
    pub scale: f32,
    /// The sum of the bytes, which the weights' zero point is multiplied by.
    pub sum: f32,
}

/// Makes `planes` rows of each, 1 or 2. Returns `[pass][block][row]`.
pub fn quantise<'a>(cpu: &Cpu, scratch: &'a mut Scratch, input: &[f32], blocks: usize, planes: usize) -> &'a [Piece] {
    let isa = cpu.isa;
    let input = input.as_chunks::<DEPTH>().0;
    let pieces = cast_slice_mut(scratch.take(planes * input.len() * size_of::<Piece>() / size_of::<f32>()));
    let rows = pieces.len() / blocks;
    let writing = Disjoint::new(pieces);
    cpu.pool.run(rows.div_ceil(ROWS_PER_TASK), |task| {
        isa.vectorize(
            #[inline(always)]
            || {
                for row in (task * ROWS_PER_TASK..rows.min((task + 1) * ROWS_PER_TASK)).step_by(planes) {
                    let first_row = row - row % PASS_ROWS;
                    let pass_rows = PASS_ROWS.min(rows - first_row);
                    for (block, values) in input[row / planes * blocks..][..blocks].iter().enumerate() {
                        let at = first_row * blocks + block * pass_rows + row - first_row;
                        // SAFETY: each row belongs to one task.
                        let pieces = unsafe { writing.slice(at..at + planes) };
                        pieces[0] = Piece::new(values);
                        if let [coarse, fine] = pieces {
                            *fine = Piece::new(&coarse.lost_of(values));
                        }
                    }
                }
            },
        );
    });
    pieces
}

impl Piece {
    #[inline(always)]
    fn lost_of(&self, values: &[f32; DEPTH]) -> [f32; DEPTH] {
        let bytes: [i8; DEPTH] = bytemuck::cast(self.words);
        let mut lost = *values;
        lost.iter_mut().zip(bytes).for_each(|(lost, byte)| *lost -= f32::from(byte) * self.scale);
        lost
    }

    #[inline(always)]
    fn new(values: &[f32; DEPTH]) -> Self {
        // Adding this leaves the nearest integer in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        // Magnitudes are compared by their bits, so that NaN counts as the largest and reaches the result.
        let largest =
            f32::from_bits(values.iter().fold(1e-30f32.to_bits(), |all, value| all.max(value.abs().to_bits())));
        let per_step = 127.0 / largest;
        let mut bytes = [0i8; DEPTH];
        let mut sum = 0i32;
        for (byte, value) in bytes.iter_mut().zip(values) {
            let steps = (value * per_step + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            (*byte, sum) = (steps as i8, sum.wrapping_add(steps));
        }
        Self { words: bytemuck::cast(bytes), scale: largest * (1.0 / 127.0), sum: sum as f32 }
    }
}
