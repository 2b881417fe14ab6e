//! Checkpoints, the decoder's forward pass, and the [`paceline_core::Runner`] that drives it.

mod checkpoint;
mod config;
mod decoder;
mod hub;
mod load;
mod machine;
mod memory;
mod random_weights;
mod rope;
mod row;
mod runner;
mod weights;

pub use candle_core::DType;
pub use config::ModelConfig;
pub use hub::{Files, find_model};
pub use load::{LoadOptions, Precision};
pub use machine::default_threads;
pub use paceline_kernels::{Isa, Processor, check, open_gpu};
pub use runner::ModelRunner;
