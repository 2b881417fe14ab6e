//! Reads a body within its limits, and keeps the work on it off the threads that serve streams.

use std::error::Error;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Fields;
use crate::Overload;
use crate::error::ApiError;
use crate::http::BodyTooSlow;

const MAX_BODY_BYTES: usize = 16 << 20;
/// A body that is too large is still read this far, since most clients see no answer until they have sent it all.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// For all bodies in memory together. Only whole pieces count, so a small request is never refused for others.
const ALL_BODIES_BYTES: usize = 1 << 30;
const PIECE_BYTES: usize = 64 << 10;
static PIECES: Semaphore = Semaphore::const_new(ALL_BODIES_BYTES / PIECE_BYTES);

/// Calls `work` with the body's fields, on a thread where it may take its time.
pub async fn with_fields<T: Send + 'static>(
    body: Body,
    overload: Overload,
    work: impl FnOnce(&Fields) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (bytes, permits) = read(body, &PIECES, overload).await?;
    let work = move || {
        let _permits = permits;
        work(&Fields::parse(&bytes)?)
    };
    blocking(work).await?
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the request failed: {error}"));
    tokio::task::spawn_blocking(work).await.map_err(failed)
}

async fn read(
    body: Body,
    pieces: &Semaphore,
    overload: Overload,
) -> Result<(Vec<u8>, Vec<SemaphorePermit<'_>>), ApiError> {
    let (mut chunks, mut bytes, mut size, mut permits) = (body.into_data_stream(), Vec::new(), 0, Vec::new());
    while size <= MAX_DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(unreadable)?;
        size += chunk.len();
        if size > MAX_BODY_BYTES {
            (bytes, permits) = Default::default();
            continue;
        }
        while permits.len() < size / PIECE_BYTES {
            permits.push(pieces.try_acquire().map_err(|_| {
                let message = format!("the server is reading {} GiB of bodies, its limit", ALL_BODIES_BYTES >> 30);
                ApiError::new(overload.status(), message)
            })?);
        }
        bytes.extend_from_slice(&chunk);
    }
    if size > MAX_BODY_BYTES {
        let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok((bytes, permits))
}

fn unreadable(error: axum::Error) -> ApiError {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find(|cause| cause.is::<BodyTooSlow>()) {
        Some(cause) => ApiError::new(StatusCode::REQUEST_TIMEOUT, cause.to_string()),
        None => ApiError::bad_request(format!("the body cannot be read: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[tokio::test]
    async fn only_a_large_body_is_refused_for_others_and_with_the_operators_status() {
        let (used_up, body) = (Semaphore::new(0), |size| Body::from(vec![b' '; size]));
        for (overload, status) in [(Overload::TooManyRequests, 429), (Overload::Unavailable, 503)] {
            assert!(read(body(PIECE_BYTES - 1), &used_up, overload).await.is_ok());
            let refusal = read(body(PIECE_BYTES), &used_up, overload).await.unwrap_err();
            assert_eq!(refusal.into_response().status(), status);
        }
    }
}
