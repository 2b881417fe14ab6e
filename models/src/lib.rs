//! Checkpoints, the decoder's forward pass, and the [`paceline_core::Runner`] that drives it.

mod checkpoint;
mod config;
mod decoder;
mod groups;
mod hub;
mod load;
mod load_options;
mod machine;
mod memory;
mod module;
mod plan;
mod precision;
mod problems;
mod quantised;
mod random_weights;
mod row;
mod runner;
mod source;
mod stack;
pub mod tune;
mod weights;

pub use candle_core::DType;
pub use config::ModelConfig;
pub use hub::{Files, HubOptions, find_model};
pub use load_options::LoadOptions;
pub use machine::default_threads;
pub use paceline_kernels::{Backends, Isa, Processor, check, open_gpu};
pub use precision::{Method, Precision, WeightChoice, Width};
pub use runner::ModelRunner;
