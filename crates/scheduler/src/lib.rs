//! Decides who runs next, and records what happened to each request.
//!
//! The scheduler does no I/O and reads no clock: `now` is an argument, a [`Duration`](std::time::Duration)
//! since any fixed moment. A driver calls [`Scheduler::plan`] and, in the same order,
//! [`Scheduler::commit`], with at most two steps between the two.

mod admit;
mod arrival;
mod blocks;
mod budget;
mod commit;
mod cost;
mod event;
mod forecast;
mod host;
mod hot_map;
mod keep;
mod key;
mod lanes;
mod lengths;
mod lookup;
mod pace;
mod pauses;
mod promise;
mod queue;
mod request;
mod scheduler;
mod sequence;
mod shelf;
mod snapshot;
mod speculate;
mod suspend;
mod tables;
mod tenants;
mod text;
mod timeline;
mod work;

pub use admit::HeldBack;
pub use commit::RowResult;
pub use cost::CostModel;
pub use event::{Event, Spent};
pub use hot_map::HotMap;
pub use pace::Pace;
pub use queue::{OVERDUE_AFTER, Tier};
pub use request::{Prompt, Refusal, Request};
pub use scheduler::{Config, Load, Scheduler};
pub use snapshot::{BadSnapshot, Snapshot};
pub use speculate::Speculation;
pub use timeline::{Timeline, TokenTime};
pub use work::Work;
