//! A map that keeps the few entries that every step reads side by side, apart from the many that wait.
//!
//! The processor's caches are cold again after each step. In one table with a long queue, every running entry would
//! lie on a page of its own.

use std::cell::Cell;
use std::hash::Hash;
use std::ops::Index;

use ahash::{HashMap, RandomState};
use indexmap::IndexMap;

/// Steps read hot entries in about the order of their insertion, which suits the processor's prefetcher. Keeping that
/// order makes a removal shift the later entries, so it is given up above this many.
const MOST_IN_ORDER: usize = 1024;

pub struct HotMap<K, V> {
    hot: IndexMap<K, V, RandomState>,
    cold: HashMap<K, V>,
    /// The hot entry that was found last.
    latest: Cell<usize>,
}

impl<K, V> Default for HotMap<K, V> {
    fn default() -> Self {
        Self { hot: IndexMap::default(), cold: HashMap::default(), latest: Cell::new(0) }
    }
}

impl<K: Copy + Eq + Hash, V> HotMap<K, V> {
    /// `key` must be new.
    pub fn insert(&mut self, key: K, value: V) {
        self.cold.insert(key, value);
    }

    /// Moves an entry to the hot ones, where it stays until it is removed.
    pub fn warm(&mut self, key: K) -> Option<&mut V> {
        let index = self.hot_index(&key);
        let index = index.or_else(|| Some(self.hot.insert_full(key, self.cold.remove(&key)?).0))?;
        Some(&mut self.hot[index])
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.hot_index(key).map_or_else(|| self.cold.get(key), |index| Some(&self.hot[index]))
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.hot_index(key).map_or_else(|| self.cold.get_mut(key), |index| Some(&mut self.hot[index]))
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let hot = if self.hot.len() <= MOST_IN_ORDER { self.hot.shift_remove(key) } else { self.hot.swap_remove(key) };
        hot.or_else(|| self.cold.remove(key))
    }

    pub fn len(&self) -> usize {
        self.hot.len() + self.cold.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn hot(&self) -> impl Iterator<Item = &V> {
        self.hot.values()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.hot.iter().chain(&self.cold)
    }

    /// It is usually the next, which the processor can go on to read before it has compared the keys.
    #[inline]
    fn hot_index(&self, key: &K) -> Option<usize> {
        let next = self.latest.get() + 1;
        let is_next = self.hot.get_index(next).is_some_and(|(own, _)| own == key);
        let index = if is_next { next } else { self.hot.get_index_of(key)? };
        self.latest.set(index);
        Some(index)
    }
}

impl<K: Copy + Eq + Hash, V> Index<&K> for HotMap<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get(key).expect("a key of the map")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_answers_as_a_plain_map_does_whichever_entries_are_hot() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut map = HotMap::default();
        let mut plain = BTreeMap::new();
        for value in 0..2000 {
            let key = rng.random_range(0..20u8);
            match rng.random_range(0..4) {
                0 => assert_eq!(map.remove(&key), plain.remove(&key)),
                1 => assert_eq!(map.warm(key), plain.get_mut(&key)),
                _ if map.contains_key(&key) => assert_eq!(map.get_mut(&key), plain.get_mut(&key)),
                _ => {
                    map.insert(key, value);
                    assert_eq!(plain.insert(key, value), None);
                }
            }
            assert_eq!((map.get(&key), map.len()), (plain.get(&key), plain.len()));
            assert!(map.iter().all(|(key, value)| plain[key] == *value) && map.iter().count() == plain.len());
        }
    }
}
