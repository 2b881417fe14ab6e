//! Ends a body that comes too slowly.

use std::time::{Duration, Instant};

use axum::BoxError;
use axum::body::{Body, HttpBody};
use futures_util::StreamExt;

/// A body gets another second for each so many bytes.
const SLOWEST_BODY_RATE: f64 = 16384.0;

#[derive(Debug, thiserror::Error)]
#[error("the body came too slowly: {bytes} bytes in {waited:.0?} (--read-timeout)")]
pub struct BodyTooSlow {
    bytes: usize,
    waited: Duration,
}

pub fn with_timeout(body: Body, start: Instant, timeout: Duration) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::from_stream(futures_util::stream::unfold(
        (body.into_data_stream(), 0),
        move |(mut chunks, bytes)| async move {
            let deadline = start + timeout + Duration::from_secs_f64(bytes as f64 / SLOWEST_BODY_RATE);
            // A body that has stopped gets no credit for what came before.
            let deadline = deadline.min(Instant::now() + timeout);
            let chunk = match tokio::time::timeout_at(deadline.into(), chunks.next()).await {
                Ok(chunk) => chunk?.map_err(BoxError::from),
                Err(_) => Err(BodyTooSlow { bytes, waited: start.elapsed() }.into()),
            };
            let bytes = bytes + chunk.as_ref().map_or(0, |chunk| chunk.len());
            Some((chunk, (chunks, bytes)))
        },
    ))
}
