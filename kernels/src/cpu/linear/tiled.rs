//! What matmuls by tiles share. A strip is `[inputs / 16][panel]` tiles: the panels take turns, so that it is read as
//! one stream from front to back.

use super::layout::Rows;
use crate::cpu::product::{Multiplier, Panels, STRIP};
use crate::cpu::tile::{Element, LANES, TILE};

/// Where a tile starts within its strip.
pub const fn tile_start(depth: usize, panel: usize) -> usize {
    (depth * STRIP + panel) * TILE
}

/// Where the factor from `input` to `output` lies in a strip.
#[inline(always)]
pub fn place<W: Element>(input: usize, output: usize) -> usize {
    tile_start(input / LANES, output / LANES) + W::place(input % LANES, output % LANES)
}

/// Stores the weights of one of a strip's outputs.
#[inline(always)]
pub fn put_row<W: Element>(strip: &mut [W], output: usize, weights: &[W]) {
    for (depth, weights) in weights.chunks(LANES).enumerate() {
        let tile = &mut strip[tile_start(depth, output / LANES)..][..TILE];
        let mut put = |weights: &[W]| {
            weights.iter().enumerate().for_each(|(input, &weight)| tile[W::place(input, output % LANES)] = weight)
        };
        // A length that is known at compile time unrolls the copy.
        match weights.first_chunk::<LANES>() {
            Some(whole) => put(whole),
            None => put(weights),
        }
    }
}

/// Makes the multiplier's input of one pass's rows.
#[inline(always)]
pub fn pack_input<W: Element>(multiplier: &Multiplier<W>, out: &mut [f32], rows: Rows) {
    for row in 0..rows.count {
        multiplier.put_row(out, row, rows.count, rows.get(row));
    }
}

/// The panels of a strip, or of its first depths.
#[inline(always)]
pub fn panels<'a, W>(tiles: &'a [W], depths: &'a [usize]) -> Panels<'a, W> {
    const STARTS: [usize; STRIP] = [tile_start(0, 0), tile_start(0, 1)];
    Panels { values: tiles, starts: &STARTS, depths: &depths[..tiles.len() / tile_start(1, 0)] }
}
