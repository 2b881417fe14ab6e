//! The kernels' PTX. A module goes to the driver when one of its kernels is first needed, so one that the driver refuses
//! harms no other.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::{CudaContext, CudaModule};
use candle_core::cuda_backend::cudarc::nvrtc::Ptx;
use candle_core::{DType, Error, Result, bail};

use super::launch::Function;

/// The first whose kernels wait for their predecessors themselves, as `cuda/dependent.cuh` describes.
const DEPENDENT_ARCHITECTURE: u32 = 90;

struct Module {
    name: &'static str,
    architecture: u32,
    bf16: &'static str,
    f16: &'static str,
}

/// As `cuda/modules` lists them.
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
        let usable = MODULES.iter().filter(|module| module.name == name && module.architecture <= self.architecture);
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
