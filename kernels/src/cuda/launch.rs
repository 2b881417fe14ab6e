//! From tensors and numbers to a kernel launch.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::cuda_backend::cudarc::driver::sys::CUfunction_attribute;
use candle_core::cuda_backend::cudarc::driver::{CudaFunction, CudaModule, DevicePtr, result};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Result, Storage, Tensor, bail};

use super::device::CudaGpu;
use crate::kernels::expect_form;

/// Of device memory; 0 for none.
pub type Address = u64;

/// The widest load of a kernel.
const ALIGNMENT: Address = 16;

/// Where a tensor of the given form starts.
pub fn address(tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<Address> {
    expect_form(tensor, dtype, shape)?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("a CUDA kernel cannot use {tensor:?}") };
    let start = match &storage.slice {
        CudaStorageSlice::BF16(values) => values.device_ptr(values.stream()).0,
        CudaStorageSlice::F16(values) => values.device_ptr(values.stream()).0,
        CudaStorageSlice::F32(values) => values.device_ptr(values.stream()).0,
        CudaStorageSlice::U8(values) => values.device_ptr(values.stream()).0,
        CudaStorageSlice::U32(values) => values.device_ptr(values.stream()).0,
        _ => bail!("there are no kernels for {dtype:?}"),
    };
    let start = start + (layout.start_offset() * dtype.size_in_bytes()) as Address;
    if !start.is_multiple_of(ALIGNMENT) {
        bail!("{tensor:?} does not start at a multiple of {ALIGNMENT} bytes");
    }
    Ok(start)
}

/// A kernel's parameter. The driver reads as many of its leading bytes as the kernel declares.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Argument([u8; 48]);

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

pub struct Kernel {
    function: CudaFunction,
    shared_bytes: usize,
    gpu: Arc<CudaGpu>,
}

impl Kernel {
    pub fn load(gpu: &Arc<CudaGpu>, module: &Arc<CudaModule>, name: &str) -> Result<Self> {
        Ok(Self { function: module.load_function(name).w()?, shared_bytes: 0, gpu: Arc::clone(gpu) })
    }

    pub fn with_shared_memory(self, bytes: usize) -> Result<Self> {
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.function.set_attribute(limit, bytes as i32).w()?;
        Ok(Self { shared_bytes: bytes, ..self })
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
        self.queue([grid.0, grid.1, 1], [threads.next_multiple_of(32), 1, 1], self.shared_bytes, &mut pointers)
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
        let [grid, block] = [grid, block].map(|sizes| sizes.map(|size| size as u32).into());
        let (function, stream) = (self.function.cu_function(), self.gpu.bound_stream()?);
        // SAFETY: there is a value for each parameter, which is at least as large, and which the driver only reads.
        unsafe { result::launch_kernel(function, grid, block, shared_bytes as u32, stream, values) }.w()
    }
}

macro_rules! arguments {
    ($($value:expr),+ $(,)?) => { [$($crate::cuda::launch::Argument::from($value)),+] };
}
pub(super) use arguments;
