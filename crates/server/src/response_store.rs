//! Recent responses, in memory, apart for each API key.
//!
//! A response holds its whole conversation, so it outlives the responses before it. Equal items are kept once for a
//! key, so a conversation takes memory in proportion to its length.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use blake3::Hash;
use parking_lot::Mutex;

/// For the maps that hold a response or a piece.
const OVERHEAD_BYTES: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// For all keys together. 0 keeps nothing.
    pub bytes: usize,
    pub age: Duration,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self { bytes: 256 << 20, age: Duration::from_secs(3600) }
    }
}

/// Some JSON: an item of a conversation, or a part of a response.
#[derive(Clone)]
pub struct Piece {
    hash: Hash,
    pub json: Arc<str>,
    /// Of an item that this server wrote, which can be referred to.
    id: Option<Arc<str>>,
}

impl Piece {
    pub fn new(json: &str, id: Option<&str>) -> Self {
        let hash = blake3::Hasher::new().update(&[id.is_some().into()]).update(json.as_bytes()).finalize();
        Self { hash, json: json.into(), id: id.map(Arc::from) }
    }

    fn bytes(&self) -> usize {
        self.json.len() + OVERHEAD_BYTES
    }
}

#[derive(Clone)]
pub struct Stored {
    /// The fields that echo the request, and those of the result. Together they are the response.
    pub fields: [Piece; 2],
    /// The input, then the output.
    pub items: Vec<Piece>,
}

impl Stored {
    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.fields.iter().chain(&self.items)
    }

    fn own_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.items.len() * size_of::<Piece>()
    }
}

pub struct ResponseStore {
    limits: StoreLimits,
    state: Arc<Mutex<State>>,
    sweeper: Once,
}

#[derive(Default)]
struct State {
    keys: HashMap<Arc<str>, KeyStore>,
    /// Room is made at the cost of the key that takes the most.
    keys_by_bytes: BTreeSet<(usize, Arc<str>)>,
    bytes: usize,
}

#[derive(Default)]
struct KeyStore {
    responses: HashMap<Arc<str>, (Instant, Arc<Stored>)>,
    by_age: BTreeSet<(Instant, Arc<str>)>,
    /// With the number of places that hold each.
    pieces: HashMap<Hash, (Piece, usize)>,
    items: HashMap<Arc<str>, Piece>,
    bytes: usize,
}

impl ResponseStore {
    pub fn new(limits: StoreLimits) -> Self {
        Self { limits, state: Arc::default(), sweeper: Once::new() }
    }

    pub fn is_on(&self) -> bool {
        self.limits.bytes > 0
    }

    /// Why an id may be unknown, for an error.
    pub fn retention(&self) -> String {
        match self.is_on() {
            true => format!("responses are kept for {:?} at most, and not with `\"store\": false`", self.limits.age),
            false => "this server stores nothing (--no-response-store)".into(),
        }
    }

    /// Returns whether it is kept, which it is not if it alone is over the limit.
    pub fn insert(&self, key: &str, id: &str, response: Stored) -> bool {
        if response.own_bytes() + response.pieces().map(Piece::bytes).sum::<usize>() > self.limits.bytes {
            return false;
        }
        self.sweeper.call_once(|| drop(tokio::spawn(sweep(Arc::downgrade(&self.state), self.limits.age))));
        let mut state = self.state.lock();
        state.change(key, |store| store.insert(id.into(), response));
        while state.bytes > self.limits.bytes
            && let Some((_, largest)) = state.keys_by_bytes.last().cloned()
        {
            state.change(&largest, KeyStore::remove_oldest);
        }
        state.keys.get(key).is_some_and(|store| store.responses.contains_key(id))
    }

    pub fn response(&self, key: &str, id: &str) -> Option<Arc<Stored>> {
        self.with_fresh(key, |store| Some(Arc::clone(&store.responses.get(id)?.1)))
    }

    pub fn item(&self, key: &str, id: &str) -> Option<Piece> {
        self.with_fresh(key, |store| store.items.get(id).cloned())
    }

    /// Returns whether there was such a response.
    pub fn remove(&self, key: &str, id: &str) -> bool {
        self.with_fresh(key, |store| store.remove(id))
    }

    fn with_fresh<T>(&self, key: &str, work: impl FnOnce(&mut KeyStore) -> T) -> T {
        self.state.lock().change(key, |store| {
            store.expire(self.limits.age);
            work(store)
        })
    }
}

/// Frees what has expired of keys that ask for nothing more.
async fn sweep(state: Weak<Mutex<State>>, age: Duration) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(state) = state.upgrade() else { return };
        let keys: Vec<Arc<str>> = state.lock().keys.keys().cloned().collect();
        for key in keys {
            state.lock().change(&key, |store| store.expire(age));
            tokio::task::consume_budget().await;
        }
    }
}

