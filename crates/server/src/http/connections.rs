//! Accepts connections up to their limit, and ends those that wait too long.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{Request, StatusCode};
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::HttpOptions;
use super::activity::{Activity, Phase, Watched, until_sent};
use super::spare::Spares;
use crate::Overload;
use crate::error::ApiError;

/// From the request line to the empty line, both included.
const MAX_HEADER_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = MAX_HEADER_BYTES;
/// For a connection past the limit to send its request.
const SPARE_READ_TIMEOUT: Duration = Duration::from_secs(1);
/// Closing a socket with unread input resets it, and the client would lose a refusal that it has not read yet.
const LINGER: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Marks a request whose connection is past the limit.
#[derive(Clone, Copy)]
pub struct OverLimit;

pub fn too_many_connections(limit: usize, overload: Overload) -> ApiError {
    let message = format!("the server has its limit of {limit} connections (--max-connections)");
    ApiError::new(overload.status(), message).with_code("too_many_connections")
}

/// Once `closing` is true, each connection ends after its response. Each holds a receiver of it until then.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    options: HttpOptions,
    overload: Overload,
    closing: watch::Sender<bool>,
) {
    let places = Arc::new(Semaphore::new(options.max_connections));
    let mut spares = Spares::new(options.spare_connections);
    let refusal: Arc<str> =
        closing_response(overload.status(), &too_many_connections(options.max_connections, overload)).into();
    loop {
        let mut socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                // Most likely there is no file descriptor left.
                if !spares.evict_oldest().await {
                    tracing::warn!("a connection could not be accepted: {error}");
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
                continue;
            }
        };
        let place = Arc::clone(&places).try_acquire_owned();
        let over_limit = place.is_err();
        let connection = Connection {
            router: router.clone(),
            over_limit,
            read_timeout: if over_limit { SPARE_READ_TIMEOUT } else { options.read_timeout },
            keep_alive: options.keep_alive,
            activity: Activity::default(),
        };
        let closing = closing.subscribe();
        if over_limit {
            spares.add(|evicted| connection.run_as_spare(socket, closing, evicted, Arc::clone(&refusal))).await;
        } else {
            tokio::spawn(async move {
                connection.run(&mut socket, closing).await;
                drop((socket, place));
            });
        }
    }
}

struct Connection {
    router: Router,
    over_limit: bool,
    read_timeout: Duration,
    keep_alive: Duration,
    activity: Activity,
}

impl Connection {
    async fn run(&self, socket: &mut TcpStream, closing: watch::Receiver<bool>) {
        // Each chunk of a stream is small and should leave at once. A socket that refuses is only slower.
        let _ = socket.set_nodelay(true);
        let activity = &self.activity;
        let is_overdue = tokio::select! {
            biased;
            () = self.exchange(Watched::new(socket, activity), activity, closing) => false,
            () = activity.overdue(self.read_timeout, self.keep_alive) => true,
        };
        let close = async {
            if is_overdue && activity.phase() == Phase::Headers {
                socket.write_all(self.timeout_response().as_bytes()).await?;
            }
            socket.shutdown().await?;
            io::copy(socket, &mut io::sink()).await
        };
        // However it ends, there is no one left to tell.
        let _ = timeout(LINGER, close).await;
    }

    /// If it is evicted before its request has come, it gets `refusal` in advance.
    async fn run_as_spare(
        self,
        mut socket: TcpStream,
        closing: watch::Receiver<bool>,
        evicted: oneshot::Receiver<()>,
        refusal: Arc<str>,
    ) {
        tokio::select! {
            biased;
            () = self.run(&mut socket, closing) => return,
            _ = evicted => {}
        }
        if matches!(self.activity.phase(), Phase::New | Phase::Headers) {
            let _ = socket.try_write(refusal.as_bytes());
        }
    }

    /// Serves requests until either side has had enough.
    async fn exchange(&self, socket: Watched<'_>, activity: &Activity, mut closing: watch::Receiver<bool>) {
        let routes = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|mut request: Request<_>| {
            if self.over_limit {
                request.extensions_mut().insert(OverLimit);
            }
            let answering = activity.answering();
            routes.call(request).map_ok(|response| until_sent(response, answering))
        });
        let mut builder = http1::Builder::new();
        builder.keep_alive(!self.over_limit).max_header_size(MAX_HEADER_BYTES).max_buf_size(BUFFER_BYTES);
        builder.header_read_timeout(None);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            _ = closing.wait_for(|&closing| closing) => {}
        }
        connection.as_mut().graceful_shutdown();
        // An error here is a client that has left, or has not spoken HTTP.
        let _ = connection.await;
    }

    fn timeout_response(&self) -> String {
        let status = StatusCode::REQUEST_TIMEOUT;
        let message = format!("the headers did not come within {:?} (--read-timeout)", self.read_timeout);
        closing_response(status, &ApiError::new(status, message))
    }
}

/// For a connection on which hyper has no request to answer.
fn closing_response(status: StatusCode, error: &ApiError) -> String {
    let body = error.body().to_string();
    let headers = format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
    format!("HTTP/1.1 {status}\r\n{headers}\r\nretry-after: 1\r\n\r\n{body}")
}
