//! Decides who runs next, and records what happened to each request.
//!
//! This crate is the inside of the `paceline` program, not an interface of its own: any release may change it.
//!
//! The scheduler does no I/O and reads no clock: `now` is an argument, a [`Duration`](std::time::Duration)
//! since any fixed moment. A driver calls [`Scheduler::schedule`] and, in the same order,
//! [`Scheduler::commit`], with at most two steps between the two.

mod admission;
mod batch;
mod budget;
mod cache;
mod config;
mod cost;
mod drafter;
mod fair_share;
mod forecast;
mod hot_map;
mod overload;
mod pipeline;
mod prefetch;
mod queue;
mod record;
mod request;
mod scheduler;
mod sequences;
mod speculator;
mod targets;
mod tokens;

pub use admission::HeldBack;
pub use config::{Config, Pace, Speculation};
pub use cost::{CostModel, DraftWork, Work};
pub use hot_map::HotMap;
pub use prefetch::prefetch;
pub use queue::OVERDUE_AFTER;
pub use record::{Event, Spent, Timeline, TokenTime, Waits};
pub use request::{Prompt, Refusal, Request, TenantLimits, Tier};
pub use scheduler::{BadSnapshot, Load, RowResult, Scheduler, Snapshot};
pub use sequences::TenantLoad;
