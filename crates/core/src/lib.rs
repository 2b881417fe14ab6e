//! The few records and traits that Paceline's crates share.

mod amounts;
mod cache;
mod ids;
mod output;
mod runner;
mod sampling;
mod sensors;
mod step;
mod text_file;

pub use amounts::{parse_dollars, parse_time, parse_time_or_seconds};
pub use cache::{BlockCopy, BlockTable, CacheKind, CacheShape, LayerGroups};
pub use ids::{BlockId, RequestId, SequenceId, TokenId};
pub use output::{Delta, EndReason, Output, Part};
pub use runner::{Runner, RunnerError};
pub use sampling::{MaskPromise, Sampling, TokenMask};
pub use sensors::{GpuReadings, GpuSensors};
pub use step::{Draw, History, Input, Row, RowOutput, Sampled, Scores, Scoring, Step, StepOutput};
pub use text_file::read_text_file;
