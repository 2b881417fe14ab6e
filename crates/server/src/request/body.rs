//! Reads a body within its limits, and keeps the work on it off the threads that serve streams.

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::Fields;
use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 16 << 20;
/// A body that is too large is still read this far, since most clients see no answer until they have sent it all.
const MAX_DISCARDED_BYTES: usize = 256 << 20;

/// Calls `work` with the body's fields, on a thread where it may take its time.
pub async fn with_fields<T: Send + 'static>(
    body: Body,
    work: impl FnOnce(&Fields) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let bytes = read(body).await?;
    blocking(move || work(&Fields::parse(&bytes)?)).await?
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the request failed: {error}"));
    tokio::task::spawn_blocking(work).await.map_err(failed)
}

async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let (mut chunks, mut bytes, mut size) = (body.into_data_stream(), Vec::new(), 0);
    while size <= MAX_DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|error| ApiError::bad_request(format!("the body cannot be read: {error}")))?;
        size += chunk.len();
        if size <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if size > MAX_BODY_BYTES {
        let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(bytes)
}
