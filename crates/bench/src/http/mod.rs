//! The driver for real servers.

mod address;
mod client;
mod clock;
mod counter;
mod dialect;
mod discover;
mod driver;
mod queue;
mod reply;
mod secrets;
mod sse;
mod target;
mod words;

pub use client::Client;
pub use clock::Clock;
pub use counter::Counter;
pub use dialect::Endpoint;
pub use driver::HttpDriver;
pub use secrets::masked;
pub use target::{Options, Target};
