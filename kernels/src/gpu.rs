//! What the rest of the program can ask of a GPU, whether or not this build has CUDA.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use paceline_core::GpuSensors;

use crate::{Kernels, Setup};

pub trait Gpu: Send + Sync {
    fn ordinal(&self) -> usize;

    fn name(&self) -> &str;

    /// What decides which candidates work and how fast: the model, its size, the driver and cuBLASLt.
    fn identity(&self) -> &str;

    /// Makes the host sleep while it waits for the GPU, where it would spin.
    fn sleep_in_waits(&self) -> Result<()>;

    fn memory(&self) -> Result<GpuMemory>;

    /// `None` where NVIDIA's management library is missing.
    fn sensors(&self) -> Option<GpuSensors>;

    fn kernels(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Kernels>>;

    /// Queues the driver's own copy between two tensors with the same number of bytes.
    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()>;
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    pub free: u64,
    pub total: u64,
}
