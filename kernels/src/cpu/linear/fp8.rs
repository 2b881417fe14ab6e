//! FP8 weights. For each group of inputs, a strip has its outputs' scales and then its [tiles](super::tiled).
//!
//! Subnormal codes are rounded at load to 0 or the smallest normal one, which moves a weight by at most 1/57,344 of
//! its group's range.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::Result;
use half::bf16;

use super::Shape;
use super::layout::{Input, Layout, Rows, Store, Strip};
use super::tiled;
use crate::Codes;
use crate::cpu::Isa;
use crate::cpu::math::vector;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Aligned, Element, F32x16, LANES, NormalFp8};
use crate::kernels::{even_size, pieces};

/// Stored scales have this in them, which takes a kernel's sums to their true size.
const SUM_UNIT: f32 = NormalFp8::UNIT / NormalFp8::INPUT_SCALE;
const SCALES_BYTES: usize = STRIP * size_of::<F32x16>();

#[derive(Clone, Copy)]
pub struct Fp8 {
    isa: Isa,
    shape: Shape,
    group: usize,
    direct: Multiplier<NormalFp8>,
    widened: Multiplier<bf16>,
}

impl Fp8 {
    pub fn new(isa: Isa, shape: Shape, group: usize) -> Self {
        let direct = Multiplier::new(isa);
        Self { isa, shape, group, direct, widened: direct.widened() }
    }

    /// Each group's inputs, and its bytes within a strip.
    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        pieces(self.shape.inputs, self.group).enumerate().map(|(group, inputs)| {
            let start = group * SCALES_BYTES + inputs.start * STRIP_WIDTH;
            (inputs.clone(), start..start + SCALES_BYTES + inputs.len() * STRIP_WIDTH)
        })
    }

    pub fn pack(&self, strip: &mut [u8], source: &Codes) {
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
}

impl Layout for Fp8 {
    fn strip_bytes(&self) -> usize {
        self.shape.inputs * STRIP_WIDTH + self.shape.inputs.div_ceil(self.group) * SCALES_BYTES
    }

    fn pass_rows(&self, rows: usize) -> usize {
        even_size(rows, self.direct.max_rows())
    }

    fn reads_strip_once(&self, rows: usize) -> bool {
        self.direct.reads_strip_once(rows)
    }

    fn packed_len(&self, inputs: usize) -> usize {
        inputs / LANES * self.direct.piece_len()
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        self.isa.vectorize(
            #[inline(always)]
            || tiled::pack_input(&self.direct, out, rows),
        );
    }

    fn room_len(&self) -> usize {
        self.shape.inputs * STRIP_WIDTH / 2
    }

    fn multiply(&self, Strip { bytes: strip, upcoming, room, depths, .. }: Strip, input: Input, store: &mut Store) {
        let room: &mut [bf16] = cast_slice_mut(room);
        // Beside the bf16 dot product, widening in registers costs nothing.
        let is_direct = self.direct.has_bf16_input() || input.rows <= self.direct.most_rows_without_copy();
        let prefetcher = &mut Prefetcher::new(upcoming, input.pass_count() * STRIP * self.shape.inputs / LANES);
        self.isa.vectorize(
            #[inline(always)]
            || {
                let Aligned([sums, totals]) = &mut Aligned([[[0.0; LANES]; STRIP * MAX_ROWS]; 2]);
                for (rows, packed) in input.passes() {
                    for (inputs, bytes) in self.groups() {
                        let (scales, codes) = strip[bytes].split_at(SCALES_BYTES);
                        let codes = cast_slice(codes);
                        let packed = &packed[inputs.start / LANES * rows.len() * self.direct.piece_len()..];
                        if is_direct {
                            self.direct.multiply(sums, packed, rows.len(), &tiled::panels(codes, depths), prefetcher);
                        } else {
                            let tiles = &mut room[inputs.start * STRIP_WIDTH..inputs.end * STRIP_WIDTH];
                            if rows.start == 0 {
                                self.direct.widen(tiles, codes);
                            }
                            self.widened.multiply(sums, packed, rows.len(), &tiled::panels(tiles, depths), prefetcher);
                        }
                        add_scaled(totals, sums, rows.len(), cast_slice(scales), inputs.start == 0);
                    }
                    store(rows, totals);
                }
            },
        );
    }

    fn unpack_row(&self, out: &mut [f32], strip: Strip, output: usize) -> Result<()> {
        for (inputs, bytes) in self.groups() {
            let (scales, tiles) = strip.bytes[bytes].split_at(SCALES_BYTES);
            let scale = cast_slice::<_, f32>(scales)[output];
            for (input, out) in out[inputs].iter_mut().enumerate() {
                let code = cast_slice::<_, NormalFp8>(tiles)[tiled::place::<NormalFp8>(input, output)];
                *out = code.widen() * NormalFp8::INPUT_SCALE * scale;
            }
        }
        Ok(())
    }
}

/// `totals` and `sums` are `[panel][row]`. The first group's totals start from 0.
#[inline(always)]
fn add_scaled(totals: &mut [F32x16], sums: &[F32x16], rows: usize, scales: &[F32x16], is_first: bool) {
    for (panel, &scales) in scales.iter().enumerate() {
        for (totals, &sums) in totals[panel * rows..][..rows].iter_mut().zip(&sums[panel * rows..]) {
            let before = if is_first { [0.0; LANES] } else { *totals };
            *totals = vector(|lane| before[lane] + sums[lane] * scales[lane]);
        }
    }
}
