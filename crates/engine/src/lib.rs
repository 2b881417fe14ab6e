//! Runs the scheduler and a [`paceline_core::Runner`] on a thread of their own, and turns the
//! scheduler's events into metrics and into each client's updates.

mod engine;
mod metrics;
mod state;
mod step_loop;
mod update;
mod warm_up;

pub use engine::{Engine, Options, SubmitError, Updates};
pub use metrics::Identity;
pub use paceline_scheduler::{
    Config, CostModel, Load, Pace, Prompt, Refusal, Request, Tier, Timeline, TokenTime, Work,
};
pub use update::{Failure, Update};
pub use warm_up::warm_up;
