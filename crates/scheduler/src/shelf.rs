//! The order in which cached blocks make room: least recently used first, and those that are kept for a returning
//! conversation last.

use std::collections::BTreeMap;
use std::time::Duration;

/// Kept items leave one part in this many to the rest, in which a new conversation can wait for its second turn.
const OPEN_SHARE: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Zero for an item that is not kept.
    kept_until: Duration,
    turn: u64,
}

pub struct Shelf<T> {
    plain: BTreeMap<u64, T>,
    kept: BTreeMap<Place, T>,
    most_kept: usize,
    turns: u64,
}

impl<T> Shelf<T> {
    pub fn new(capacity: usize) -> Self {
        Self { plain: BTreeMap::new(), kept: BTreeMap::new(), most_kept: capacity - capacity / OPEN_SHARE, turns: 0 }
    }

    pub fn put(&mut self, item: T, kept_until: Duration, now: Duration) -> Place {
        self.turns += 1;
        let place = Place { kept_until: if kept_until > now { kept_until } else { Duration::ZERO }, turn: self.turns };
        if place.kept_until.is_zero() {
            self.plain.insert(place.turn, item);
        } else {
            self.kept.insert(place, item);
        }
        place
    }

    pub fn remove(&mut self, place: Place) {
        if place.kept_until.is_zero() {
            self.plain.remove(&place.turn);
        } else {
            self.kept.remove(&place);
        }
    }

    /// `None` only if it is empty: being kept never stands in the way of a request.
    pub fn take(&mut self, now: Duration) -> Option<T> {
        let goes_first = |(kept, _): (&Place, _)| {
            self.plain.first_key_value().is_none_or(|(&plain, _)| {
                self.kept.len() > self.most_kept || (kept.kept_until <= now && kept.turn < plain)
            })
        };
        if self.kept.first_key_value().is_some_and(goes_first) {
            self.kept.pop_first().map(|(_, item)| item)
        } else {
            self.plain.pop_first().map(|(_, item)| item)
        }
    }
}
