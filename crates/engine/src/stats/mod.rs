//! The recent past, for `/stats` and the dashboard.
//!
//! Under the engine's lock, [`History`] adds the scheduler's events to one tally for each second, and a
//! [`Snapshot`] only takes references to them. [`Stats`] is worked out from that after the lock is released.

mod diagnosis;
mod distribution;
mod gaps;
mod history;
mod live;
mod recent;
mod report;
mod series;
mod slowest;
mod spend;
mod stalls;
mod tally;

use std::sync::Arc;
use std::time::Duration;

use paceline_core::CacheShape;
use paceline_scheduler::{Load, Pace, Speculation};

pub use self::history::{History, LONGEST_WINDOW, Window};
pub use self::live::Live;
pub use self::recent::Recent;
pub use self::report::Stats;
pub use self::stalls::ExplainedRequest;
use crate::record::Record;
use crate::{Failure, Identity};

/// What does not change while the engine runs.
pub struct Setup {
    pub identity: Identity,
    pub pace: Pace,
    pub cache: CacheShape,
    pub speculation: Option<Speculation>,
    pub hourly_cost: Option<f64>,
}

pub struct Snapshot {
    pub window: Window,
    pub load: Load,
    pub offload_usage: f64,
    pub live: Live,
    /// How long the step that is running has taken so far.
    pub step_so_far: Duration,
    /// Newest first.
    pub recent: Vec<Arc<Record>>,
    /// Of the window, slowest first.
    pub slowest: Vec<Arc<Record>>,
    /// Why the engine takes no new requests.
    pub closed: Option<Failure>,
    /// The requests that are on their way to the queue.
    pub preparing: usize,
    pub scheduler: paceline_scheduler::Snapshot,
}

#[cfg(test)]
mod tests;
