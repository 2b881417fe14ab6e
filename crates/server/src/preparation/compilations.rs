//! Compiles grammars on threads of their own. Most of that work cannot be stopped, so each client has only a few.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use paceline_text::COMPILE_STACK_BYTES;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::cancel::CancelOnDrop;
use super::quota::{Permit, Quota};
use crate::error::ApiError;

const THREADS_PER_CLIENT: usize = 4;
const THREADS: usize = 32;
/// While this many of a client's compilations run on past their time, it gets no other.
const MAX_OVERDUE: usize = 2;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Compilations {
    threads: Quota,
    running: Mutex<Vec<Weak<Running>>>,
}

/// Held by the thread, which may outlive its request.
struct Running {
    client: String,
    started: Instant,
    _permit: Permit,
}

impl Default for Compilations {
    fn default() -> Self {
        Self { threads: Quota::new(THREADS_PER_CLIENT, THREADS), running: Mutex::default() }
    }
}

impl Compilations {
    /// `None` if `work` takes longer than `time`.
    pub async fn run<T: Send + 'static>(
        &self,
        client: &str,
        time: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>, ApiError> {
        let permit = tokio::select! {
            biased;
            refusal = self.refusal(client, time) => return Err(refusal),
            permit = self.threads.acquire(client) => permit,
        };
        let running = Arc::new(Running { client: client.to_owned(), started: Instant::now(), _permit: permit });
        self.running.lock().push(Arc::downgrade(&running));

        let on_drop = CancelOnDrop::default();
        let cancellation = on_drop.0.clone();
        let (sender, receiver) = oneshot::channel();
        let spawned = thread::Builder::new().name("grammar".into()).stack_size(COMPILE_STACK_BYTES).spawn(move || {
            let _running = running;
            // Its request may be gone.
            let _ = sender.send(cancellation.watch(work));
        });
        spawned.map_err(|error| busy(format!("there is no thread to compile the grammar: {error}")))?;
        let panicked = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "compiling the grammar panicked");
        timeout(time, receiver).await.ok().transpose().map_err(panicked)
    }

    /// Resolves once it is clear that the client would wait for threads that are stuck.
    async fn refusal(&self, client: &str, time: Duration) -> ApiError {
        loop {
            let (own, all) = self.overdue(client, time);
            if own >= MAX_OVERDUE {
                return busy(format!("{own} earlier grammars of this key are still compiling after {time:?}"));
            }
            if all >= THREADS {
                return busy("the server is busy with other requests' grammars".into());
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// The client's, and everyone's.
    fn overdue(&self, client: &str, time: Duration) -> (usize, usize) {
        let mut running = self.running.lock();
        running.retain(|running| running.strong_count() > 0);
        let overdue = running.iter().filter_map(Weak::upgrade).filter(|running| running.started.elapsed() >= time);
        overdue.fold((0, 0), |(own, all), running| (own + usize::from(running.client == client), all + 1))
    }
}

fn busy(cause: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}; try again shortly"))
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn compilations_that_are_stuck_cost_only_their_own_client() {
        const TIME: Duration = Duration::from_millis(200);
        let compilations = Compilations::default();
        let gate = Arc::new(tokio::sync::Mutex::new(()));
        let closed = gate.lock().await;
        let run = async |client, time, is_stuck: bool| {
            let gate = Arc::clone(&gate);
            match compilations.run(client, time, move || drop(is_stuck.then(|| gate.blocking_lock()))).await {
                Ok(done) => done.map_or(400, |()| 200),
                Err(error) => error.into_response().status().as_u16(),
            }
        };
        assert_eq!(join_all((0..6).map(|_| run("a", TIME, true))).await, [400, 400, 400, 400, 503, 503]);
        assert_eq!(run("a", TIME, false).await, 503);
        assert_eq!(compilations.overdue("b", TIME), (0, 4));
        assert_eq!(run("b", 100 * TIME, false).await, 200);
        drop(closed);
        while compilations.overdue("a", TIME).0 > 0 {
            sleep(CHECK_INTERVAL).await;
        }
        assert_eq!(run("a", 100 * TIME, false).await, 200);
    }
}
