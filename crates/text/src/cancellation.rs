//! Lets long work on a request stop once its client has left.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::TextError;

thread_local! {
    static CURRENT: RefCell<Cancellation> = RefCell::default();
}

/// Clones share one flag.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Runs `work`, in which tokenising fails soon after a [`Self::cancel`].
    pub fn watch<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(CURRENT.replace(self));
        work()
    }

    /// For the work that this thread is doing.
    pub(crate) fn check() -> Result<(), TextError> {
        match CURRENT.with_borrow(|current| current.0.load(Relaxed)) {
            true => Err(TextError::Invalid("the request was cancelled".into())),
            false => Ok(()),
        }
    }
}

/// Puts the thread's earlier flag back, also after a panic, since the thread goes on to other requests.
struct Restore(Cancellation);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0.clone());
    }
}
