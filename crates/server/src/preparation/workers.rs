//! Runs the work on a request off the threads that serve streams. Each class of sizes has threads of its own, so that a
//! small request never waits for large ones.

use std::sync::Arc;

use axum::http::StatusCode;

use super::cancel::CancelOnDrop;
use super::quota::Quota;
use crate::error::ApiError;

/// The most bytes of each class, and the threads that one client may have in it. All together have twice as many.
const CLASSES: [(usize, usize); 4] = [(32 << 10, 8), (256 << 10, 4), (2 << 20, 2), (usize::MAX, 1)];

pub struct SizeClasses([Quota; CLASSES.len()]);

impl Default for SizeClasses {
    fn default() -> Self {
        Self(CLASSES.map(|(_, threads)| Quota::new(threads, 2 * threads)))
    }
}

/// The threads, as one client may use them.
#[derive(Clone)]
pub struct Workers {
    classes: Arc<SizeClasses>,
    client: Arc<str>,
}

impl Workers {
    pub(super) fn new(classes: &Arc<SizeClasses>, client: &str) -> Self {
        Self { classes: Arc::clone(classes), client: client.into() }
    }

    /// For work that takes about as long as tokenising `bytes`. Dropping the future stops it.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let class = CLASSES.partition_point(|&(largest, _)| largest < bytes);
        let permit = self.classes.0[class].acquire(&self.client).await;
        let on_drop = CancelOnDrop::default();
        let cancellation = on_drop.0.clone();
        blocking(move || {
            let _permit = permit;
            cancellation.watch(work)
        })
        .await
    }
}

/// A panic in `work` fails its request alone.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the request failed: {error}"));
    tokio::task::spawn_blocking(work).await.map_err(failed)
}
