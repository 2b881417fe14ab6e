//! Measures any OpenAI-compatible server from outside, and predicts Paceline on a virtual clock.
//!
//! A `workload` says what is sent when. A driver (`http`, or the `simulation`) plays it, and gives one `record` of each
//! request. `summary` turns those into a run's figures, `experiment` chooses the runs, and `write` presents them.

pub mod bench;
mod experiment;
mod flags;
mod goal;
mod http;
pub mod plan;
mod quality;
mod record;
mod report;
mod search;
mod simulation;
mod summary;
mod text;
pub mod trace;
mod warnings;
mod workload;
mod write;

/// How a command that did not fail came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// By Ctrl-C. What was measured until then has been written.
    Interrupted,
}

impl Ending {
    /// As shells report a command that Ctrl-C has ended.
    pub const INTERRUPTED_STATUS: u8 = 130;
}
