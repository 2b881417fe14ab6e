//! Server-sent events.

use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use paceline_engine::{Failure, Update, Updates};
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Writer, next_update};
use crate::error::ApiError;
use crate::preparation::Workers;

/// Room for a usual chunk.
const USUAL_BYTES: usize = 512;
/// Updates that are waiting already share a write of about this size.
const MAX_GATHERED_BYTES: usize = 32 << 10;
/// A chunk that lists more tokens is written on another thread, since it would hold up other streams.
const LARGE_CHUNK_TOKENS: usize = 4096;
/// A stream that has sent nothing between two ticks sends a sign of life, so it is never silent for twice this long.
const KEEP_ALIVE_TICK: Duration = Duration::from_secs(4);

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

    pub fn comment(&mut self, text: &str) {
        self.0.extend([b": ", text.as_bytes(), b"\n\n"].into_iter().flatten());
    }

    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }
}

/// The body owns `updates`, so a connection that closes cancels the request.
pub fn stream(writer: impl Writer, updates: Updates, workers: Workers) -> Response {
    let mut ticks = tokio::time::interval_at(Instant::now() + KEEP_ALIVE_TICK, KEEP_ALIVE_TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let stream = OpenStream { writer, updates, workers, ticks, has_sent_since_tick: false };
    // Boxed, since it is moved at each write.
    let events = futures_util::stream::unfold(Some(Box::new(stream)), async |open| {
        Some(match open?.write_some().await {
            Ok((events, open)) => (Ok(events.0), open),
            // The writer has panicked and is gone, so the connection is cut.
            Err(error) => (Err(error.body().to_string()), None),
        })
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        // Tells nginx not to gather chunks, which would spoil their timing.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events)).into_response()
}

struct OpenStream<W> {
    writer: W,
    updates: Updates,
    workers: Workers,
    /// One timer for the stream costs less than one for each token.
    ticks: Interval,
    has_sent_since_tick: bool,
}

impl<W: Writer> OpenStream<W> {
    /// Waits only while there is nothing to send. Returns itself if the stream goes on.
    async fn write_some(mut self: Box<Self>) -> Result<(Events, Option<Box<Self>>), ApiError> {
        let mut events = Events(Vec::with_capacity(USUAL_BYTES));
        while events.0.len() < MAX_GATHERED_BYTES {
            let next = match events.0.is_empty() {
                true => self.next_unless_silent().await,
                false => next_update(&mut self.updates).now_or_never(),
            };
            match next {
                None if events.0.is_empty() => {
                    self.writer.keep_alive(&mut events);
                    return Ok((events, Some(self)));
                }
                None => break,
                Some(Ok(update)) => {
                    let is_last = update.timeline.is_some();
                    let listed = self.writer.listed_tokens(&update);
                    let workers = (listed > LARGE_CHUNK_TOKENS).then(|| self.workers.clone());
                    let write = move || {
                        self.writer.update(update, &mut events);
                        (self, events)
                    };
                    (self, events) = match workers {
                        Some(workers) => workers.run(listed, write).await?,
                        None => write(),
                    };
                    if is_last {
                        return Ok((events, None));
                    }
                }
                Some(Err(failure)) => {
                    self.writer.fail(failure.into(), &mut events);
                    return Ok((events, None));
                }
            }
        }
        self.has_sent_since_tick = true;
        Ok((events, Some(self)))
    }

    async fn next_unless_silent(&mut self) -> Option<Result<Update, Failure>> {
        loop {
            // The timer comes first, since updates can keep coming that add nothing to send.
            tokio::select! {
                biased;
                _ = self.ticks.tick() => {
                    if !std::mem::take(&mut self.has_sent_since_tick) {
                        return None;
                    }
                }
                next = next_update(&mut self.updates) => return Some(next),
            }
        }
    }
}
