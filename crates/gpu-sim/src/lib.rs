//! A stand-in for the CUDA driver that interprets PTX on the CPU, for tests. See `docs/gpu-sim.md`.
//!
//! `ffi` exports NVIDIA's C calls over one [`Device`], which queues work and enforces the driver's rules. A kernel
//! goes from text (`ptx`) to closures (`isa`) to a run (`exec`).

#![allow(unsafe_code)]

#[macro_use]
mod error;

mod device;
mod exec;
mod ffi;
mod isa;
mod memory;
mod number;
pub mod oracle;
mod ptx;

pub use device::{
    CaptureMode, Config, Defect, Device, Gemm, GemmOptions, Handle, LEGACY_STREAM, Matrix, ScaleMode, Scales, lt,
};
pub use error::{Error, Result, Status};
pub use exec::{Counters, Shape};
pub use number::{Float, Rounding};
