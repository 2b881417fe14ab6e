//! From tensors and numbers to a kernel launch.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use candle_core::cuda_backend::cudarc::driver::sys::{self, CUfunction_attribute};
use candle_core::cuda_backend::cudarc::driver::{CudaFunction, CudaSlice, DevicePtr, result};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Result, Storage, Tensor, bail};

use super::device::CudaGpu;
use crate::kernels::expect_form;

/// Of device memory; 0 for none.
pub type Address = u64;

/// The widest load of a kernel.
pub const ALIGNMENT: Address = 16;

/// Where a tensor of the given form starts.
pub fn address(tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<Address> {
    expect_form(tensor, dtype, shape)?;
    let (start, _) = extent(tensor)?;
    if !start.is_multiple_of(ALIGNMENT) {
        bail!("{tensor:?} does not start at a multiple of {ALIGNMENT} bytes");
    }
    Ok(start)
}

/// Whether a matrix's allocation goes on for `rows` from its first.
pub fn has_room_for_rows(matrix: &Tensor, rows: usize) -> Result<bool> {
    let (_, values) = extent(matrix)?;
    Ok(values >= rows * matrix.dim(1)?)
}

/// Where a tensor starts, and how many values its allocation has from there on.
fn extent(tensor: &Tensor) -> Result<(Address, usize)> {
    fn after<T>(values: &CudaSlice<T>, offset: usize) -> (Address, usize) {
        (values.device_ptr(values.stream()).0 + (offset * size_of::<T>()) as Address, values.len() - offset)
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("a CUDA kernel cannot use {tensor:?}") };
    Ok(match &storage.slice {
        CudaStorageSlice::BF16(values) => after(values, layout.start_offset()),
        CudaStorageSlice::F16(values) => after(values, layout.start_offset()),
        CudaStorageSlice::F32(values) => after(values, layout.start_offset()),
        CudaStorageSlice::U8(values) => after(values, layout.start_offset()),
        CudaStorageSlice::U32(values) => after(values, layout.start_offset()),
        _ => bail!("there are no kernels for {:?}", tensor.dtype()),
    })
}

/// A kernel's parameter. The driver reads as many of its leading bytes as the kernel declares.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Argument([u8; 80]);

impl Argument {
    pub fn of<T: Pod>(record: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        let mut argument = Self([0; _]);
        argument.0[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&record));
        argument
    }
}

impl From<Address> for Argument {
    fn from(address: Address) -> Self {
        Self::of(address)
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::of(count as u32)
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::of(number)
    }
}

pub struct Function {
    name: String,
    function: CudaFunction,
    awaits_predecessors: bool,
    /// The most dynamic shared memory that the driver has been told of.
    shared_bytes: AtomicUsize,
    /// By threads and shared bytes.
    resident_blocks: Mutex<HashMap<(usize, usize), usize>>,
}

impl Function {
    pub fn new(name: &str, function: CudaFunction, awaits_predecessors: bool) -> Self {
        let name = name.into();
        Self { name, function, awaits_predecessors, shared_bytes: 0.into(), resident_blocks: Mutex::default() }
    }

    fn allow_shared_memory(&self, bytes: usize) -> Result<()> {
        if bytes > self.shared_bytes.load(Ordering::Relaxed) {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.function.set_attribute(limit, bytes as i32).w()?;
            self.shared_bytes.store(bytes, Ordering::Relaxed);
        }
        Ok(())
    }
}

pub struct Kernel<'a> {
    gpu: &'a CudaGpu,
    function: Arc<Function>,
}

impl<'a> Kernel<'a> {
    pub fn new(gpu: &'a CudaGpu, function: Arc<Function>) -> Self {
        Self { gpu, function }
    }

    /// How many such blocks a multiprocessor holds at once.
    pub fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        let mut known = self.function.resident_blocks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&blocks) = known.get(&(threads, shared_bytes)) {
            return Ok(blocks);
        }
        self.gpu.bound_stream()?;
        self.function.allow_shared_memory(shared_bytes)?;
        let function = &self.function.function;
        let blocks = function.occupancy_max_active_blocks_per_multiprocessor(threads as u32, shared_bytes, None).w()?;
        Ok(*known.entry((threads, shared_bytes)).or_insert(blocks as usize))
    }

    /// `threads` is rounded up to whole warps. The arguments must match the kernel's parameters; since
    /// addresses are the device's, a wrong one cannot harm the host.
    pub fn launch<const N: usize>(
        &self,
        grid: (usize, usize),
        threads: usize,
        mut arguments: [Argument; N],
    ) -> Result<()> {
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        self.queue([grid.0, grid.1, 1], [threads.next_multiple_of(32), 1, 1], 0, &mut pointers)
    }

    /// For a kernel whose one parameter mirrors `record`.
    pub fn launch_record(
        &self,
        grid: [usize; 3],
        block: [usize; 3],
        shared_bytes: usize,
        record: &impl Pod,
    ) -> Result<()> {
        self.queue(grid, block, shared_bytes, &mut [std::ptr::from_ref(record).cast_mut().cast()])
    }

    fn queue(
        &self,
        grid: [usize; 3],
        block: [usize; 3],
        shared_bytes: usize,
        values: &mut [*mut c_void],
    ) -> Result<()> {
        let [grid, block] = [grid, block].map(|sizes| sizes.map(|size| size as u32));
        let function = self.function.function.cu_function();
        self.function.allow_shared_memory(shared_bytes)?;
        let shared_bytes = shared_bytes as u32;
        self.gpu.queue(&self.function.name, |stream| {
            if !(self.function.awaits_predecessors && self.gpu.launches_dependents) {
                // SAFETY: there is a value for each parameter, which is at least as large, and which is only read.
                return unsafe {
                    result::launch_kernel(function, grid.into(), block.into(), shared_bytes, stream, values)
                }
                .w();
            }
            let mut dependent = sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { pad: [0; 64] },
            };
            dependent.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: grid[0],
                gridDimY: grid[1],
                gridDimZ: grid[2],
                blockDimX: block[0],
                blockDimY: block[1],
                blockDimZ: block[2],
                sharedMemBytes: shared_bytes,
                hStream: stream,
                attrs: &raw mut dependent,
                numAttrs: 1,
            };
            // SAFETY: as above, and the configuration is read before the call returns.
            let status = unsafe {
                sys::cuLaunchKernelEx(&raw const config, function, values.as_mut_ptr(), std::ptr::null_mut())
            };
            status.result().w()
        })
    }
}

macro_rules! arguments {
    ($($value:expr),+ $(,)?) => { [$($crate::cuda::launch::Argument::from($value)),+] };
}
pub(super) use arguments;
