//! A kernel launch and its arguments.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::{result, sys};
use candle_core::{DType, Result};

use super::address::Address;
use super::device::CudaGpu;
use super::modules::Function;

/// A kernel's parameter. The driver reads as many of its leading bytes as the kernel declares.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Argument([u8; 128]);

impl Argument {
    pub fn of<T: Pod>(params: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        let mut argument = Self([0; _]);
        argument.0[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&params));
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

pub struct Kernel<'a> {
    gpu: &'a CudaGpu,
    function: Arc<Function>,
}

impl<'a> Kernel<'a> {
    /// `module` is a line of `cuda/modules`.
    pub fn load(gpu: &'a CudaGpu, module: &'static str, dtype: DType, name: &str) -> Result<Self> {
        Ok(Self { gpu, function: gpu.function(module, dtype, name)? })
    }

    /// How many such blocks a multiprocessor holds at once.
    pub fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        self.gpu.bound_stream()?;
        self.function.resident_blocks(threads, shared_bytes)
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

    /// Launches a kernel whose one parameter is a struct that mirrors `params`.
    pub fn launch_with(
        &self,
        grid: [usize; 3],
        block: [usize; 3],
        shared_bytes: usize,
        params: &impl Pod,
    ) -> Result<()> {
        self.queue(grid, block, shared_bytes, &mut [std::ptr::from_ref(params).cast_mut().cast()])
    }

    /// The same for a kernel with two parameters.
    pub fn launch_with_pair(
        &self,
        grid: [usize; 3],
        block: [usize; 3],
        shared_bytes: usize,
        (first, second): (&impl Pod, &impl Pod),
    ) -> Result<()> {
        let mut values = [std::ptr::from_ref(first).cast_mut().cast(), std::ptr::from_ref(second).cast_mut().cast()];
        self.queue(grid, block, shared_bytes, &mut values)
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
            if !(self.gpu.may_start_early() && self.function.awaits_predecessors) {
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
