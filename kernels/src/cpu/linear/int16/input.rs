//! A matmul's input in 16-bit integers, with a scale for every 16 values.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::DEPTH;

const LARGEST: f32 = i16::MAX as f32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// Two neighbours each.
    pub pairs: [i32; DEPTH / 2],
    pub scale: f32,
}

/// Makes `[step][row]` of rows that have so many `steps`.
#[inline(always)]
pub fn quantise(out: &mut [f32], input: &[f32], steps: usize) {
    let out: &mut [Piece] = cast_slice_mut(out);
    let rows = out.len() / steps;
    for (row, values) in input.as_chunks::<DEPTH>().0.chunks_exact(steps).enumerate() {
        for (step, values) in values.iter().enumerate() {
            out[step * rows + row] = Piece::new(values);
        }
    }
}

impl Piece {
    #[inline(always)]
    fn new(values: &[f32; DEPTH]) -> Self {
        // Adding this leaves the nearest integer in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        // Magnitudes are compared by their bits, so that NaN counts as the largest and reaches the result.
        let largest =
            f32::from_bits(values.iter().fold(1e-30f32.to_bits(), |all, value| all.max(value.abs().to_bits())));
        let per_step = LARGEST / largest;
        let mut integers = [0i16; DEPTH];
        for (integer, value) in integers.iter_mut().zip(values) {
            *integer = (value * per_step + ROUNDER).to_bits() as i16;
        }
        Self { pairs: bytemuck::cast(integers), scale: largest * (1.0 / LARGEST) }
    }
}
