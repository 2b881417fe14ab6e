//! A matmul's input in 8 bits, with a scale for every 32 values.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{DEPTH, ZERO_BIAS};
use crate::cpu::linear::layout::Rows;
use crate::cpu::math::{keep_turns_apart, vector};
use crate::cpu::tile::LANES;
use crate::rounding::ROUNDER;

const LARGEST_BYTE: f32 = 127.0;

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

/// Makes `[block][row]` with `planes` rows for each row of input, 1 or 2.
#[inline(always)]
pub fn quantise(out: &mut [f32], input: Rows, planes: usize) {
    let out: &mut [Piece] = cast_slice_mut(out);
    let rows = planes * input.count;
    for row in 0..input.count {
        let values = input.get(row).as_chunks::<DEPTH>().0;
        for (first, values) in (0..).step_by(LANES).zip(values.chunks(LANES)) {
            // In a loop of their own, these long chains overlap.
            let mut largest = [1.0; LANES];
            largest.iter_mut().zip(values).for_each(|(largest, values)| *largest = largest_size(values));
            let per_step = vector(|block| LARGEST_BYTE / largest[block]);
            for (block, values) in values.iter().enumerate().take(LANES) {
                input.prefetch(row + 1, (first + block) * DEPTH..(first + block + 1) * DEPTH);
                let at = (first + block) * rows + row * planes;
                let coarse = Piece::new(values, largest[block], per_step[block]);
                out[at] = coarse;
                if planes == 2 {
                    let lost = coarse.lost_of(values);
                    let largest = largest_size(&lost);
                    out[at + 1] = Piece::new(&lost, largest, LARGEST_BYTE / largest);
                }
            }
        }
    }
}

/// Magnitudes are compared by their bits, so that NaN counts as the largest and reaches the result.
#[inline(always)]
fn largest_size(values: &[f32; DEPTH]) -> f32 {
    keep_turns_apart();
    f32::from_bits(values.iter().fold(1e-30f32.to_bits(), |all, value| all.max(value.abs().to_bits())))
}

/// In 16-bit parts of whole words, which is far quicker than the compiler's way, a byte at a time.
#[inline(always)]
fn sum_of_bytes(bytes: [i8; DEPTH]) -> i32 {
    const EVEN_BYTES: u64 = 0x00FF_00FF_00FF_00FF;
    let unsigned = bytemuck::cast::<_, [u64; DEPTH / 8]>(bytes).map(|word| word ^ 0x8080_8080_8080_8080);
    let parts: u64 = unsigned.into_iter().map(|word| (word & EVEN_BYTES) + (word >> 8 & EVEN_BYTES)).sum();
    (parts.wrapping_mul(0x0001_0001_0001_0001) >> 48) as i32 - 128 * DEPTH as i32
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
    fn new(values: &[f32; DEPTH], largest: f32, per_step: f32) -> Self {
        let mut bytes = [0i8; DEPTH];
        for (byte, value) in bytes.iter_mut().zip(*values) {
            *byte = (value * per_step + ROUNDER).to_bits() as i8;
        }
        let sum = sum_of_bytes(std::hint::black_box(bytes));
        let scale = largest * (1.0 / LARGEST_BYTE);
        Self { words: bytemuck::cast(bytes), scale, sum: sum as f32, unbias: -ZERO_BIAS * sum }
    }
}
