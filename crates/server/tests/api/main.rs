//! The server over real sockets, with a mock model whose steps the tests control.

mod agents;
mod chat;
mod dialects;
mod drain;
mod failures;
mod harness;
mod load;
mod mock;
mod reasoning;
mod stats;
mod stored;
mod streams;
mod strict;
mod tools;
