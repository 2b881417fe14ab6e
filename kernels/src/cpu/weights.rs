//! The layout of a weight matrix: `[outputs / 16][inputs / 16]` tiles, zero-padded to whole strips.
//! One row of tiles is a panel, which a matmul reads from front to back.

use std::sync::OnceLock;

use candle_core::Result;

use super::Cpu;
use super::memory::Borrowed;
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

    pub fn panel_len(self) -> usize {
        self.depth() * TILE
    }

    pub fn strip_len(self) -> usize {
        STRIP * self.panel_len()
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
    let rows = Borrowed::new(&rows);
    for (panel, rows) in out.chunks_exact_mut(shape.panel_len()).zip(rows.values::<W>()?.chunks(LANES * shape.inputs)) {
        for (depth, tile) in panel.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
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
    let panel = &packed[row / LANES * shape.panel_len()..];
    for (input, out) in out.iter_mut().enumerate() {
        *out = panel[input / LANES * TILE + W::place(input % LANES, row % LANES)].widen();
    }
}
