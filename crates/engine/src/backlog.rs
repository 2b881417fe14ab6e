//! The memory of a request's updates that its client has not taken yet. Past a limit, the request is paused.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;

use crate::Update;

const PAUSE_ABOVE_BYTES: usize = 1 << 20;
/// Far below the limit, so that a slow reader is not paused and resumed at every step.
const RESUME_AT_BYTES: usize = PAUSE_ABOVE_BYTES / 4;

pub struct Backlog {
    bytes: AtomicUsize,
    /// The sum over all requests.
    total: Gauge,
}

impl Backlog {
    pub fn new(total: Gauge) -> Self {
        Self { bytes: AtomicUsize::new(0), total }
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(Relaxed) > PAUSE_ABOVE_BYTES
    }

    /// Returns the update's bytes, for the caller to add to the total: that is quicker once for a whole step.
    #[must_use]
    pub fn add(&self, update: &Update) -> usize {
        let bytes = update.bytes();
        self.bytes.fetch_add(bytes, Relaxed);
        bytes
    }

    /// Returns whether the client has caught up with this update.
    pub fn remove(&self, update: &Update) -> bool {
        let bytes = update.bytes();
        let before = self.bytes.fetch_sub(bytes, Relaxed);
        self.total.decrement(bytes as f64);
        before > RESUME_AT_BYTES && before - bytes <= RESUME_AT_BYTES
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.total.decrement(*self.bytes.get_mut() as f64);
    }
}
