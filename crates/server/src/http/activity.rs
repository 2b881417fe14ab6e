//! What a connection is waiting for, which decides how long it may wait. hyper has one timer for an idle connection
//! and for a request's headers, but the first must be long and the second short.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    New,
    Headers,
    Answering,
    Idle,
}

#[derive(Clone, Copy, Default)]
struct State {
    phase: Phase,
    /// The client is not reading.
    blocked: bool,
}

#[derive(Clone, Default)]
pub struct Activity(watch::Sender<State>);

/// The connection is answering a request while this lives.
pub struct Answering(Activity);

impl Activity {
    pub fn answering(&self) -> Answering {
        self.0.send_modify(|state| state.phase = Phase::Answering);
        Answering(self.clone())
    }

    pub fn phase(&self) -> Phase {
        self.0.borrow().phase
    }

    /// Ends when the connection has waited too long.
    pub async fn overdue(&self, read_timeout: Duration, keep_alive: Duration) {
        let mut changes = self.0.subscribe();
        loop {
            let State { phase, blocked } = *changes.borrow_and_update();
            let limit = match phase {
                Phase::New | Phase::Headers => read_timeout,
                Phase::Answering if !blocked => Duration::MAX,
                Phase::Answering | Phase::Idle => keep_alive,
            };
            if tokio::time::timeout(limit, changes.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.phase = Phase::Idle);
    }
}

/// A socket that reports its activity.
pub struct Watched<'a> {
    socket: &'a mut TcpStream,
    activity: &'a Activity,
    blocked: bool,
}

impl<'a> Watched<'a> {
    pub fn new(socket: &'a mut TcpStream, activity: &'a Activity) -> Self {
        Self { socket, activity, blocked: false }
    }
}

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut *self.socket).poll_read(context, buffer);
        if buffer.filled().len() > before && matches!(self.activity.phase(), Phase::New | Phase::Idle) {
            self.activity.0.send_modify(|state| state.phase = Phase::Headers);
        }
        result
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut *self.socket).poll_write_vectored(context, slices);
        if self.blocked != result.is_pending() {
            self.blocked = result.is_pending();
            self.activity.0.send_modify(|state| state.blocked = result.is_pending());
        }
        result
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket).poll_shutdown(context)
    }
}

/// Keeps `value` until the response's body has been sent or given up.
pub fn until_sent<T: Send + Unpin + 'static>(response: Response, value: T) -> Response {
    response.map(|body| Body::new(Holding { body, _value: value }))
}

struct Holding<T> {
    body: Body,
    _value: T,
}

impl<T: Unpin> HttpBody for Holding<T> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
