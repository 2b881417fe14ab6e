//! bf16 weights in 12 bits each, without loss. One user's speed is that of reading the weights, so a quarter fewer
//! bytes are a third more tokens.
//!
//! Nearly all weights of a strip have one of 16 neighbouring exponents, so 4 bits name it. A *group* of three lines of
//! words holds four lines of weights: a word has a weight's sign, exponent and mantissa in place, and in its 4 spare
//! bits a third of one from the fourth line. The few other weights are listed, and patched in afterwards.

use crate::cpu::prefetch::Prefetch;

/// The words of a cache line.
const LINE: usize = 32;
const EXPONENT_ONE: u16 = 1 << 7;
/// The magnitudes that words can hold, from the floor up.
const RANGE: u16 = 16 * EXPONENT_ONE;
/// How many of a strip's largest exponents may be left to patches, where that spares more patches of small weights.
const MAX_OUTLYING_EXPONENTS: u16 = 5;
pub const KEPT: u16 = 0x87FF;
pub const SIGN: u16 = 0x8000;
/// With a larger share of patches, as in a pruned model, a matrix is left as it is.
const MAX_PATCHES_PER_THOUSAND: usize = 10;

pub type Line = [u16; LINE];
pub type Group = [Line; 3];

/// What decompressing a strip needs beside its words.
pub struct SideInfo {
    /// The bits of the smallest magnitude that the words can hold.
    pub floor: u16,
    /// Weights with their indexes, in order.
    pub patches: Box<[(u32, u16)]>,
}

impl SideInfo {
    pub fn prefetch(&self) {
        Prefetch::of(&*self.patches, 0..self.patches.len()).all();
    }
}

pub const fn compressed_len(weights: usize) -> usize {
    weights / 4 * 3
}

pub fn is_worthwhile(sample: &[u16]) -> bool {
    count_patches(sample, floor(sample)) * 1000 <= sample.len() * MAX_PATCHES_PER_THOUSAND
}

#[inline(always)]
fn needs_patch(weight: u16, floor: u16) -> bool {
    (weight & !SIGN).wrapping_sub(floor) >= RANGE
}

#[inline(always)]
fn count_patches(weights: &[u16], floor: u16) -> usize {
    let mut count = 0;
    for weights in weights.chunks(u16::MAX.into()) {
        count += usize::from(weights.iter().fold(0, |count, &weight| count + u16::from(needs_patch(weight, floor))));
    }
    count
}

/// The one that needs the fewest patches.
#[inline(always)]
fn floor(weights: &[u16]) -> u16 {
    let largest = weights.iter().fold(0, |largest, &weight| largest.max(weight & !SIGN));
    let mut best = (usize::MAX, 0);
    for outlying in 0..=MAX_OUTLYING_EXPONENTS {
        let floor = (largest & !(EXPONENT_ONE - 1)).saturating_sub((15 + outlying) * EXPONENT_ONE);
        best = best.min((count_patches(weights, floor), floor));
    }
    best.1
}

#[inline(always)]
pub fn compress(out: &mut [u16], weights: &[u16]) -> SideInfo {
    let floor = floor(weights);
    let mut patches = Vec::new();
    let code = |weight: u16| weight & SIGN | ((weight & !SIGN).wrapping_sub(floor) % RANGE);
    let groups = out.as_chunks_mut::<{ 3 * LINE }>().0.iter_mut().zip(weights.as_chunks::<{ 4 * LINE }>().0);
    for (group, (out, weights)) in groups.enumerate() {
        for lane in 0..LINE {
            let fourth = code(weights[3 * LINE + lane]);
            out[lane] = code(weights[lane]) | (fourth & 0x000F) << 11;
            out[LINE + lane] = code(weights[LINE + lane]) | (fourth & 0x00F0) << 7;
            out[2 * LINE + lane] = code(weights[2 * LINE + lane]) | (fourth & 0x0700) << 3 | (fourth & SIGN) >> 1;
        }
        if weights.iter().fold(false, |any, &weight| any | needs_patch(weight, floor)) {
            let indexed = (group as u32 * 4 * LINE as u32..).zip(weights.iter().copied());
            patches.extend(indexed.filter(|&(_, weight)| needs_patch(weight, floor)));
        }
    }
    SideInfo { floor, patches: patches.into() }
}

#[inline(always)]
pub fn decompress(out: &mut [u16], words: &[u16], side_info: &SideInfo) {
    decompress_groups(out, bytemuck::cast_slice(words), side_info.floor);
    for &(index, weight) in &side_info.patches {
        out[index as usize] = weight;
    }
}

/// Without the patches.
#[inline(always)]
pub fn decompress_groups(out: &mut [u16], groups: &[Group], floor: u16) {
    for (out, &[first, second, third]) in out.as_chunks_mut::<{ 4 * LINE }>().0.iter_mut().zip(groups) {
        let mut weights = [0; 4 * LINE];
        for lane in 0..LINE {
            let (first, second, third) = (first[lane], second[lane], third[lane]);
            let fourth = first >> 11 & 0x000F | second >> 7 & 0x00F0 | third >> 3 & 0x0700 | third << 1 & SIGN;
            weights[lane] = (first & KEPT) + floor;
            weights[LINE + lane] = (second & KEPT) + floor;
            weights[2 * LINE + lane] = (third & KEPT) + floor;
            weights[3 * LINE + lane] = fourth + floor;
        }
        *out = weights;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_pattern_comes_back_in_any_company() {
        let all: Vec<u16> = (0..=u16::MAX).map(|index| index.wrapping_mul(40_503)).collect();
        let in_order: Vec<u16> = (0..=u16::MAX).map(|index| index.rotate_right(1)).collect();
        for weights in all.chunks(512).chain(in_order.chunks(4096)).chain(in_order.chunks(128)) {
            let mut words = vec![0; compressed_len(weights.len())];
            let mut decompressed = vec![0; weights.len()];
            let side_info = compress(&mut words, weights);
            decompress(&mut decompressed, &words, &side_info);
            assert_eq!(decompressed, weights);
        }
        assert!(is_worthwhile(&in_order[4096..8192]) && !is_worthwhile(&all));
    }

    #[test]
    fn an_outlier_is_patched_so_that_many_small_weights_need_not_be() {
        let mut weights: Vec<u16> = (0..128).map(|index| 0x3000 + index * 16).collect();
        weights[7] = 0x3000 + RANGE + 2 * EXPONENT_ONE;
        assert_eq!(*compress(&mut [0; 96], &weights).patches, [(7, weights[7])]);
    }
}
