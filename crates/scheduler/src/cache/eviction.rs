//! The order in which cached blocks are evicted: least recently used first, and those that are kept for a returning
//! conversation last.

use std::collections::BTreeMap;
use std::time::Duration;

/// One part in this many is never taken by kept items, so that a new conversation can last until its second turn.
const OPEN_SHARE: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionKey {
    /// Zero for an item that is not kept.
    kept_until: Duration,
    last_use: u64,
}

pub struct EvictionOrder<T> {
    plain: BTreeMap<u64, T>,
    kept: BTreeMap<EvictionKey, T>,
    most_kept: usize,
    uses: u64,
}

impl<T> EvictionOrder<T> {
    pub fn new(capacity: usize) -> Self {
        Self { plain: BTreeMap::new(), kept: BTreeMap::new(), most_kept: capacity - capacity / OPEN_SHARE, uses: 0 }
    }

    pub fn put(&mut self, item: T, kept_until: Duration, now: Duration) -> EvictionKey {
        self.uses += 1;
        let key =
            EvictionKey { kept_until: if kept_until > now { kept_until } else { Duration::ZERO }, last_use: self.uses };
        if key.kept_until.is_zero() {
            self.plain.insert(key.last_use, item);
        } else {
            self.kept.insert(key, item);
        }
        key
    }

    pub fn remove(&mut self, key: EvictionKey) {
        if key.kept_until.is_zero() {
            self.plain.remove(&key.last_use);
        } else {
            self.kept.remove(&key);
        }
    }

    /// `None` only if it is empty: a kept item is evicted rather than make a request wait.
    pub fn take(&mut self, now: Duration) -> Option<T> {
        let goes_first = |(kept, _): (&EvictionKey, _)| {
            self.plain.first_key_value().is_none_or(|(&plain, _)| {
                self.kept.len() > self.most_kept || (kept.kept_until <= now && kept.last_use < plain)
            })
        };
        if self.kept.first_key_value().is_some_and(goes_first) {
            self.kept.pop_first().map(|(_, item)| item)
        } else {
            self.plain.pop_first().map(|(_, item)| item)
        }
    }
}
