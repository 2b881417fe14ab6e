//! Server-sent events: one chunk for each update, the first with the first token.

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use paceline_engine::{Update, Updates};
use serde::Serialize;

use super::{Format, Reply, next_update};
use crate::error::ApiError;

const DONE: &[u8] = b"data: [DONE]\n\n";

impl<F: Format> Reply<F> {
    /// The body owns `updates`, so a connection that closes cancels the request.
    pub(super) fn stream(self, updates: Updates) -> Response {
        let events = futures_util::stream::unfold(Some((self, updates)), async |open| {
            let (mut reply, mut updates) = open?;
            let update = next_update(&mut updates).await;
            let goes_on = update.as_ref().is_ok_and(|update| update.timeline.is_none());
            let events = match update {
                Ok(update) => reply.chunks(&update),
                Err(failure) => event(&ApiError::from(failure).body()),
            };
            let events = events.map(|events| if goes_on { events } else { [&events, DONE].concat() });
            Some((events, goes_on.then_some((reply, updates))))
        });
        let headers = [
            (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
            (header::CACHE_CONTROL, "no-cache"),
            // Tells nginx not to gather chunks, which would spoil their timing.
            (header::HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }

    fn chunks(&mut self, update: &Update) -> serde_json::Result<Vec<u8>> {
        let choice = self.choice(update);
        let presentation = &self.generation.presentation;
        // Timings go on the last chunk, whichever that is.
        let for_usage_chunk = update.timeline.as_ref().filter(|_| presentation.usage_chunk);
        let for_this_chunk = update.timeline.as_ref().filter(|_| !presentation.usage_chunk);
        let mut events =
            event(&self.envelope(F::CHUNK_OBJECT, vec![choice], presentation.usage_on_every_chunk, for_this_chunk))?;
        if for_usage_chunk.is_some() {
            events.extend(event(&self.envelope(F::CHUNK_OBJECT, Vec::new(), true, for_usage_chunk))?);
        }
        Ok(events)
    }
}

fn event(data: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut event = b"data: ".to_vec();
    serde_json::to_writer(&mut event, data)?;
    event.extend(b"\n\n");
    Ok(event)
}