impl State {
    /// Keeps the totals in step with a change to one key's responses.
    fn change<T>(&mut self, key: &str, change: impl FnOnce(&mut KeyStore) -> T) -> T {
        let (key, mut store) = self.keys.remove_entry(key).unwrap_or_else(|| (key.into(), KeyStore::default()));
        self.keys_by_bytes.remove(&(store.bytes, Arc::clone(&key)));
        self.bytes -= store.bytes;
        let result = change(&mut store);
        if store.bytes > 0 {
            self.bytes += store.bytes;
            self.keys_by_bytes.insert((store.bytes, Arc::clone(&key)));
            self.keys.insert(key, store);
        }
        result
    }
}

impl KeyStore {
    fn insert(&mut self, id: Arc<str>, mut response: Stored) {
        for piece in response.fields.iter_mut().chain(&mut response.items) {
            let (kept, holders) = self.pieces.entry(piece.hash).or_insert_with(|| {
                self.bytes += piece.bytes();
                self.items.extend(piece.id.clone().map(|id| (id, piece.clone())));
                (piece.clone(), 0)
            });
            *holders += 1;
            *piece = kept.clone();
        }
        let now = Instant::now();
        self.bytes += response.own_bytes();
        self.by_age.insert((now, Arc::clone(&id)));
        self.responses.insert(id, (now, Arc::new(response)));
    }

    fn remove(&mut self, id: &str) -> bool {
        let Some((id, (stored_at, response))) = self.responses.remove_entry(id) else { return false };
        self.by_age.remove(&(stored_at, id));
        self.bytes -= response.own_bytes();
        for piece in response.pieces() {
            let Some((_, holders)) = self.pieces.get_mut(&piece.hash) else { continue };
            *holders -= 1;
            if *holders == 0 {
                self.pieces.remove(&piece.hash);
                piece.id.iter().for_each(|id| drop(self.items.remove(id)));
                self.bytes -= piece.bytes();
            }
        }
        true
    }

    fn remove_oldest(&mut self) {
        if let Some((_, id)) = self.by_age.first().cloned() {
            self.remove(&id);
        }
    }

    fn expire(&mut self, age: Duration) {
        while self.by_age.first().is_some_and(|(stored_at, _)| stored_at.elapsed() > age) {
            self.remove_oldest();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEM_BYTES: usize = 10_000;

    /// Each item is one letter many times over, with that letter as its id.
    fn response(letters: &str) -> Stored {
        let item = |letter: char| Piece::new(&letter.to_string().repeat(ITEM_BYTES), Some(&letter.to_string()));
        Stored { fields: [Piece::new("{}", None), Piece::new("{}", None)], items: letters.chars().map(item).collect() }
    }

    fn store_for(items: usize) -> ResponseStore {
        ResponseStore::new(StoreLimits { bytes: (items + 1) * ITEM_BYTES, ..StoreLimits::default() })
    }

    #[tokio::test]
    async fn a_conversation_holds_each_item_once_and_outlives_its_first_turn() {
        let store = store_for(4);
        for letters in ["a", "ab", "abc", "abcd"] {
            assert!(store.insert("key", letters, response(letters)));
        }
        assert!(store.remove("key", "a") && !store.remove("key", "a"));
        assert!(store.item("key", "a").is_some() && store.item("other", "a").is_none());
        ["ab", "abc", "abcd"].into_iter().for_each(|id| assert!(store.remove("key", id)));
        assert!(store.item("key", "a").is_none());
        assert_eq!(store.state.lock().bytes, 0);
    }

    #[tokio::test]
    async fn a_key_that_floods_the_store_loses_only_its_own_oldest() {
        let store = store_for(4);
        store.insert("quiet", "q", response("q"));
        "abcdefgh".split_inclusive(|_| true).for_each(|id| assert!(store.insert("loud", id, response(id))));
        assert!(!store.insert("loud", "huge", response("uvwxyz")));
        let kept = |key, id| store.response(key, id).is_some();
        assert_eq!([kept("quiet", "q"), kept("loud", "e"), kept("loud", "f")], [true, false, true]);
    }

    #[tokio::test]
    async fn an_old_response_is_gone_with_its_items() {
        let store = ResponseStore::new(StoreLimits { age: Duration::from_millis(1), ..StoreLimits::default() });
        store.insert("key", "a", response("a"));
        std::thread::sleep(Duration::from_millis(2));
        assert!(store.item("key", "a").is_none() && store.response("key", "a").is_none());
    }
}
