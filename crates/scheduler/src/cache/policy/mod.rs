//! What each kind of layer needs of the cache. All counts and indices here are in blocks.

mod full;
mod window;

use std::ops::Range;

use paceline_core::CacheKind;

use self::full::FullAttention;
use self::window::SlidingWindow;

pub trait Policy: Send {
    /// The first block that a sequence needs in order to go on at block `index`.
    fn first_needed(&self, index: usize) -> usize;

    /// The blocks that a sequence of `len` blocks holds while it computes block `index`.
    fn held(&self, index: usize, len: usize) -> Range<usize>;

    /// The longest prefix, up to `limit`, after which a sequence can go on from blocks that are cached.
    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize;

    /// Whether a sequence gives blocks up while it runs.
    fn frees_blocks(&self) -> bool;
}

pub fn for_kind(kind: CacheKind, block_size: usize) -> Box<dyn Policy> {
    match kind {
        CacheKind::Full => Box::new(FullAttention),
        CacheKind::Window(window) => Box::new(SlidingWindow::new(window, block_size)),
    }
}
