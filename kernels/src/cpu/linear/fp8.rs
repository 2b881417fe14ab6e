//! FP8 weights. For each group of inputs, a strip has its outputs' scales and then its [tiles](super::tiled).
//!
//! A single pass widens the codes as it multiplies. Otherwise they are restored to bf16 first, which gives the same
//! bits. To make that cheap, subnormal codes are rounded at load to 0 or the smallest normal one, which moves a weight
//! by at most 1/57,344 of its group's range.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;

use super::tiled::{self, Input, Part, RESTORED_DEPTHS, tile_start};
use super::{Columns, PREFETCH_BYTES, Shape};
use crate::Codes;
use crate::cpu::memory::THREAD_SCRATCH;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Element, Fp8, LANES, Lanes};
use crate::cpu::{Cpu, Isa};
use crate::kernels::pieces;

const SCALES_BYTES: usize = STRIP * size_of::<Lanes>();

#[derive(Clone, Copy)]
pub struct Layout {
    pub shape: Shape,
    pub group: usize,
}

impl Layout {
    pub fn strip_bytes(self) -> usize {
        self.shape.inputs * STRIP_WIDTH + self.shape.inputs.div_ceil(self.group) * SCALES_BYTES
    }

    /// Each group's inputs, and its bytes within a strip.
    fn groups(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        pieces(self.shape.inputs, self.group).enumerate().map(|(group, inputs)| {
            let start = inputs.start * STRIP_WIDTH + group * SCALES_BYTES;
            (inputs.clone(), start..start + SCALES_BYTES + inputs.len() * STRIP_WIDTH)
        })
    }

    pub fn pack(self, strip: &mut [u8], source: &Codes) {
        let normal: Vec<Fp8> = source.codes.iter().map(|&code| Fp8(without_subnormal(code))).collect();
        let mut source_scales = source.scales.iter();
        for (output, row) in normal.chunks_exact(self.shape.inputs).enumerate() {
            for ((inputs, bytes), scale) in self.groups().zip(&mut source_scales) {
                let (scales, tiles) = strip[bytes].split_at_mut(SCALES_BYTES);
                cast_slice_mut(scales)[output] = scale * Fp8::UNIT;
                tiled::put_row(cast_slice_mut(tiles), output, &row[inputs]);
            }
        }
    }

    pub fn unpack_row(self, out: &mut [f32], matrix: &[u8], row: usize) {
        let (strip, output) = (&matrix[row / STRIP_WIDTH * self.strip_bytes()..], row % STRIP_WIDTH);
        for (inputs, bytes) in self.groups() {
            let (scales, tiles) = strip[bytes].split_at(SCALES_BYTES);
            let scale = cast_slice::<_, f32>(scales)[output];
            for (input, out) in out[inputs].iter_mut().enumerate() {
                *out = Fp8(tiles[tiled::place::<Fp8>(input, output)]).widen() * scale;
            }
        }
    }

    pub fn multiply(self, cpu: &Cpu, out: &Columns, input: &[f32], matrix: &[u8]) {
        let (isa, restored, mut scratch) = (cpu.isa, Multiplier::<bf16>::new(cpu.isa), cpu.scratch.borrow_mut());
        let input = Input::new(cpu, &mut scratch, restored, input, self.shape.inputs);
        let widens = input.groups.len() == 1 && !restored.rounds_input() && isa != Isa::Portable;
        let job = Job { layout: self, input, restored, widening: widens.then(|| Multiplier::new(isa)) };
        cpu.pool.run(self.shape.strips(), |strip| {
            THREAD_SCRATCH.with_borrow_mut(|scratch| {
                let totals_len = job.input.rows() * STRIP_WIDTH;
                let tiles_len = self.group.min(self.shape.inputs) * STRIP_WIDTH / 2;
                let (totals, tiles) = scratch.take(totals_len + tiles_len).split_at_mut(totals_len);
                let (totals, bytes) = (totals.as_chunks_mut().0, &matrix[strip * self.strip_bytes()..]);
                isa.vectorize(
                    #[inline(always)]
                    || {
                        job.multiply_strip(totals, cast_slice_mut(tiles), bytes);
                        for rows in &job.input.groups {
                            // SAFETY: each strip has one task.
                            unsafe { out.store(strip, rows.clone(), &totals[STRIP * rows.start..]) };
                        }
                    },
                );
            });
        });
    }
}

struct Job<'a> {
    layout: Layout,
    input: Input<'a>,
    restored: Multiplier<bf16>,
    widening: Option<Multiplier<Fp8>>,
}

