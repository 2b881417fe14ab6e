//! The order in which cached blocks are evicted: least recently used first, and those that are kept for a returning
//! conversation last.

use std::collections::BTreeMap;
use std::time::Duration;

use super::use_order::UseOrder;

/// One part in this many is never taken by kept items, so that a new conversation can last until its second turn.
const OPEN_SHARE: usize = 8;

/// The number of the use that put an item into the order.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastUse(u64);

pub struct EvictionOrder<T> {
    plain: UseOrder<T>,
    /// By the time until which they are kept, and then by their last use.
    kept: BTreeMap<(Duration, u64), T>,
    most_kept: usize,
    uses: u64,
}

impl<T: Copy> EvictionOrder<T> {
    pub fn new(capacity: usize) -> Self {
        Self { plain: UseOrder::new(), kept: BTreeMap::new(), most_kept: capacity - capacity / OPEN_SHARE, uses: 0 }
    }

    pub fn put(&mut self, item: T, kept_until: Duration, now: Duration) -> LastUse {
        self.uses += 1;
        if kept_until > now {
            self.kept.insert((kept_until, self.uses), item);
        } else {
            self.plain.push(self.uses, item);
        }
        LastUse(self.uses)
    }

    /// `kept_until` is the time that the item was put with.
    pub fn remove(&mut self, LastUse(last_use): LastUse, kept_until: Duration) {
        self.plain.remove(last_use).or_else(|| self.kept.remove(&(kept_until, last_use))).expect("an evictable item");
    }

    /// `None` only if it is empty: a kept item is evicted rather than make a request wait.
    pub fn take(&mut self, now: Duration) -> Option<T> {
        let goes_first = |(&(kept_until, last_use), _): (&(Duration, u64), _)| {
            let oldest_plain = self.plain.first_number();
            oldest_plain.is_none_or(|plain| self.kept.len() > self.most_kept || (kept_until <= now && last_use < plain))
        };
        if self.kept.first_key_value().is_some_and(goes_first) {
            self.kept.pop_first().map(|(_, item)| item)
        } else {
            self.plain.pop_first()
        }
    }
}
