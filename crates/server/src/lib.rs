//! The HTTP API, after OpenAI's and Anthropic's. `request` checks what comes in, `reply` shapes what goes
//! out, and `routes` has one file for each family of routes.

mod error;
mod reply;
mod request;
mod routes;
mod service;

use std::sync::Arc;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;

pub use service::{Overload, ServedModel, Service};

/// Serves until the process ends.
pub async fn serve(listener: TcpListener, service: Service) -> std::io::Result<()> {
    // Each chunk of a stream is small and should leave at once. A socket that refuses is only slower.
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    axum::serve(listener, routes::router(Arc::new(service))).await
}
