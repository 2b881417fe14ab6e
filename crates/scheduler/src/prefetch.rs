//! Asks the processor for memory that will be needed shortly. A step leaves its caches cold, and these calls let many
//! waits overlap.
//!
//! A call for a page that has not been used lately first waits for the page tables. Those waits overlap only within a
//! short loop, so scattered objects are best prefetched in a pass of their own.

use std::sync::Arc;

const LINE_BYTES: usize = 64;

/// All of `value`, but nothing that it points to.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_start(value, size_of_val(value));
}

#[inline]
pub(crate) fn prefetch_start<T: ?Sized>(value: &T, bytes: usize) {
    let start: *const u8 = std::ptr::from_ref(value).cast();
    let last = bytes.saturating_sub(1);
    for line in 0..last.div_ceil(LINE_BYTES) {
        line_at(start.wrapping_add(line * LINE_BYTES));
    }
    line_at(start.wrapping_add(last));
}

/// For a list that is about to be appended to: its last item, and the place of the next.
pub(crate) fn prefetch_end<T>(items: &[T]) {
    let end = items.as_ptr_range().end;
    line_at(end.wrapping_sub(1).cast());
    line_at(end.wrapping_add(1).cast::<u8>().wrapping_sub(1));
}

/// For a value that is about to be shared. Its two counts lie just before it.
pub(crate) fn prefetch_counts<T: ?Sized>(shared: &Arc<T>) {
    line_at(Arc::as_ptr(shared).cast::<usize>().wrapping_sub(2).cast());
}

#[inline]
fn line_at(address: *const u8) {
    branches::prefetch_read_data::<_, 0>(address);
}
