//! FP8 weights. For each group of inputs, a strip has its outputs' scales and then its [tiles](super::tiled).
//!
//! Subnormal codes are rounded at load to 0 or the smallest normal one, which moves a weight by at most 1/57,344 of
//! its group's range.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;

use super::tiled::{self, Input, Part};
use super::{Columns, PREFETCH_BYTES, Shape};
use crate::Codes;
use crate::cpu::Cpu;
use crate::cpu::memory::THREAD_SCRATCH;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Element, F32x16, LANES, NormalFp8};
use crate::kernels::pieces;

/// Stored scales have this in them, which takes a kernel's sums to their true size.
const SUM_UNIT: f32 = NormalFp8::UNIT / NormalFp8::INPUT_SCALE;
const SCALES_BYTES: usize = STRIP * size_of::<F32x16>();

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
        let normal: Vec<NormalFp8> = source.codes.iter().copied().map(NormalFp8::new).collect();
        let mut source_scales = source.scales.iter();
        for (output, row) in normal.chunks_exact(self.shape.inputs).enumerate() {
            for ((inputs, bytes), scale) in self.groups().zip(&mut source_scales) {
                let (scales, tiles) = strip[bytes].split_at_mut(SCALES_BYTES);
                cast_slice_mut(scales)[output] = scale * SUM_UNIT;
                tiled::put_row(cast_slice_mut(tiles), output, &row[inputs]);
            }
        }
    }

    pub fn unpack_row(self, out: &mut [f32], matrix: &[u8], row: usize) {
        let strip = &matrix[row / STRIP_WIDTH * self.strip_bytes()..];
        let output = row % STRIP_WIDTH;
        for (inputs, bytes) in self.groups() {
            let (scales, tiles) = strip[bytes].split_at(SCALES_BYTES);
            let scale = cast_slice::<_, f32>(scales)[output];
            for (input, out) in out[inputs].iter_mut().enumerate() {
                let code = cast_slice::<_, NormalFp8>(tiles)[tiled::place::<NormalFp8>(input, output)];
                *out = code.widen() * NormalFp8::INPUT_SCALE * scale;
            }
        }
    }

    pub fn multiply(self, cpu: &Cpu, out: &Columns, input: &[f32], matrix: &[u8]) {
        let isa = cpu.isa;
        let mut scratch = cpu.scratch.borrow_mut();
        let len = self.strip_bytes();
        let direct = Multiplier::<NormalFp8>::new(isa);
        let widened = Multiplier::<bf16>::new(isa);
        let input = Input::new(cpu, &mut scratch, direct, input, self.shape.inputs);
        let is_one_pass = input.groups.len() == 1;
        let ahead = if is_one_pass { PREFETCH_BYTES } else { len };
        let multiply_strip = |index: usize, room: &mut [u16]| {
            let strip = &matrix[index * len..][..len];
            isa.vectorize(
                #[inline(always)]
                || {
                    let [mut sums, mut totals] = [[[0.0; LANES]; STRIP * MAX_ROWS]; 2];
                    for (pass, rows) in input.groups.iter().enumerate() {
                        let totals = &mut totals[..STRIP * rows.len()];
                        totals.fill([0.0; LANES]);
                        for (inputs, bytes) in self.groups() {
                            let prefetch = Prefetch::of(strip, ahead + bytes.start..ahead + bytes.end);
                            let (scales, codes) = strip[bytes].split_at(SCALES_BYTES);
                            let depths = inputs.start / LANES..inputs.end / LANES;
                            let resumes = false;
                            if is_one_pass {
                                input.multiply(
                                    &direct,
                                    &mut sums,
                                    pass,
                                    &Part { tiles: cast_slice(codes), depths, prefetch, resumes },
                                );
                            } else {
                                let tiles = &mut room[inputs.start * STRIP_WIDTH..inputs.end * STRIP_WIDTH];
                                if pass == 0 {
                                    widen(tiles, cast_slice(codes));
                                }
                                input.multiply(
                                    &widened,
                                    &mut sums,
                                    pass,
                                    &Part { tiles: cast_slice(tiles), depths, prefetch, resumes },
                                );
                            }
                            add_scaled(totals, &sums, cast_slice(scales));
                        }
                        // SAFETY: each strip has one task.
                        unsafe { out.store(index, rows.clone(), totals) };
                    }
                },
            );
        };
        cpu.pool.run(self.shape.strips(), |index| {
            let room_len = self.shape.inputs * STRIP_WIDTH / 2;
            THREAD_SCRATCH.with_borrow_mut(|scratch| multiply_strip(index, cast_slice_mut(scratch.take(room_len))));
        });
    }
}

/// To bf16 tiles with the values that a single pass reads from the codes, so that several passes share the work.
#[inline(always)]
fn widen(out: &mut [u16], codes: &[[i16; 2 * LANES]]) {
    for (out, &codes) in cast_slice_mut::<_, [[u16; 2 * LANES]; 2]>(out).iter_mut().zip(codes) {
        let mut lines = [[0; 2 * LANES]; 2];
        for (lane, both) in codes.into_iter().enumerate() {
            lines[0][lane] = (both << 8 >> 4) as u16 & NormalFp8::MASK;
            lines[1][lane] = (both >> 4) as u16 & NormalFp8::MASK;
        }
        *out = lines;
    }
}

/// `totals` and `sums` are `[panel][row]`.
#[inline(always)]
fn add_scaled(totals: &mut [F32x16], sums: &[F32x16], scales: &[F32x16]) {
    let rows = totals.len() / STRIP;
    for ((totals, sums), scales) in totals.chunks_exact_mut(rows).zip(sums.chunks_exact(rows)).zip(scales) {
        for (totals, sums) in totals.iter_mut().zip(sums) {
            let before = *totals;
            let sums = *sums;
            let scales = *scales;
            *totals = std::array::from_fn(|lane| before[lane] + sums[lane] * scales[lane]);
        }
    }
}
