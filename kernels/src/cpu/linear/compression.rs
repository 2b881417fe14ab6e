//! bf16 weights in 12 bits each, without loss. One user's speed is that of reading the weights, so a quarter fewer
//! bytes are a third more tokens.
//!
//! Nearly all weights of a strip have one of the 16 exponents up to its largest, so 4 bits name it. Three lines of
//! words hold four lines of weights: a word has a weight's sign, exponent and mantissa in place, and in its 4 spare
//! bits a third of one from the fourth line. The few weights that are smaller are listed, and patched in afterwards.

use crate::cpu::prefetch::Prefetch;

/// The words of a cache line.
const LINE: usize = 32;
const EXPONENT_ONE: u16 = 1 << 7;
const KEPT: u16 = 0x87FF;
const SIGN: u16 = 0x8000;
/// With a larger share of patches, as in a pruned model, a matrix is left as it is.
const MAX_PATCHES_PER_THOUSAND: usize = 10;

/// What decompressing a strip needs beside its words.
pub struct SideInfo {
    /// The bits of the smallest magnitude that the words can hold.
    floor: u16,
    patches: Box<[(u32, u16)]>,
}

impl SideInfo {
    pub fn prefetch(&self) {
        Prefetch::of(&self.patches, 0..self.patches.len()).all();
    }
}

pub fn compressed_len(weights: usize) -> usize {
    weights / 4 * 3
}

pub fn is_worthwhile(sample: &[u16]) -> bool {
    let floor = floor(sample);
    sample.iter().filter(|&&weight| weight & !SIGN < floor).count() * 1000 <= sample.len() * MAX_PATCHES_PER_THOUSAND
}

#[inline(always)]
fn floor(weights: &[u16]) -> u16 {
    let largest = weights.iter().fold(0, |largest, &weight| largest.max(weight & !SIGN));
    (largest & !(EXPONENT_ONE - 1)).saturating_sub(15 * EXPONENT_ONE)
}

#[inline(always)]
pub fn compress(out: &mut [u16], weights: &[u16]) -> SideInfo {
    let floor = floor(weights);
    let mut patches = Vec::new();
    let code = |weight: u16| weight & SIGN | (weight & !SIGN).saturating_sub(floor);
    let groups = out.as_chunks_mut::<{ 3 * LINE }>().0.iter_mut().zip(weights.as_chunks::<{ 4 * LINE }>().0);
    for (group, (out, weights)) in groups.enumerate() {
        for lane in 0..LINE {
            let fourth = code(weights[3 * LINE + lane]);
            out[lane] = code(weights[lane]) | (fourth & 0x000F) << 11;
            out[LINE + lane] = code(weights[LINE + lane]) | (fourth & 0x00F0) << 7;
            out[2 * LINE + lane] = code(weights[2 * LINE + lane]) | (fourth & 0x0700) << 3 | (fourth & SIGN) >> 1;
        }
        if weights.iter().fold(false, |any, &weight| any | (weight & !SIGN < floor)) {
            let indexed = (group as u32 * 4 * LINE as u32..).zip(weights.iter().copied());
            patches.extend(indexed.filter(|&(_, weight)| weight & !SIGN < floor));
        }
    }
    SideInfo { floor, patches: patches.into() }
}

/// Decompresses the weights of a strip from number `first` on.
#[inline(always)]
pub fn decompress(out: &mut [u16], words: &[u16], side_info: &SideInfo, first: usize, prefetch: Prefetch) {
    let words = &words[compressed_len(first)..][..compressed_len(out.len())];
    let mut prefetcher = prefetch.over(words.len() / (3 * LINE));
    let groups = out.as_chunks_mut::<{ 4 * LINE }>().0.iter_mut().zip(words.as_chunks::<{ 3 * LINE }>().0);
    for (out, words) in groups {
        prefetcher.advance();
        let words = *words;
        let mut weights = [0; 4 * LINE];
        for lane in 0..LINE {
            let first = words[lane];
            let second = words[LINE + lane];
            let third = words[2 * LINE + lane];
            let fourth = first >> 11 & 0x000F | second >> 7 & 0x00F0 | third >> 3 & 0x0700 | third << 1 & SIGN;
            weights[lane] = (first & KEPT) + side_info.floor;
            weights[LINE + lane] = (second & KEPT) + side_info.floor;
            weights[2 * LINE + lane] = (third & KEPT) + side_info.floor;
            weights[3 * LINE + lane] = fourth + side_info.floor;
        }
        *out = weights;
    }
    for &(index, weight) in &side_info.patches {
        if let Some(out) = out.get_mut((index as usize).wrapping_sub(first)) {
            *out = weight;
        }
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
            decompress(&mut decompressed, &words, &side_info, 0, Prefetch::default());
            assert_eq!(decompressed, weights);
        }
        assert!(is_worthwhile(&in_order[4096..8192]) && !is_worthwhile(&all));
    }
}
