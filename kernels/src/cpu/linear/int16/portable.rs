use super::{DEPTH, DOUBLED, LINE_BYTES, Piece, Strip, codes_per_word, shift_of};
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::{F32x16, LANES};
use crate::fp4_scales::decode_scale;

pub fn kernel<const IS_FP4: bool>(sums: &mut [F32x16], input: &[Piece], strip: &mut Strip) {
    let rows = sums.len() / STRIP;
    let per_word = codes_per_word(IS_FP4);
    strip.for_steps::<IS_FP4>(input, rows, |header, step, pieces| {
        for output in 0..STRIP_WIDTH {
            let weights: [i16; DEPTH] = std::array::from_fn(|input| {
                let shift = shift_of(input % per_word);
                let byte = step[input / per_word * LINE_BYTES + 4 * output + shift / 8];
                match IS_FP4 {
                    true => i16::from(DOUBLED[usize::from(byte >> (shift % 8) & 15)]) << 8,
                    false => i16::from(byte) - i16::from(header[2 * STRIP_WIDTH + output]),
                }
            });
            let scale = match IS_FP4 {
                true => decode_scale(header[output]),
                false => f32::from(u16::from_le_bytes([header[2 * output], header[2 * output + 1]])),
            };
            for (sums, piece) in sums[output / LANES * rows..].iter_mut().zip(pieces) {
                let values: [i16; DEPTH] = bytemuck::cast(piece.pairs);
                let dot: i32 =
                    weights.iter().zip(values).map(|(&weight, value)| i32::from(weight) * i32::from(value)).sum();
                sums[output % LANES] += dot as f32 * (scale * piece.scale);
            }
        }
    });
}
