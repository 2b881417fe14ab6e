//! A stand-in for the CUDA driver that interprets PTX on the CPU, for tests. See `docs/gpu-sim.md`.
//!
//! This crate is the inside of Paceline's test suite, not an interface of its own: any release may change it.
//!
//! `ffi` exports NVIDIA's C calls over each [`Device`], which queues work and enforces the driver's rules. A kernel
//! goes from text (`ptx`) to closures (`isa`) to a run (`exec`), and the closures act on a warp's state (`machine`).

#![allow(unsafe_code)]

#[macro_use]
mod error;

mod device;
mod exec;
mod ffi;
mod isa;
mod machine;
mod memory;
mod number;
pub mod oracle;
mod ptx;
mod tensor_map;

pub use device::{
    CaptureMode, Collective, CollectiveKind, Communicator, Config, Defect, Device, Gemm, GemmOptions, Handle,
    LEGACY_STREAM, Matrix, ScaleMode, Scales, lt,
};
pub use error::{Error, Result, Status};
pub use exec::Shape;
pub use machine::Counters;
pub use number::{Float, Rounding};
pub use tensor_map::TensorMap;
