//! What matmuls by tiles share. A strip is `[inputs / 16][panel]` tiles: the panels take turns, so that it is read as
//! one stream from front to back.

use std::ops::Range;

use crate::cpu::Cpu;
use crate::cpu::memory::Scratch;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{Multiplier, STRIP, Strip};
use crate::cpu::tile::{Element, F32x16, LANES, TILE};

/// Where a tile starts within its strip.
pub fn tile_start(depth: usize, panel: usize) -> usize {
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

/// A matmul's input, in groups of rows that fit in registers.
pub struct Input<'a> {
    pub groups: Vec<Range<usize>>,
    packed: &'a [f32],
    piece_len: usize,
    tile_starts: Vec<usize>,
}

impl<'a> Input<'a> {
    pub fn new<W: Element>(
        cpu: &Cpu,
        scratch: &'a mut Scratch,
        multiplier: Multiplier<W>,
        input: &[f32],
        inputs: usize,
    ) -> Self {
        let isa = cpu.isa;
        let rows = input.len() / inputs;
        let depth = inputs.div_ceil(LANES);
        let groups: Vec<Range<usize>> = multiplier.row_groups(rows).collect();
        let row_len = depth * multiplier.piece_len();
        let packed = scratch.take(rows * row_len);
        let packing = Disjoint::new(packed);
        cpu.pool.run(groups.len(), |group| {
            let group = groups[group].clone();
            // SAFETY: groups do not overlap, and each has one task.
            let packed = unsafe { packing.slice(group.start * row_len..group.end * row_len) };
            let input = &input[group.start * inputs..group.end * inputs];
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, values) in input.chunks_exact(inputs).enumerate() {
                        multiplier.put_row(packed, row, group.len(), values);
                    }
                },
            );
        });
        let tile_starts = (0..depth).map(|depth| tile_start(depth, 0)).collect();
        Self { groups, packed, piece_len: multiplier.piece_len(), tile_starts }
    }

    pub fn rows(&self) -> usize {
        self.groups.last().map_or(0, |group| group.end)
    }

    /// Multiplies the inputs at `part.depths` of group number `pass` by the part's tiles.
    #[inline(always)]
    pub fn multiply<W: Element>(&self, multiplier: &Multiplier<W>, sums: &mut [F32x16], pass: usize, part: &Part<W>) {
        let rows = &self.groups[pass];
        let panels = std::array::from_fn(|panel| tile_start(0, panel));
        let depths = &self.tile_starts[..part.depths.len()];
        let prefetch = part.prefetch.part(pass, self.groups.len());
        let first_piece = rows.start * self.tile_starts.len() + part.depths.start * rows.len();
        let strip = Strip { values: part.tiles, panels, depths, prefetch, upcoming: &[], resumes: part.resumes };
        multiplier.multiply(sums, &self.packed[first_piece * self.piece_len..], rows.len(), &strip);
    }
}

/// Some depths of a strip.
pub struct Part<'a, W> {
    pub tiles: &'a [W],
    pub depths: Range<usize>,
    /// What to prefetch, which all passes over this part share out.
    pub prefetch: Prefetch,
    /// Whether to add to the sums of earlier depths, and not start from 0.
    pub resumes: bool,
}
