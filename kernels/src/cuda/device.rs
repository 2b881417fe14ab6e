//! One GPU, with the one stream that all work goes through.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda_backend::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda_backend::cudarc::driver::sys::{CUdevice_attribute, CUresult};
use candle_core::cuda_backend::cudarc::driver::{self, CudaContext, CudaModule, CudaStream, DriverError};
use candle_core::cuda_backend::cudarc::nvrtc::Ptx;
use candle_core::cuda_backend::{CudaDevice, WrapErr};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use paceline_core::GpuSensors;

use super::CudaKernels;
use super::launch::{Address, address};
use crate::{Gpu, GpuMemory, Kernels, Setup};

/// What NVIDIA recommends for Hopper. With memory of its own, cuBLAS allocates none during a step.
const CUBLAS_WORKSPACE_BYTES: usize = 32 << 20;

/// As `cuda/modules` lists them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Module {
    Common,
    Tiled,
    Fp8Cores,
}

pub struct CudaGpu {
    pub device: Device,
    pub stream: Arc<CudaStream>,
    pub blas: Arc<CudaBlas>,
    pub multiprocessors: usize,
    pub has_fp8_cores: bool,
    name: String,
    modules: Mutex<HashMap<(Module, DType), Arc<CudaModule>>>,
    _cublas_workspace: Tensor,
}

pub fn open(ordinal: usize) -> Result<Option<Arc<dyn Gpu>>> {
    let count = match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(None),
        count => count.w()? as usize,
    };
    if ordinal >= count {
        bail!("there is no GPU cuda:{ordinal}; this machine has {count}, counted from 0");
    }
    Ok(Some(Arc::new(CudaGpu::new(ordinal)?)))
}

impl CudaGpu {
    fn new(ordinal: usize) -> Result<Self> {
        let cuda = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: there is one stream, which orders all use of memory. The events would break graph capture.
        unsafe { cuda.disable_event_tracking() };
        let (stream, blas, device) = (cuda.cuda_stream(), cuda.cublas_handle(), Device::Cuda(cuda));
        let context = stream.context();
        let (name, (major, minor)) = (context.name().w()?, context.compute_capability().w()?);
        if major < 8 {
            bail!("{name} has compute capability {major}.{minor}; the kernels need 8.0 (Ampere) or later");
        }
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).w()?;

        let workspace = uninitialised(&device, DType::U32, &[CUBLAS_WORKSPACE_BYTES / 4])?;
        let start = address(&workspace, DType::U32, workspace.dims())?;
        // SAFETY: the workspace lives as long as the handle is used.
        unsafe { cublas::sys::cublasSetWorkspace_v2(*blas.handle(), start as _, CUBLAS_WORKSPACE_BYTES) }
            .result()
            .w()?;
        Ok(Self {
            device,
            stream,
            blas,
            multiprocessors: multiprocessors as usize,
            has_fp8_cores: (major, minor) >= (8, 9),
            name,
            modules: Mutex::default(),
            _cublas_workspace: workspace,
        })
    }

    /// The driver's own calls act on the context of the calling thread, which this sets.
    pub fn bound_stream(&self) -> Result<driver::sys::CUstream> {
        self.stream.context().bind_to_thread().w()?;
        Ok(self.stream.cu_stream())
    }

    /// Queues a copy of `from`, for which there must be room at `to`.
    pub fn copy_to(&self, to: Address, from: &Tensor, shape: &[usize]) -> Result<()> {
        let (source, bytes) = (address(from, from.dtype(), shape)?, from.elem_count() * from.dtype().size_in_bytes());
        // SAFETY: both addresses are the device's, and the stream frees memory only after the copy.
        unsafe { driver::result::memcpy_dtod_async(to, source, bytes, self.bound_stream()?) }.w()
    }

    pub fn module(&self, module: Module, dtype: DType) -> Result<Arc<CudaModule>> {
        macro_rules! both_types {
            ($name:literal) => {
                [
                    include_str!(concat!(env!("OUT_DIR"), "/", $name, "_bf16.ptx")),
                    include_str!(concat!(env!("OUT_DIR"), "/", $name, "_f16.ptx")),
                ]
            };
        }
        let (key, mut modules) = ((module, dtype), self.modules.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(module) = modules.get(&key) {
            return Ok(Arc::clone(module));
        }
        let [bf16, f16] = match module {
            Module::Common => both_types!("common"),
            Module::Tiled => both_types!("tiled"),
            Module::Fp8Cores => both_types!("fp8_cores"),
        };
        let ptx = match dtype {
            DType::BF16 => bf16,
            DType::F16 => f16,
            _ => bail!("a GPU runs bfloat16 and float16; choose one with --dtype, or use --device cpu"),
        };
        let module = self.stream.context().load_module(Ptx::from_src(ptx)).map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                Error::msg("the NVIDIA driver is older than the CUDA toolkit of this build; update the driver")
            }
            _ => Error::msg(format!("the driver cannot load the kernels: {error}")),
        })?;
        modules.insert(key, Arc::clone(&module));
        Ok(module)
    }
}

/// For memory that is written before it is read, which the simulator can then check.
pub fn uninitialised(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    // SAFETY: any bits are a valid number, and the host never maps this memory.
    unsafe { Tensor::empty(shape, dtype, device) }
}

impl Gpu for CudaGpu {
    fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Result<GpuMemory> {
        // Freed memory goes back to the device at a synchronisation.
        self.stream.synchronize().w()?;
        let (free, total) = self.stream.context().mem_get_info().w()?;
        Ok(GpuMemory { free: free as u64, total: total as u64 })
    }

    fn sensors(&self) -> Option<GpuSensors> {
        super::sensors::open(self.stream.context())
    }

    fn kernels(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Kernels>> {
        Ok(Box::new(CudaKernels::new(self, setup)?))
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.copy_to(address(to, from.dtype(), from.dims())?, from, from.dims())
    }
}
