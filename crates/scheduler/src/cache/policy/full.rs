//! Layers that attend to the whole context.

use std::ops::Range;

use super::Policy;

pub struct FullAttention;

impl Policy for FullAttention {
    fn first_needed(&self, _index: usize) -> usize {
        0
    }

    /// A prompt takes all its blocks at admission, so that two can never be stuck half computed.
    fn held(&self, _index: usize, len: usize) -> Range<usize> {
        0..len
    }

    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize {
        (0..limit).take_while(|&index| is_cached(index)).count()
    }

    fn frees_blocks(&self) -> bool {
        false
    }
}
