//! The hot operations of a decoder, as in-place candle ops on tensors that were allocated at start.
//!
//! [`Kernels`] has one method for each operation, whatever the device. Each is a candle op in `ops`
//! whose `cpu_fwd` hands plain slices to `cpu`. Activations are `f32` rows, one for each token.
//!
//! On a CPU, a row's result does not depend on the other rows or on the number of threads: every
//! sum runs in an order that the row alone decides.
#![allow(unsafe_code)]

mod batch;
mod cache;
mod cpu;
mod matrix;
mod ops;

use candle_core::{DType, Device, Result, Tensor};

pub use batch::Batch;
pub use cache::{Heads, KvCache};
pub use cpu::Isa;
pub use matrix::{Matrix, MatrixSource};
pub use ops::{Choice, Chosen, Write};

/// A device, with the threads and working memory that its kernels use.
pub struct Kernels {
    device: Device,
    cpu: cpu::Cpu,
}

impl Kernels {
    /// Kernels that run on the calling thread and `threads - 1` others.
    pub fn cpu(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { device: Device::Cpu, cpu: cpu::Cpu::new(isa, threads)? })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A zeroed `f32` buffer, which takes memory only where it is written.
    pub fn activations(&self, rows: usize, width: usize) -> Result<Tensor> {
        cpu::memory::zeroed(DType::F32, rows * width, cpu::memory::Pages::Small)?.reshape((rows, width))
    }
}
