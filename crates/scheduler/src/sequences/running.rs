//! The running sequences, the most important first. A step walks them several times and changes few, so they are a
//! sorted list.

use paceline_core::SequenceId;

use crate::queue::Class;

#[derive(Default)]
pub(super) struct Running(Vec<(Class, SequenceId)>);

impl Running {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, class: Class, id: SequenceId) -> bool {
        self.0.binary_search(&(class, id)).is_ok()
    }

    pub fn insert(&mut self, class: Class, id: SequenceId) {
        let place = self.0.binary_search(&(class, id)).expect_err("a sequence that does not run");
        self.0.insert(place, (class, id));
    }

    /// Whether it was running.
    pub fn remove(&mut self, class: Class, id: SequenceId) -> bool {
        self.0.binary_search(&(class, id)).map(|place| self.0.remove(place)).is_ok()
    }

    pub fn ids(&self) -> impl Iterator<Item = SequenceId> + Clone {
        self.0.iter().map(|&(_, id)| id)
    }

    pub fn last(&self) -> Option<(Class, SequenceId)> {
        self.0.last().copied()
    }
}
