//! Weights in bf16, f16 or f32: [tiles](super::tiled), zero-padded to whole strips. In bf16, a strip is usually stored
//! [compressed](super::compression).

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{DType, Result, Tensor};
use half::bf16;

use super::compression::{self, SideInfo, compressed_len};
use super::tiled::{self, Input, Part, tile_start};
use super::{Columns, PREFETCH_BYTES, Shape};
use crate::MatrixSource;
use crate::cpu::memory::{Plain, THREAD_SCRATCH, read};
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Element, LANES};
use crate::cpu::{Cpu, Isa};
use crate::kernels::pieces;

/// For a single pass, a compressed strip is decompressed this many depths at a time, which stay in L1.
const DECOMPRESSED_DEPTHS: usize = 4;

pub struct Weights<'a, W> {
    pub values: &'a [W],
    pub side_info: Option<&'a [SideInfo]>,
    pub shape: Shape,
}

pub fn stored_strip_len(shape: Shape, compressed: bool) -> usize {
    let len = tile_start(shape.inputs.div_ceil(LANES), 0);
    if compressed { compressed_len(len) } else { len }
}

impl<W: Element> Weights<'_, W> {
    pub fn multiply(&self, cpu: &Cpu, out: &Columns, input: &[f32]) {
        let isa = cpu.isa;
        let multiplier = Multiplier::<W>::new(cpu.isa);
        let mut scratch = cpu.scratch.borrow_mut();
        let input = Input::new(cpu, &mut scratch, multiplier, input, self.shape.inputs);
        cpu.pool.run(self.shape.strips(), |strip| {
            let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
            self.read_strip(isa, strip, (input.rows(), input.groups.len()), |part| {
                for (pass, rows) in input.groups.iter().enumerate() {
                    input.multiply(&multiplier, &mut sums, pass, part);
                    if part.depths.end * LANES >= self.shape.inputs {
                        isa.vectorize(
                            #[inline(always)]
                            // SAFETY: each strip has one task.
                            || unsafe { out.store(strip, rows.clone(), &sums) },
                        );
                    }
                }
            });
        });
    }

    pub fn unpack_row(&self, isa: Isa, out: &mut [f32], row: usize) {
        self.read_strip(isa, row / STRIP_WIDTH, (1, 1), |Part { tiles, depths, .. }| {
            for (input, out) in out[depths.start * LANES..].iter_mut().take(depths.len() * LANES).enumerate() {
                *out = tiles[tiled::place::<W>(input, row % STRIP_WIDTH)].widen();
            }
        });
    }

    /// Calls `work` with each part of a strip in turn, for `rows` to be multiplied by it in that many `passes`.
    /// For several passes there is one part.
    fn read_strip(&self, isa: Isa, index: usize, (rows, passes): (usize, usize), mut work: impl FnMut(&Part<W>)) {
        let len = stored_strip_len(self.shape, self.side_info.is_some());
        let depth = self.shape.inputs.div_ceil(LANES);
        let stored = &self.values[index * len..][..len];
        let ahead = if passes == 1 { PREFETCH_BYTES / size_of::<W>() } else { len };
        let Some(side_info) = self.side_info else {
            let prefetch = Prefetch::of(stored, ahead..ahead + len);
            return work(&Part { tiles: stored, depths: 0..depth, prefetch, resumes: false });
        };
        side_info.get(index + 1).into_iter().for_each(SideInfo::prefetch);
        // Memory has to stay busy while tiles are decompressed and while they are multiplied, so each prefetches by its
        // share of the time.
        let decompressing_thirds = match (passes, rows) {
            (1, ..=5) => 2,
            (1, 6..=8) => 1,
            _ => 0,
        };
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            for depths in pieces(depth, if passes == 1 { DECOMPRESSED_DEPTHS } else { depth }) {
                let [start, end] = [depths.start, depths.end].map(|depth| tile_start(depth, 0));
                let upcoming = Prefetch::of(stored, ahead + compressed_len(start)..ahead + compressed_len(end));
                let (meanwhile, prefetch) = upcoming.split(decompressing_thirds, 3);
                let tiles: &mut [u16] = cast_slice_mut(scratch.take((end - start) / 2));
                isa.vectorize(
                    #[inline(always)]
                    || compression::decompress(tiles, cast_slice(stored), &side_info[index], start, meanwhile),
                );
                work(&Part { tiles: cast_slice(tiles), depths, prefetch, resumes: start > 0 });
            }
        });
    }
}

/// Judges a matrix by its middle strip. Without SIMD, decompressing would cost more than it saves.
pub fn can_compress(isa: Isa, dtype: DType, source: &dyn MatrixSource, shape: Shape) -> Result<bool> {
    if dtype != DType::BF16 || isa == Isa::Portable {
        return Ok(false);
    }
    let mut sample = vec![bf16::ZERO; stored_strip_len(shape, false)];
    pack(isa, &mut sample, &source.read(shape.rows_of(shape.strips() / 2))?, shape, false)?;
    Ok(compression::is_worthwhile(cast_slice(&sample)))
}

/// Fills a strip from its `rows`. Returns its side information if it is `compressed`.
pub fn pack<W: Element + Plain>(
    isa: Isa,
    out: &mut [W],
    rows: &Tensor,
    shape: Shape,
    compressed: bool,
) -> Result<Option<SideInfo>> {
    if compressed {
        let mut whole = vec![W::zeroed(); stored_strip_len(shape, false)];
        pack(isa, &mut whole, rows, shape, false)?;
        return Ok(Some(isa.vectorize(
            #[inline(always)]
            || compression::compress(cast_slice_mut(out), cast_slice(&whole)),
        )));
    }
    let rows = rows.to_dtype(W::DTYPE)?;
    for (output, row) in read::<W>(&rows, &[rows.dim(0)?, shape.inputs])?.chunks_exact(shape.inputs).enumerate() {
        tiled::put_row(out, output, row);
    }
    Ok(None)
}
