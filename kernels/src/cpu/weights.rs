//! The layout of a weight matrix: `[strip][inputs / 16][panel]` tiles, zero-padded to whole strips.
//! A panel has 16 outputs. Those of a strip take turns, so that a matmul reads one stream from front to back.

use std::sync::OnceLock;

use candle_core::Result;

use super::Cpu;
use super::memory::read;
use super::product::{STRIP, STRIP_WIDTH};
use super::tile::{Element, LANES, TILE};
use crate::MatrixSource;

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

    pub fn len(self) -> usize {
        self.strips() * self.strip_len()
    }
}

pub fn pack<W: Element>(cpu: &Cpu, out: &mut [W], source: &dyn MatrixSource) -> Result<()> {
    let shape = Packed::new(source.shape());
    let failure = OnceLock::new();
    cpu.pool.for_rows(out, shape.strip_len(), |strip, out| {
        if let Err(error) = pack_strip(out, source, shape, strip) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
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

pub fn unpack_row<W: Element>(out: &mut [f32], packed: &[W], shape: Packed, row: usize) {
    let (strip, panel) = (&packed[row / STRIP_WIDTH * shape.strip_len()..], row % STRIP_WIDTH / LANES);
    for (input, out) in out.iter_mut().enumerate() {
        *out = strip[Packed::tile_start(input / LANES, panel) + W::place(input % LANES, row % LANES)].widen();
    }
}
