//! Something that all requests share, of which one client can take only a part.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A client waits first for its own part, so however many of its requests wait, few are ahead of another client's.
pub struct Quota {
    per_client: usize,
    all: Arc<Semaphore>,
    /// A client's semaphore lives while a permit or a waiter holds it.
    clients: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub struct Permit {
    _own: OwnedSemaphorePermit,
    _of_all: OwnedSemaphorePermit,
}

impl Quota {
    pub fn new(per_client: usize, all: usize) -> Self {
        Self { per_client, all: Arc::new(Semaphore::new(all)), clients: Mutex::default() }
    }

    pub async fn acquire(&self, client: &str) -> Permit {
        const OPEN: &str = "a semaphore that is never closed";
        let own = self.part_of(client).acquire_owned().await.expect(OPEN);
        Permit { _own: own, _of_all: Arc::clone(&self.all).acquire_owned().await.expect(OPEN) }
    }

    pub fn try_acquire(&self, client: &str) -> Option<Permit> {
        let own = self.part_of(client).try_acquire_owned().ok()?;
        Some(Permit { _own: own, _of_all: Arc::clone(&self.all).try_acquire_owned().ok()? })
    }

    fn part_of(&self, client: &str) -> Arc<Semaphore> {
        let mut clients = self.clients.lock();
        if let Some(part) = clients.get(client).and_then(Weak::upgrade) {
            return part;
        }
        // A server without keys takes any, so the names must not pile up.
        if clients.len() == clients.capacity() {
            clients.retain(|_, part| part.strong_count() > 0);
            let live = clients.len();
            clients.reserve(live);
        }
        let part = Arc::new(Semaphore::new(self.per_client));
        clients.insert(client.to_owned(), Arc::downgrade(&part));
        part
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_gets_its_part_and_leaves_no_trace() {
        let quota = Quota::new(2, 3);
        let held = ["a", "a", "a", "b", "b"].map(|client| quota.try_acquire(client));
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, false]);
        drop(held);
        assert!((0..1000).all(|client| quota.try_acquire(&client.to_string()).is_some()));
        assert!(quota.clients.lock().len() < 10);
    }
}
