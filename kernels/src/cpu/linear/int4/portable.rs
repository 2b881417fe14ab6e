use super::{Block, DEPTH, Header, Piece, Simd};
use crate::cpu::tile::{F32x16, LANES};

pub struct Portable;

impl Simd for Portable {
    #[inline(always)]
    unsafe fn add_block(sums: &mut [F32x16], rows: &[Piece], header: &Header, block: &Block) {
        for (output, &word) in header.iter().enumerate() {
            let codes: [u8; DEPTH] =
                std::array::from_fn(|input| block[input / 8][output][input % 4] >> (input / 4 % 2 * 4) & 15);
            let multiple = f32::from(word >> 4);
            let zero = f32::from(word & 15);
            for (sums, row) in sums[output / LANES * rows.len()..].iter_mut().zip(rows) {
                let bytes: [i8; DEPTH] = bytemuck::cast(row.words);
                let dot: i32 = codes.iter().zip(bytes).map(|(&code, byte)| i32::from(code) * i32::from(byte)).sum();
                sums[output % LANES] += (dot as f32 - zero * row.sum) * (multiple * row.scale);
            }
        }
    }
}
