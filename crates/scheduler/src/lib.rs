//! Decides who runs next, and records what happened to each request.
//!
//! The scheduler does no I/O and reads no clock: `now` is an argument, a [`Duration`](std::time::Duration)
//! since any fixed moment. A driver calls [`Scheduler::plan`] and, in the same order,
//! [`Scheduler::commit`], with at most two steps between the two.

mod admit;
mod blocks;
mod budget;
mod commit;
mod cost;
mod event;
mod forecast;
mod lengths;
mod pace;
mod pauses;
mod promise;
mod queue;
mod request;
mod scheduler;
mod sequence;
mod snapshot;
mod tenants;
mod timeline;

pub use admit::HeldBack;
pub use commit::RowResult;
pub use cost::{CostModel, Work};
pub use event::{Event, Spent};
pub use pace::Pace;
pub use queue::{OVERDUE_AFTER, Tier};
pub use request::{Prompt, Refusal, Request};
pub use scheduler::{Config, Load, Scheduler};
pub use snapshot::{BadSnapshot, Snapshot};
pub use timeline::{Timeline, TokenTime};
