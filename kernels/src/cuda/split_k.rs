//! The workspace of a split-K matmul, in which several blocks each sum a part of an output's inputs.

use candle_core::Result;

use super::device::CudaGpu;
use super::memory::Buffer;

/// For each multiprocessor: the partial sums of the largest block.
pub const PARTIAL_BYTES: usize = 128 << 10;
/// The partial sums of the smallest warp.
const WARP_SUMS_BYTES: usize = 2048;

pub struct SplitKWorkspace {
    pub partials: Buffer,
    /// Counts the warps that have finished, so that the last one can add up the parts.
    pub arrivals: Buffer,
}

impl SplitKWorkspace {
    pub fn new(gpu: &CudaGpu) -> Result<Self> {
        let bytes = gpu.multiprocessors * PARTIAL_BYTES;
        Ok(Self { partials: Buffer::new(gpu, bytes)?, arrivals: Buffer::counters(gpu, bytes / WARP_SUMS_BYTES)? })
    }
}
