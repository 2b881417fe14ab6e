//! What a request's handler holds: first while it prepares the request, and then while it reads the reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use paceline_core::RequestId;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::backlog::Backlog;
use crate::dispatcher::Message;
use crate::state::Shared;
use crate::{Failure, Update};

/// Counts a request as preparing until it is dropped.
pub struct Preparing {
    shared: Arc<Shared>,
    arrived: Instant,
}

impl Preparing {
    pub(crate) fn new(shared: &Arc<Shared>, arrived: Instant) -> Self {
        shared.preparing.fetch_add(1, Relaxed);
        Self { shared: Arc::clone(shared), arrived }
    }
}

impl Drop for Preparing {
    fn drop(&mut self) {
        self.shared.metrics.clients.preparing_time.record(self.arrived.elapsed());
        self.shared.preparing.fetch_sub(1, Relaxed);
        // Some routes never lead to a step.
        self.shared.metrics.run_periodic_upkeep();
    }
}

/// A request's updates, in order. Dropping this cancels the request, and falling far behind pauses it.
pub struct Updates {
    pub(crate) receiver: UnboundedReceiver<Message>,
    pub(crate) request: RequestId,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) shared: Arc<Shared>,
}

impl Updates {
    /// `None` once the request has ended.
    pub async fn next(&mut self) -> Option<Result<Update, Failure>> {
        self.receiver.recv().await.inspect(|message| self.note_taken(message))
    }

    /// [`Self::next`] for callers outside an async runtime.
    pub fn blocking_next(&mut self) -> Option<Result<Update, Failure>> {
        self.receiver.blocking_recv().inspect(|message| self.note_taken(message))
    }

    fn note_taken(&self, message: &Message) {
        if message.as_ref().is_ok_and(|update| self.backlog.remove(update)) {
            self.shared.resume(self.request);
        }
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        self.shared.cancel(self.request);
    }
}
