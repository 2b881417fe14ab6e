//! The kernels' PTX. A module goes to the driver when one of its kernels is first needed, so one that the driver
//! refuses harms no other.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::sys::CUfunction_attribute;
use candle_core::cuda_backend::cudarc::driver::{CudaContext, CudaFunction, CudaModule};
use candle_core::cuda_backend::cudarc::nvrtc::Ptx;
use candle_core::{DType, Error, Result, bail};

/// The first architecture whose kernels wait for their predecessors themselves, as `cuda/dependent.cuh` describes.
const DEPENDENT_ARCHITECTURE: u32 = 90;

struct Module {
    name: &'static str,
    architecture: u32,
    runs_on_later: bool,
    bf16: &'static str,
    f16: &'static str,
}

impl Module {
    fn runs_on(&self, architecture: u32) -> bool {
        architecture == self.architecture || (self.runs_on_later && architecture > self.architecture)
    }
}

/// The PTX that `build.rs` compiles for each line of `cuda/modules`.
static MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

struct Loaded {
    module: Arc<CudaModule>,
    awaits_predecessors: bool,
    functions: HashMap<String, Arc<Function>>,
}

pub struct Modules {
    context: Arc<CudaContext>,
    architecture: u32,
    loaded: HashMap<(&'static str, DType), Loaded>,
}

pub fn expect_16_bits(dtype: DType) -> Result<()> {
    if !matches!(dtype, DType::BF16 | DType::F16) {
        bail!("a GPU runs bfloat16 and float16; choose one with --dtype, or use --device cpu");
    }
    Ok(())
}

impl Modules {
    pub fn new(context: &Arc<CudaContext>, architecture: u32) -> Self {
        Self { context: Arc::clone(context), architecture, loaded: HashMap::new() }
    }

    pub fn function(&mut self, module: &'static str, dtype: DType, name: &str) -> Result<Arc<Function>> {
        if !self.loaded.contains_key(&(module, dtype)) {
            let loaded = self.load(module, dtype)?;
            self.loaded.insert((module, dtype), loaded);
        }
        let loaded = self.loaded.get_mut(&(module, dtype)).expect("it was just loaded");
        if let Some(function) = loaded.functions.get(name) {
            return Ok(Arc::clone(function));
        }
        let function = Function::new(name, loaded.module.load_function(name).w()?, loaded.awaits_predecessors);
        Ok(Arc::clone(loaded.functions.entry(name.into()).or_insert(Arc::new(function))))
    }

    /// Takes the PTX for the newest architecture that this GPU runs.
    fn load(&self, name: &str, dtype: DType) -> Result<Loaded> {
        let usable = MODULES.iter().filter(|module| module.name == name && module.runs_on(self.architecture));
        let Some(newest) = usable.max_by_key(|module| module.architecture) else {
            bail!("the kernels in {name}.cu do not run on sm_{}", self.architecture);
        };
        let ptx = Ptx::from_src(if dtype == DType::F16 { newest.f16 } else { newest.bf16 });
        let refused = |error| Error::msg(format!("the driver cannot load the kernels in {name}.cu: {error}"));
        Ok(Loaded {
            module: self.context.load_module(ptx).map_err(refused)?,
            awaits_predecessors: newest.architecture >= DEPENDENT_ARCHITECTURE,
            functions: HashMap::new(),
        })
    }
}

/// A kernel that the driver has loaded.
pub struct Function {
    pub name: String,
    pub function: CudaFunction,
    /// Whether it runs `griddepcontrol.wait`, without which it must not be a dependent launch.
    pub awaits_predecessors: bool,
    /// The most dynamic shared memory that the driver has been told of.
    shared_bytes: AtomicUsize,
    /// The occupancy API's answers, by a block's threads and shared bytes.
    resident_blocks: Mutex<HashMap<(usize, usize), usize>>,
}

impl Function {
    fn new(name: &str, function: CudaFunction, awaits_predecessors: bool) -> Self {
        let name = name.into();
        Self { name, function, awaits_predecessors, shared_bytes: 0.into(), resident_blocks: Mutex::default() }
    }

    pub fn allow_shared_memory(&self, bytes: usize) -> Result<()> {
        if bytes > self.shared_bytes.load(Ordering::Relaxed) {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.function.set_attribute(limit, bytes as i32).w()?;
            self.shared_bytes.store(bytes, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Asks the occupancy API once for each size of block.
    pub fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        let mut known = self.resident_blocks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&blocks) = known.get(&(threads, shared_bytes)) {
            return Ok(blocks);
        }
        self.allow_shared_memory(shared_bytes)?;
        let blocks =
            self.function.occupancy_max_active_blocks_per_multiprocessor(threads as u32, shared_bytes, None).w()?;
        Ok(*known.entry((threads, shared_bytes)).or_insert(blocks as usize))
    }
}
