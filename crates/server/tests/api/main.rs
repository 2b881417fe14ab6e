//! The server over real sockets, with a mock model whose steps the tests control.

mod chat;
mod dialects;
mod drain;
mod failures;
mod harness;
mod load;
mod mock;
mod reasoning;
mod stats;
mod streams;
mod tools;
