//! The server over real sockets, with a mock model whose steps the tests control.

mod failures;
mod harness;
mod load;
mod mock;
mod stats;
mod streams;
