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
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::HttpOptions;
use super::activity::{Activity, Phase, Watched, until_sent};
use crate::error::ApiError;

const MAX_HEADER_BYTES: usize = 64 << 10;
/// For a connection past the limit to send its request.
const SPARE_READ_TIMEOUT: Duration = Duration::from_secs(1);
/// Closing a socket with unread input resets it, and the client would lose a refusal that it has not read yet.
const LINGER: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Marks a request whose connection is past the limit.
#[derive(Clone, Copy)]
pub struct OverLimit;

/// Once `closing` is true, each connection ends after its response. Each holds a receiver of it until then.
pub async fn accept(listener: TcpListener, router: Router, options: HttpOptions, closing: watch::Sender<bool>) {
    let (usual, spare) = (Semaphore::new(options.max_connections), Semaphore::new(HttpOptions::SPARE_CONNECTIONS));
    let (usual, spare) = (Arc::new(usual), Arc::new(spare));
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!("a connection could not be accepted: {error}");
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            }
        };
        let (permit, over_limit) = tokio::select! {
            biased;
            permit = Arc::clone(&usual).acquire_owned() => (permit, false),
            permit = Arc::clone(&spare).acquire_owned() => (permit, true),
        };
        let read_timeout = if over_limit { SPARE_READ_TIMEOUT } else { options.read_timeout };
        let connection =
            Connection { router: router.clone(), over_limit, read_timeout, keep_alive: options.keep_alive };
        let closing = closing.subscribe();
        tokio::spawn(async move {
            connection.run(socket, closing).await;
            drop(permit);
        });
    }
}

struct Connection {
    router: Router,
    over_limit: bool,
    read_timeout: Duration,
    keep_alive: Duration,
}

impl Connection {
    async fn run(self, mut socket: TcpStream, closing: watch::Receiver<bool>) {
        // Each chunk of a stream is small and should leave at once. A socket that refuses is only slower.
        let _ = socket.set_nodelay(true);
        let activity = Activity::default();
        let is_overdue = tokio::select! {
            biased;
            () = self.exchange(Watched::new(&mut socket, &activity), &activity, closing) => false,
            () = activity.overdue(self.read_timeout, self.keep_alive) => true,
        };
        let close = async {
            if is_overdue && activity.phase() == Phase::Headers {
                socket.write_all(self.timeout_response().as_bytes()).await?;
            }
            socket.shutdown().await?;
            io::copy(&mut socket, &mut io::sink()).await
        };
        // However it ends, there is no one left to tell.
        let _ = timeout(LINGER, close).await;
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
        builder.keep_alive(!self.over_limit).max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None);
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
        let body = ApiError::new(status, message).body().to_string();
        let headers = format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
        format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}")
    }
}
