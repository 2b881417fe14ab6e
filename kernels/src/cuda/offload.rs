//! Copies of KV blocks in pinned host memory, as `[slot][cache]`.
//!
//! One cache's share of a block is too small to keep PCIe busy. So a kernel gathers whole slots in a buffer on the
//! device, and each run of neighbouring slots crosses in one copy.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::{result, sys};
use candle_core::{DType, Error, Result, bail};
use paceline_core::BlockCopy;

use super::address::{Address, address};
use super::device::CudaGpu;
use super::launch::Kernel;
use super::memory::Buffer;
use crate::KvCache;

const BUFFER_BYTES: usize = 16 << 20;
/// The caches, and the blocks, of one launch.
const AT_ONCE: usize = 64;

/// Mirrors the struct in `cuda/offload.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Move {
    caches: [Address; AT_ONCE],
    blocks: [u32; AT_ONCE],
    buffer: Address,
    block_len: u32,
    slot_len: u32,
    restores: u32,
    padding: u32,
}

/// What a [`crate::HostCache`] holds on a GPU.
pub struct Offload {
    /// The address of the pinned memory, which only the driver's copies touch.
    host: usize,
    slots: usize,
    caches: usize,
    block_bytes: usize,
    buffer: Buffer,
    buffer_slots: usize,
    dtype: DType,
    gpu: Arc<CudaGpu>,
}

impl Offload {
    pub fn new(gpu: &Arc<CudaGpu>, dtype: DType, block_bytes: usize, caches: usize, slots: usize) -> Result<Self> {
        let slot_bytes = caches * block_bytes;
        let bytes = slots.saturating_mul(slot_bytes);
        let buffer_slots = (BUFFER_BYTES / slot_bytes).clamp(1, AT_ONCE);
        let buffer = Buffer::new(gpu, buffer_slots * slot_bytes)?;
        // SAFETY: the host never reads this memory.
        let host = unsafe { result::malloc_host(bytes.max(1), 0) }.map_err(|_| {
            let gigabytes = bytes as f64 / 1e9;
            Error::msg(format!("the driver cannot pin {gigabytes:.1} GB of host memory; try a smaller --kv-offload-gb"))
        })?;
        let host = host.expose_provenance();
        Ok(Self { host, slots, caches, block_bytes, buffer, buffer_slots, dtype, gpu: Arc::clone(gpu) })
    }

    pub fn copy(&self, caches: &[KvCache], saves: &[BlockCopy], restores: &[BlockCopy]) -> Result<()> {
        if saves.is_empty() && restores.is_empty() {
            return Ok(());
        }
        let blocks = |cache: &KvCache| cache.memory.elem_count() / self.block_bytes;
        let blocks = caches.iter().map(blocks).min().unwrap_or(0);
        let is_outside = |copy: &BlockCopy| copy.slot >= self.slots || copy.block.index() >= blocks;
        if caches.len() != self.caches || saves.iter().chain(restores).any(is_outside) {
            bail!("a KV block is to be copied from or to a place that does not exist");
        }
        let starts = caches.iter().map(|cache| address(&cache.memory, DType::U8, cache.memory.dims()));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        for saves in by_slot(saves).chunks(self.buffer_slots) {
            self.move_blocks(&starts, saves, false)?;
            self.cross(saves, false)?;
        }
        for restores in by_slot(restores).chunks(self.buffer_slots) {
            self.cross(restores, true)?;
            self.move_blocks(&starts, restores, true)?;
        }
        Ok(())
    }

    /// Between the pool and the buffer.
    fn move_blocks(&self, caches: &[Address], copies: &[BlockCopy], restores: bool) -> Result<()> {
        let mover = Kernel::load(&self.gpu, "basic", self.dtype, "move_blocks")?;
        let block_len = self.block_bytes / 16;
        caches.chunks(AT_ONCE).enumerate().try_for_each(|(index, caches)| {
            let params = Move {
                caches: std::array::from_fn(|at| caches.get(at).copied().unwrap_or(0)),
                blocks: std::array::from_fn(|at| copies.get(at).map_or(0, |copy| copy.block.0)),
                buffer: self.buffer.start + (index * AT_ONCE * self.block_bytes) as Address,
                block_len: block_len as u32,
                slot_len: (self.caches * block_len) as u32,
                restores: restores.into(),
                padding: 0,
            };
            let threads = block_len.next_multiple_of(32).min(512);
            mover.launch_with([copies.len(), caches.len(), 1], [threads, 1, 1], 0, &params)
        })
    }

    /// Between the buffer and the host.
    fn cross(&self, copies: &[BlockCopy], restores: bool) -> Result<()> {
        let slot_bytes = self.caches * self.block_bytes;
        let stream = self.gpu.bound_stream()?;
        let mut device = self.buffer.start;
        for run in copies.chunk_by(|first, second| first.slot + 1 == second.slot) {
            let host = std::ptr::with_exposed_provenance_mut(self.host + run[0].slot * slot_bytes);
            let bytes = run.len() * slot_bytes;
            // SAFETY: both sides have these slots, and the host's are freed only after the stream has finished.
            let outcome = unsafe {
                match restores {
                    true => sys::cuMemcpyHtoDAsync_v2(device, host, bytes, stream),
                    false => sys::cuMemcpyDtoHAsync_v2(host, device, bytes, stream),
                }
            };
            outcome.result().w()?;
            device += bytes as Address;
        }
        Ok(())
    }
}

fn by_slot(copies: &[BlockCopy]) -> Vec<BlockCopy> {
    let mut sorted = copies.to_vec();
    sorted.sort_by_key(|copy| copy.slot);
    sorted
}

impl Drop for Offload {
    fn drop(&mut self) {
        // After a device fault both calls fail, and the memory goes with the process.
        if self.gpu.stream.synchronize().is_ok() {
            // SAFETY: the driver allocated it, and no copy is left that uses it.
            let _ = unsafe { result::free_host(std::ptr::with_exposed_provenance_mut(self.host)) };
        }
    }
}
