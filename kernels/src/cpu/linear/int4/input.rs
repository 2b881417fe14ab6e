//! A matmul's input in 8 bits, with a scale for every 32 values.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{DEPTH, ZERO_BIAS};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// Four signed bytes each, from -127 to 127.
    pub words: [i32; DEPTH / 4],
    pub scale: f32,
    /// The sum of the bytes, which the weights' zero point is multiplied by.
    pub sum: f32,
    /// What takes [`ZERO_BIAS`] out of a dot product with biased weights.
    pub unbias: i32,
}

/// Makes `[block][row]` of rows that have so many `blocks`, with `planes` rows for each, 1 or 2.
#[inline(always)]
pub fn quantise(out: &mut [f32], input: &[f32], blocks: usize, planes: usize) {
    let out: &mut [Piece] = cast_slice_mut(out);
    let rows = out.len() / blocks;
    for (row, values) in input.as_chunks::<DEPTH>().0.chunks_exact(blocks).enumerate() {
        for (block, values) in values.iter().enumerate() {
            let at = block * rows + row * planes;
            let coarse = Piece::new(values);
            out[at] = coarse;
            if planes == 2 {
                out[at + 1] = Piece::new(&coarse.lost_of(values));
            }
        }
    }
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
        Self {
            words: bytemuck::cast(bytes),
            scale: largest * (1.0 / 127.0),
            sum: sum as f32,
            unbias: sum.wrapping_mul(-ZERO_BIAS),
        }
    }
}
