//! The HTTP API, after OpenAI's and Anthropic's. `http` has the connections and what every request passes first,
//! `request` checks what comes in, `reply` shapes what goes out, and `routes` has one file for each family of routes.

mod error;
mod http;
mod lifecycle;
mod quota;
mod reply;
mod request;
mod routes;
mod service;

pub use http::{Cors, HttpOptions};
pub use lifecycle::Server;
pub use routes::StoreLimits;
pub use service::{ApiOptions, Overload, ServedModel, Service};
