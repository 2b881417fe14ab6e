//! Checkpoints, the decoder's forward pass, and the [`paceline_core::Runner`] that drives it.

mod checkpoint;
mod config;
mod decoder;
mod hub;
mod machine;
mod rope;
mod runner;
mod weights;

pub use candle_core::DType;
pub use config::ModelConfig;
pub use hub::find_model;
pub use machine::default_threads;
pub use paceline_kernels::Isa;
pub use runner::{LoadOptions, ModelRunner};
