//! Layers that attend to a sliding window.

use std::ops::Range;

use paceline_core::CacheKind;

use super::Policy;

pub struct SlidingWindow {
    /// The most blocks that one token's window touches, its own among them.
    blocks: usize,
}

impl SlidingWindow {
    pub fn new(window: usize, block_size: usize) -> Self {
        Self { blocks: CacheKind::Window(window).most_blocks(block_size).expect("a window is bounded") }
    }
}

impl Policy for SlidingWindow {
    fn first_needed(&self, index: usize) -> usize {
        (index + 1).saturating_sub(self.blocks)
    }

    fn held(&self, index: usize, len: usize) -> Range<usize> {
        let first = self.first_needed(index);
        first..len.min(first + self.blocks)
    }

    /// Only the window before the hit's end has to be cached, so the search goes backwards from gap to gap.
    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize {
        let mut hit = limit;
        while let Some(gap) = (self.first_needed(hit)..hit).rfind(|&index| !is_cached(index)) {
            hit = gap;
        }
        hit
    }

    fn frees_blocks(&self) -> bool {
        true
    }
}
