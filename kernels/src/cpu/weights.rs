//! The layout of a weight matrix: `[strip][inputs / 16][panel]` tiles, zero-padded to whole strips.
//! A panel has 16 outputs. Those of a strip take turns, so that a matmul reads one stream from front to back.
//! In bf16, each strip is usually stored [squeezed](super::squeeze).

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result};
use half::bf16;

use super::memory::{Scratch, read};
use super::prefetch::Prefetch;
use super::product::{STRIP, STRIP_WIDTH};
use super::squeeze::{self, Key, squeezed_len};
use super::tile::{Element, LANES, TILE};
use super::{Cpu, Isa};
use crate::MatrixSource;
use crate::kernels::pieces;

/// A single pass is bound by memory, and is quickest when it prefetches just ahead of its own reads.
const PREFETCH_BYTES: usize = 8192;
/// For a single pass, a squeezed strip is restored this many depths at a time, which stay in L1.
const RESTORED_DEPTHS: usize = 4;

thread_local! {
    /// Tiles at their full width.
    static RESTORED: RefCell<Scratch> = RefCell::default();
}

#[derive(Clone, Copy, Debug)]
pub struct Packed {
    pub outputs: usize,
    pub inputs: usize,
}

impl Packed {
    pub fn new((outputs, inputs): (usize, usize)) -> Self {
        Self { outputs, inputs }
    }

    /// Tiles in a panel.
    pub fn depth(self) -> usize {
        self.inputs.div_ceil(LANES)
    }

    pub fn strip_len(self) -> usize {
        self.depth() * STRIP * TILE
    }

    /// Where a tile starts within its strip.
    pub fn tile_start(depth: usize, panel: usize) -> usize {
        (depth * STRIP + panel) * TILE
    }

    pub fn strips(self) -> usize {
        self.outputs.div_ceil(STRIP_WIDTH)
    }

    pub fn stored_strip_len(self, squeezed: bool) -> usize {
        if squeezed { squeezed_len(self.strip_len()) } else { self.strip_len() }
    }
}

/// A matrix's values as they are stored.
pub struct Weights<'a, W> {
    pub values: &'a [W],
    pub keys: Option<&'a [Key]>,
    pub shape: Packed,
}

impl<W: Element> Weights<'_, W> {
    /// Calls `work` with a strip's tiles for each range of depths in turn, and with what to prefetch while `rows`
    /// are multiplied by them in that many `passes`. For several passes there is one range.
    pub fn read_strip(
        &self,
        isa: Isa,
        index: usize,
        (rows, passes): (usize, usize),
        mut work: impl FnMut(Range<usize>, &[W], Prefetch),
    ) {
        let (len, depth) = (self.shape.stored_strip_len(self.keys.is_some()), self.shape.depth());
        let (stored, ahead) =
            (&self.values[index * len..][..len], if passes == 1 { PREFETCH_BYTES / size_of::<W>() } else { len });
        let Some(keys) = self.keys else { return work(0..depth, stored, Prefetch::of(stored, ahead..ahead + len)) };
        keys.get(index + 1).into_iter().for_each(Key::prefetch);
        let restoring_thirds = match (passes, rows) {
            (1, ..=5) => 2,
            (1, 6..=8) => 1,
            _ => 0,
        };
        RESTORED.with_borrow_mut(|scratch| {
            for depths in pieces(depth, if passes == 1 { RESTORED_DEPTHS } else { depth }) {
                let [start, end] = [depths.start, depths.end].map(|depth| Packed::tile_start(depth, 0));
                // Memory has to stay busy while tiles are restored and while they are multiplied, so each
                // prefetches by its share of the time.
                let (from, to) = (ahead + squeezed_len(start), ahead + squeezed_len(end));
                let middle = from + (to - from) * restoring_thirds / 3;
                let tiles: &mut [u16] = bytemuck::cast_slice_mut(scratch.take((end - start) / 2));
                isa.vectorize(
                    #[inline(always)]
                    || {
                        squeeze::restore(
                            tiles,
                            bytemuck::cast_slice(stored),
                            &keys[index],
                            start,
                            Prefetch::of(stored, from..middle),
                        )
                    },
                );
                work(depths, bytemuck::cast_slice(tiles), Prefetch::of(stored, middle..to));
            }
        });
    }

    pub fn unpack_row(&self, isa: Isa, out: &mut [f32], row: usize) {
        self.read_strip(isa, row / STRIP_WIDTH, (1, 1), |depths, tiles, _| {
            for (input, out) in out[depths.start * LANES..].iter_mut().take(depths.len() * LANES).enumerate() {
                let tile = Packed::tile_start(input / LANES, row % STRIP_WIDTH / LANES);
                *out = tiles[tile + W::place(input % LANES, row % LANES)].widen();
            }
        });
    }
}

/// Judges a matrix by its middle strip. Without SIMD, restoring would cost more than it saves.
pub fn can_squeeze(isa: Isa, dtype: DType, source: &dyn MatrixSource) -> Result<bool> {
    if dtype != DType::BF16 || isa == Isa::Portable {
        return Ok(false);
    }
    let shape = Packed::new(source.shape());
    let mut sample = vec![bf16::ZERO; shape.strip_len()];
    pack_strip(&mut sample, source, shape, shape.strips() / 2)?;
    Ok(squeeze::is_worthwhile(bytemuck::cast_slice(&sample)))
}

/// Returns the keys of a squeezed matrix.
pub fn pack<W: Element>(
    cpu: &Cpu,
    out: &mut [W],
    source: &dyn MatrixSource,
    squeezed: bool,
) -> Result<Option<Arc<[Key]>>> {
    let (isa, shape) = (cpu.isa, Packed::new(source.shape()));
    let results: Vec<OnceLock<Result<Option<Key>>>> = (0..shape.strips()).map(|_| OnceLock::new()).collect();
    cpu.pool.for_rows(out, shape.stored_strip_len(squeezed), |strip, out| {
        results[strip].get_or_init(|| {
            if !squeezed {
                return pack_strip(out, source, shape, strip).map(|()| None);
            }
            let mut whole = vec![W::zeroed(); shape.strip_len()];
            pack_strip(&mut whole, source, shape, strip)?;
            Ok(Some(isa.vectorize(
                #[inline(always)]
                || squeeze::squeeze(bytemuck::cast_slice_mut(out), bytemuck::cast_slice(&whole)),
            )))
        });
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn pack_strip<W: Element>(out: &mut [W], source: &dyn MatrixSource, shape: Packed, strip: usize) -> Result<()> {
    let rows = source.read(strip * STRIP_WIDTH..shape.outputs.min((strip + 1) * STRIP_WIDTH))?.to_dtype(W::DTYPE)?;
    let rows = read::<W>(&rows, &[rows.dim(0)?, shape.inputs])?;
    for (panel, rows) in rows.chunks(LANES * shape.inputs).enumerate() {
        for depth in 0..shape.depth() {
            let tile = &mut out[Packed::tile_start(depth, panel)..][..TILE];
            for (output, row) in (0..LANES).zip(rows.chunks_exact(shape.inputs)) {
                let mut put = |factors: &[W]| {
                    factors.iter().enumerate().for_each(|(input, &factor)| tile[W::place(input, output)] = factor)
                };
                // A length that is known at compile time unrolls the copy.
                match row[depth * LANES..].first_chunk::<LANES>() {
                    Some(whole) => put(whole),
                    None => put(&row[depth * LANES..]),
                }
            }
        }
    }
    Ok(())
}