impl Job<'_> {
    /// `totals` is `[pass][panel][row]`, and `room` takes restored tiles.
    #[inline(always)]
    fn multiply_strip(&self, totals: &mut [Lanes], room: &mut [u16], strip: &[u8]) {
        let passes = self.input.groups.len();
        let ahead = if passes == 1 { PREFETCH_BYTES } else { self.layout.strip_bytes() };
        let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
        totals.fill([0.0; LANES]);
        for (inputs, bytes) in self.layout.groups() {
            let (scales, codes) = strip[bytes].split_at(SCALES_BYTES);
            Prefetch::of(scales, ahead..ahead + SCALES_BYTES).over(1).advance();
            let (first, depth) = (inputs.start / LANES, inputs.len() / LANES);
            for own in pieces(depth, if passes == 1 && self.widening.is_none() { RESTORED_DEPTHS } else { depth }) {
                let codes = &codes[tile_start(own.start, 0)..tile_start(own.end, 0)];
                let prefetch = Prefetch::of(codes, ahead..ahead + codes.len());
                let (depths, resumes) = (first + own.start..first + own.end, own.start > 0);
                if let Some(widening) = &self.widening {
                    self.input.multiply(
                        widening,
                        &mut sums,
                        0,
                        &Part { tiles: cast_slice(codes), depths, prefetch, resumes },
                    );
                    self.add_scaled(totals, 0, &sums, cast_slice(scales));
                    continue;
                }
                let (meanwhile, prefetch) = tiled::share_prefetch(prefetch, self.input.rows(), passes);
                restore(&mut room[..codes.len()], codes, meanwhile);
                let part = Part { tiles: cast_slice(room), depths, prefetch, resumes };
                for pass in 0..passes {
                    self.input.multiply(&self.restored, &mut sums, pass, &part);
                    if own.end == depth {
                        self.add_scaled(totals, pass, &sums, cast_slice(scales));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_scaled(&self, totals: &mut [Lanes], pass: usize, sums: &[Lanes], scales: &[Lanes]) {
        let rows = &self.input.groups[pass];
        let panels = totals[STRIP * rows.start..].chunks_exact_mut(rows.len()).zip(sums.chunks_exact(rows.len()));
        for ((totals, sums), scales) in panels.zip(scales) {
            for (totals, sums) in totals.iter_mut().zip(sums) {
                let (before, sums, scales) = (*totals, *sums, *scales);
                *totals = std::array::from_fn(|lane| before[lane] + sums[lane] * scales[lane]);
            }
        }
    }
}

fn without_subnormal(code: u8) -> u8 {
    if code & 0x78 == 0 { (code + 4) & 0x88 } else { code }
}

/// To the bits of what [`Fp8::widen`] gives.
#[inline(always)]
fn restore(out: &mut [u16], codes: &[u8], prefetch: Prefetch) {
    const LINE: usize = 64;
    /// From E4M3's exponent bias to bf16's, less the 8 of [`Fp8::UNIT`].
    const REBIAS: u16 = (127 - 7 - 8) << 7;
    let mut prefetcher = prefetch.over(codes.len() / LINE);
    for (out, codes) in out.as_chunks_mut::<LINE>().0.iter_mut().zip(codes.as_chunks::<LINE>().0) {
        prefetcher.advance();
        let (codes, mut weights) = (*codes, [0; LINE]);
        for lane in 0..LINE {
            let spread = (i16::from(codes[lane] as i8) << 4) as u16 & 0x87F0;
            weights[lane] = if spread & 0x07F0 == 0 { spread } else { spread + REBIAS };
        }
        *out = weights;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::e4m3;

    #[test]
    fn every_code_is_restored_as_it_is_widened_and_only_subnormal_ones_move() {
        let (codes, mut restored) = ((0..=u8::MAX).map(without_subnormal).collect::<Vec<_>>(), [0; 256]);
        restore(&mut restored, &codes, Prefetch::default());
        for (code, (&kept, restored)) in (0..=u8::MAX).zip(codes.iter().zip(restored)) {
            assert_eq!(f32::from(bf16::from_bits(restored)).to_bits(), Fp8(kept).widen().to_bits(), "{code}");
            let moved = (e4m3::decode(kept) - e4m3::decode(code)).abs();
            assert!(moved <= if code & 0x7F < 8 { 1.0 / 128.0 } else { 0.0 }, "{code}");
        }
    }
}
