//! The connections past the limit. Each makes way for a newer one, so a probe never waits behind silent ones.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

/// Each spare place adds this to the time that a connection has at least, so that a full backlog of 4,096 is worked off
/// in half a second however many places there are.
const LEAST_TIME_PER_PLACE: Duration = Duration::from_micros(120);

pub struct Spares {
    places: usize,
    oldest_first: VecDeque<Spare>,
}

struct Spare {
    accepted: Instant,
    evict: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Spares {
    pub fn new(places: usize) -> Self {
        Self { places, oldest_first: VecDeque::new() }
    }

    /// `serve` must end at once when its argument resolves.
    pub async fn add<F>(&mut self, serve: impl FnOnce(oneshot::Receiver<()>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.oldest_first.retain(|spare| !spare.task.is_finished());
        if self.oldest_first.len() >= self.places {
            self.evict_oldest().await;
        }
        let (evict, evicted) = oneshot::channel();
        self.oldest_first.push_back(Spare { accepted: Instant::now(), evict, task: tokio::spawn(serve(evicted)) });
    }

    /// Returns once its socket is closed; false if there is none.
    pub async fn evict_oldest(&mut self) -> bool {
        let Some(Spare { accepted, evict, task }) = self.oldest_first.pop_front() else { return false };
        sleep_until(accepted + LEAST_TIME_PER_PLACE * self.places as u32).await;
        // Either fails only if the connection has ended by itself.
        let _ = evict.send(());
        let _ = task.await;
        true
    }
}
