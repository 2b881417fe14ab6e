//! From [`Codes`] to the INT4 strips that `cuda/strips.cuh` describes.

use std::array::from_fn;

use bytemuck::cast_slice_mut;
use candle_core::DType;
use half::{bf16, f16};

use super::memory::LINE_BYTES;
use crate::{Codes, Format};

/// The outputs of a strip, and the inputs of a unit.
pub const STRIP: usize = 32;
pub const UNIT: usize = Format::ALIGNMENT;

#[derive(Clone, Copy)]
pub struct Packing {
    pub group: usize,
    pub zero_points: bool,
    pub inputs: usize,
    pub dtype: DType,
}

impl Packing {
    pub fn record_bytes(self) -> usize {
        2 * STRIP + usize::from(self.zero_points) * STRIP / 2
    }

    pub fn strip_bytes(self) -> usize {
        (self.codes_bytes() + self.groups() * self.record_bytes()).next_multiple_of(LINE_BYTES)
    }

    fn codes_bytes(self) -> usize {
        self.inputs * STRIP / 2
    }

    fn groups(self) -> usize {
        self.inputs.div_ceil(self.group)
    }

    /// Rows that start a strip. The last strip is filled up with weights of 0.
    pub fn pack(self, mut source: Codes) -> Vec<u32> {
        let rows = (source.codes.len() / self.inputs).next_multiple_of(STRIP);
        let groups = self.groups();
        source.codes.resize(rows * self.inputs, 0);
        source.scales.resize(rows * groups, 0.0);
        source.zeros.resize(rows * groups, 0);
        let mut words = vec![0; rows / STRIP * self.strip_bytes() / 4];
        for (strip, out) in words.chunks_exact_mut(self.strip_bytes() / 4).enumerate() {
            let (units, records) = out.split_at_mut(self.codes_bytes() / 4);
            let codes = &source.codes[strip * STRIP * self.inputs..];
            for (unit, out) in units.chunks_exact_mut(units.len() / (self.inputs / UNIT)).enumerate() {
                let rows: [&[u8]; STRIP] = from_fn(|row| &codes[row * self.inputs + unit * UNIT..][..UNIT]);
                pack_unit(out, &rows);
            }
            for (group, out) in records.chunks_exact_mut(self.record_bytes() / 4).take(groups).enumerate() {
                let at = |row: usize| (strip * STRIP + row) * groups + group;
                self.pack_record(out, from_fn(|row| source.scales[at(row)]), from_fn(|row| source.zeros[at(row)]));
            }
        }
        words
    }

    fn pack_record(self, out: &mut [u32], scales: [f32; STRIP], zeros: [u8; STRIP]) {
        let (elements, nibbles) = out.split_at_mut(STRIP / 2);
        cast_slice_mut(elements).copy_from_slice(&scales.map(|scale| match self.dtype {
            DType::F16 => f16::from_f32(scale).to_bits(),
            _ => bf16::from_f32(scale).to_bits(),
        }));
        for (word, &zeros) in nibbles.iter_mut().zip(zeros.as_chunks().0) {
            *word = from_nibbles(zeros);
        }
    }
}

fn from_nibbles(nibbles: [u8; 8]) -> u32 {
    nibbles.iter().rev().fold(0, |word, &nibble| word << 4 | u32::from(nibble & 15))
}

/// What a lane holds of one row in one half of a unit: two neighbours, and the two that are 8 further on.
fn lane_codes(rows: &[&[u8]; STRIP], lane: usize, row: usize, half: usize) -> [u8; 4] {
    let codes = &rows[lane / 4 * 4 + row][16 * half + lane % 4 * 2..];
    [codes[0], codes[1], codes[8], codes[9]]
}

/// `[lane][tile][half]`
fn pack_unit(out: &mut [u32], rows: &[&[u8]; STRIP]) {
    for (index, word) in out.iter_mut().enumerate() {
        let [upper, lower] = [0, 1].map(|row| lane_codes(rows, index / 4, index / 2 % 2 * 2 + row, index % 2));
        *word = from_nibbles([upper[0], lower[0], upper[2], lower[2], upper[1], lower[1], upper[3], lower[3]]);
    }
}
