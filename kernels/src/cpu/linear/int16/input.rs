//! A matmul's input in 16-bit integers, with a scale for every 16 values.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::DEPTH;
use crate::cpu::linear::layout::Rows;
use crate::cpu::math::keep_turns_apart;
use crate::rounding::ROUNDER;

const LARGEST: f32 = i16::MAX as f32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// Two neighbours each.
    pub pairs: [i32; DEPTH / 2],
    pub scale: f32,
}

/// Makes `[step][row]`.
#[inline(always)]
pub fn quantise(out: &mut [f32], rows: Rows) {
    let out: &mut [Piece] = cast_slice_mut(out);
    for row in 0..rows.count {
        for (step, values) in rows.get(row).as_chunks().0.iter().enumerate() {
            keep_turns_apart();
            out[step * rows.count + row] = Piece::new(values);
        }
    }
}

impl Piece {
    #[inline(always)]
    fn new(values: &[f32; DEPTH]) -> Self {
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
