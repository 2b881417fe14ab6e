//! A map that keeps the few entries that every step reads side by side, apart from the many that wait.
//!
//! The processor's caches are cold again after each step. In one table with a long queue, every running entry would
//! lie on a page of its own.

use std::cell::Cell;
use std::hash::Hash;
use std::ops::Index;

use ahash::HashMap;

use crate::prefetch::prefetch_start;

/// A walk prefetches the entry that lies this many ahead of it.
const LOOK_AHEAD: usize = 8;

pub struct HotMap<K, V> {
    /// Sorted, since steps mostly read entries in the order of their keys. Each has its place in `hot`.
    hot_keys: Vec<(K, usize)>,
    /// Without holes, so that a pass over all of them is one stream of memory.
    hot: Vec<V>,
    /// The key of each of those.
    keys_by_place: Vec<K>,
    cold: HashMap<K, V>,
    /// The hot key that was found last.
    latest: Cell<usize>,
}

impl<K, V> Default for HotMap<K, V> {
    fn default() -> Self {
        Self {
            hot_keys: Vec::new(),
            hot: Vec::new(),
            keys_by_place: Vec::new(),
            cold: HashMap::default(),
            latest: Cell::new(0),
        }
    }
}

impl<K: Copy + Ord + Hash, V> HotMap<K, V> {
    /// `key` must be new.
    pub fn insert(&mut self, key: K, value: V) {
        self.cold.insert(key, value);
    }

    /// Moves an entry to the hot ones, where it stays until it is removed.
    pub fn warm(&mut self, key: K) -> Option<&mut V> {
        let place = self.place(&key).or_else(|| {
            let place = self.hot.len();
            self.hot.push(self.cold.remove(&key)?);
            self.keys_by_place.push(key);
            self.hot_keys.insert(self.hot_keys.partition_point(|(own, _)| *own < key), (key, place));
            Some(place)
        })?;
        Some(&mut self.hot[place])
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        self.place(key).map_or_else(|| self.cold.get(key), |place| Some(&self.hot[place]))
    }

    #[inline]
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.place(key).map_or_else(|| self.cold.get_mut(key), |place| Some(&mut self.hot[place]))
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.place(key).is_some() || self.cold.contains_key(key)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let Some(index) = self.search(key) else { return self.cold.remove(key) };
        // The key that moves to this index is likely to be asked for next.
        self.latest.set(index.saturating_sub(1));
        let (_, place) = self.hot_keys.remove(index);
        self.keys_by_place.swap_remove(place);
        if let Some(moved) = self.keys_by_place.get(place).and_then(|moved| self.search(moved)) {
            self.hot_keys[moved].1 = place;
        }
        Some(self.hot.swap_remove(place))
    }

    pub fn len(&self) -> usize {
        self.hot.len() + self.cold.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn hot(&self) -> impl Iterator<Item = &V> {
        self.hot.iter()
    }

    /// For each turn of a walk in the order of the keys. Prefetches the first `bytes` of an entry that comes soon.
    #[inline]
    pub fn look_ahead(&self, bytes: usize) {
        if let Some(&(_, place)) = self.hot_keys.get(self.latest.get() + LOOK_AHEAD) {
            prefetch_start(&self.hot[place], bytes);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.keys_by_place.iter().zip(&self.hot).chain(&self.cold)
    }

    /// The key is usually the next, which the processor can go on to read before it has compared them.
    #[inline]
    fn place(&self, key: &K) -> Option<usize> {
        let next = self.latest.get() + 1;
        let is_next = self.hot_keys.get(next).is_some_and(|(own, _)| own == key);
        let index = if is_next { next } else { self.search(key)? };
        self.latest.set(index);
        Some(self.hot_keys[index].1)
    }

    #[inline(never)]
    fn search(&self, key: &K) -> Option<usize> {
        self.hot_keys.binary_search_by(|(own, _)| own.cmp(key)).ok()
    }
}

impl<K: Copy + Ord + Hash, V> Index<&K> for HotMap<K, V> {
    type Output = V;

    #[inline]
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
