//! The hot operations of a decoder, once for CPUs and once for CUDA, behind one trait: [`Kernels`].
//!
//! On a CPU, a row's result does not depend on the other rows or on the number of threads: every
//! sum runs in an order that the row alone decides.
#![allow(unsafe_code)]

mod batch;
pub mod check;
mod choice;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod kernels;
mod matrix;
mod processor;
mod setup;

pub use batch::{Batch, Token};
pub use choice::{Choice, Chosen};
pub use cpu::Isa;
pub use kernels::{Kernels, KvCache};
pub use matrix::{Linear, Matrix, MatrixSource};
pub use processor::{Gpu, GpuMemory, Processor, open_gpu};
pub use setup::{Heads, Setup};
