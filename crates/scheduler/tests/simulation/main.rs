//! The scheduler on a virtual clock, against a device that checks every read of its KV cache.

mod device;
mod order;
mod pacing;
mod properties;
mod scenarios;
mod world;
