//! Server-sent events, the first with the first token.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use paceline_engine::Updates;
use serde::Serialize;

use super::{Writer, next_update};

/// Room for a usual chunk.
const USUAL_BYTES: usize = 512;
/// Updates that are waiting already share a write of about this size.
const MAX_GATHERED_BYTES: usize = 32 << 10;

pub struct Events(Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("a reply's keys are strings");
        self.0.extend(b"\n\n");
    }

    pub fn named(&mut self, name: &str, data: &impl Serialize) {
        self.0.extend([b"event: ", name.as_bytes(), b"\n"].into_iter().flatten());
        self.data(data);
    }

    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }
}

/// The body owns `updates`, so a connection that closes cancels the request.
pub fn stream(writer: impl Writer, updates: Updates) -> Response {
    // Boxed, since it is moved at each write.
    let events = futures_util::stream::unfold(Some(Box::new((writer, updates))), async |open| {
        let mut open = open?;
        let mut events = Events(Vec::with_capacity(USUAL_BYTES));
        let goes_on = write_some(&mut open.0, &mut open.1, &mut events).await;
        Some((Ok::<_, Infallible>(events.0), goes_on.then_some(open)))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        // Tells nginx not to gather chunks, which would spoil their timing.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events)).into_response()
}

/// Waits only while there is nothing to send. Returns whether the stream goes on.
async fn write_some(writer: &mut impl Writer, updates: &mut Updates, events: &mut Events) -> bool {
    while events.0.len() < MAX_GATHERED_BYTES {
        let next = next_update(updates);
        match if events.0.is_empty() { Some(next.await) } else { next.now_or_never() } {
            None => break,
            Some(Ok(update)) => {
                let is_last = update.timeline.is_some();
                writer.update(update, events);
                if is_last {
                    return false;
                }
            }
            Some(Err(failure)) => {
                writer.fail(failure.into(), events);
                return false;
            }
        }
    }
    true
}
