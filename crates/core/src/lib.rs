//! The few records and traits that Paceline's crates share.

mod ids;
mod output;
mod runner;
mod sampling;
mod sensors;
mod step;
mod text_file;

pub use ids::{BlockId, RequestId, SequenceId, TokenId};
pub use output::{EndReason, Output};
pub use runner::{CacheShape, Runner, RunnerError};
pub use sampling::{Sampling, TokenMask};
pub use sensors::{GpuReadings, GpuSensors};
pub use step::{Draw, History, Input, Row, RowOutput, Sampled, Scores, Scoring, Step, StepOutput};
pub use text_file::read_text_file;
