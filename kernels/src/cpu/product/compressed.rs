//! The kernel for [compressed](crate::cpu::compression) weights and few rows. It decompresses in registers, so the
//! memory, the multipliers and the other vector units all work at once. The sums have the bits of the plain kernel's.

use half::bf16;

use super::STRIP;
use super::kernel::{Quarter, Simd, add_quarter, add_tiles, store};
use crate::cpu::compression::{Group, Line, SideInfo, compressed_len, decompress_groups};
use crate::cpu::prefetch::{Prefetcher, lift};
use crate::cpu::tile::{Aligned, F32x16, LANES, TILE};

/// The two groups of each panel's tile at one depth.
type Depth = [[Group; 2]; STRIP];

/// From this many rows on, a strip is usually read from L2. The loads leave the order of their addresses, which throws
/// off the hardware's prefetcher, so the kernel asks for its groups this far ahead.
const ROWS_FOR_LIFTING: usize = 5;
const LIFT_BYTES: usize = 2 * size_of::<Depth>();

pub type Kernel = unsafe fn(&mut [F32x16], &[f32], &[u16], &SideInfo, &mut Prefetcher);

pub(super) trait Decompress: Simd {
    /// Line number `line` of the four in a group.
    unsafe fn line(group: &Group, line: usize, floor: u16) -> Line;
}

#[inline(always)]
pub(super) unsafe fn multiply<S: Decompress, const ROWS: usize, const PANELS: usize>(
    out: &mut [F32x16],
    input: &[f32],
    words: &[u16],
    side_info: &SideInfo,
    shared_prefetcher: &mut Prefetcher,
) {
    const { assert!(size_of::<Depth>() == compressed_len(STRIP * TILE) * size_of::<u16>()) };
    let depths: &[Depth] = bytemuck::cast_slice(words);
    let piece_len = LANES / S::INPUTS_PER_WORD;
    let floor = side_info.floor;
    let mut prefetcher = *shared_prefetcher;
    for (walk, out) in out[..STRIP * ROWS].chunks_exact_mut(PANELS * ROWS).enumerate() {
        let mut patches = &*side_info.patches;
        // SAFETY: the caller vouches for the instruction set; all indexing is checked.
        unsafe {
            let mut sums = [[S::splat(0.0); PANELS]; ROWS];
            for (depth, (groups, input)) in depths.iter().zip(input.chunks_exact(ROWS * piece_len)).enumerate() {
                let is_here = |&(index, _): &(u32, u16)| index as usize / (STRIP * TILE) == depth;
                if patches.first().is_some_and(is_here) {
                    std::hint::cold_path();
                    let mut tiles = Aligned([0; STRIP * TILE]);
                    decompress_groups(&mut tiles.0, groups.as_flattened(), floor);
                    while let Some(&(index, weight)) = patches.first().filter(|patch| is_here(patch)) {
                        tiles.0[index as usize % (STRIP * TILE)] = weight;
                        patches = &patches[1..];
                    }
                    let tiles: &[[Quarter<bf16>; 4]; STRIP] = bytemuck::cast_ref(&tiles.0);
                    let tiles = std::array::from_fn(|panel| &tiles[walk * PANELS + panel]);
                    add_tiles::<S, bf16, ROWS, PANELS>(&mut sums, input, tiles, &mut prefetcher);
                    continue;
                }
                prefetcher.advance(PANELS);
                for half in 0..2 {
                    let groups: [&Group; PANELS] = std::array::from_fn(|panel| &groups[walk * PANELS + panel][half]);
                    if ROWS >= ROWS_FOR_LIFTING {
                        groups.into_iter().for_each(|group| lift(group, LIFT_BYTES));
                    }
                    add_lines::<S, ROWS, PANELS>(&mut sums, input, groups, floor, 2 * half, 0);
                    add_lines::<S, ROWS, PANELS>(&mut sums, input, groups, floor, 2 * half + 1, 2);
                }
            }
            store::<S, ROWS, PANELS>(out, &sums);
        }
    }
    *shared_prefetcher = prefetcher;
}

/// Adds the quarter that is in each group's two lines from `first` on.
#[inline(always)]
unsafe fn add_lines<S: Decompress, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    input: &[f32],
    groups: [&Group; PANELS],
    floor: u16,
    quarter: usize,
    first: usize,
) {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let mut lines = [[[0; 2 * LANES]; 2]; PANELS];
        for (lines, group) in lines.iter_mut().zip(groups) {
            *lines = [S::line(group, first, floor), S::line(group, first + 1, floor)];
        }
        let quarters = std::array::from_fn(|panel| bytemuck::cast_ref(&lines[panel]));
        add_quarter::<S, bf16, ROWS, PANELS>(sums, input, quarters, quarter);
    }
}

/// Defines `$name()`, the table of kernels for 1, 2, ... rows, each with its panels at a time.
macro_rules! compressed_table {
    ($name:ident, $simd:ty, $features:literal, [$($rows:literal x $panels:literal),+]) => {
        pub fn $name() -> &'static [(super::compressed::Kernel, usize)] {
            #[target_feature(enable = $features)]
            unsafe fn kernel<const ROWS: usize, const PANELS: usize>(
                out: &mut [F32x16],
                input: &[f32],
                words: &[u16],
                side_info: &crate::cpu::compression::SideInfo,
                prefetcher: &mut crate::cpu::prefetch::Prefetcher,
            ) {
                // SAFETY: this function has the same requirement of its caller.
                unsafe { super::compressed::multiply::<$simd, ROWS, PANELS>(out, input, words, side_info, prefetcher) }
            }
            &[$((kernel::<$rows, $panels>, $panels)),+]
        }
    };
}
pub(super) use compressed_table;
