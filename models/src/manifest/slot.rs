use std::ops::Deref;
use std::sync::{Arc, OnceLock};

/// Something that a layer has declared. Loading fills every slot before the model runs.
pub struct Slot<T>(Arc<OnceLock<T>>);

impl<T> Slot<T> {
    pub(super) fn empty() -> Self {
        Self(Arc::default())
    }

    /// Returns the layer's handle to a new slot, and gives the loader's to `keep`.
    pub(super) fn declare(keep: impl FnOnce(Self)) -> Self {
        let slot = Self::empty();
        keep(slot.clone());
        slot
    }

    pub fn fill(&self, value: T) {
        assert!(self.0.set(value).is_ok(), "a slot is filled once");
    }
}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Deref for Slot<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().expect("a model is loaded before it runs")
    }
}
