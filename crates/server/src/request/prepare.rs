//! What requests share on their way to the queue. The work on them runs off the threads that serve streams, in a lane
//! for its size, so that a small request never waits for large ones.

use std::sync::Arc;

use axum::http::StatusCode;
use paceline_text::Cancellation;

use super::body::Bodies;
use super::compiling::Compilations;
use crate::Service;
use crate::error::ApiError;
use crate::http::Arrival;
use crate::quota::Quota;

/// The most bytes of each lane, and the threads that one client may have in it. All together have twice as many.
const LANES: [(usize, usize); 4] = [(32 << 10, 8), (256 << 10, 4), (2 << 20, 2), (usize::MAX, 1)];

pub struct Preparation {
    pub(super) bodies: Bodies,
    lanes: [Quota; LANES.len()],
    pub(super) compilations: Compilations,
    /// Requests enter the queue one at a time, so that a step waits for one arrival at most.
    pub entrance: Quota,
}

impl Default for Preparation {
    fn default() -> Self {
        Self {
            bodies: Bodies::default(),
            lanes: LANES.map(|(_, threads)| Quota::new(threads, 2 * threads)),
            compilations: Compilations::default(),
            entrance: Quota::new(1, 1),
        }
    }
}

/// One client's way into the lanes.
#[derive(Clone)]
pub struct Lanes {
    service: Arc<Service>,
    client: Arc<str>,
}

impl Lanes {
    pub fn new(service: &Arc<Service>, arrival: &Arrival) -> Self {
        Self { service: Arc::clone(service), client: arrival.client().into() }
    }

    /// For work that takes about as long as tokenising `bytes`. Dropping the future stops it.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let lane = LANES.partition_point(|&(largest, _)| largest < bytes);
        let permit = self.service.preparation.lanes[lane].acquire(&self.client).await;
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

/// A handler's future is dropped when its client leaves.
#[derive(Default)]
pub(super) struct CancelOnDrop(pub Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
