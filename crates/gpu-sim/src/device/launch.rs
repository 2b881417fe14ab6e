//! Modules, functions and the limits on a launch.

use std::collections::HashMap;
use std::sync::Arc;

use super::config::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use super::work::Work;
use super::{Device, Handle};
use crate::exec::Launch;
use crate::isa::Kernel;
use crate::ptx::{Module, Space};
use crate::{Result, Shape};

const MAX_PARAM_BYTES: usize = 32764;

pub struct LoadedModule {
    ptx: Module,
    globals: HashMap<String, u64>,
    functions: HashMap<String, Handle>,
}

pub struct Function {
    module: Handle,
    name: String,
    /// Decoded on first use: a module may hold hundreds of kernels, with instructions that we never need.
    kernel: Option<Arc<Kernel>>,
    max_dynamic_shared: Option<usize>,
}

impl Device {
    pub fn load_module(&mut self, text: &str) -> Result<Handle> {
        let (ptx, arch) = (Module::scan(text)?, self.config.arch);
        ensure!(ptx.target <= arch, InvalidPtx, "the PTX is for sm_{}, and the device is sm_{arch}", ptx.target);
        let mut globals = HashMap::new();
        for variable in ptx.variables.iter().filter(|variable| variable.space == Space::Global && variable.size > 0) {
            let address = self.reserve(variable.size)?;
            self.global.write(address, variable.size)?[..variable.initial.len()].copy_from_slice(&variable.initial);
            globals.insert(variable.name.clone(), address);
        }
        Ok(self.modules.add(LoadedModule { ptx, globals, functions: HashMap::new() }))
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        let module = self.modules.remove(module)?;
        module.functions.into_values().try_for_each(|function| self.functions.remove(function).map(drop))?;
        module.globals.into_values().try_for_each(|address| self.free(address))
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let LoadedModule { ptx, functions, .. } = self.modules.get(module)?;
        ensure!(ptx.has_entry(name), NotFound, "the module has no kernel {name}");
        let new = || self.functions.add(Function { module, name: name.into(), kernel: None, max_dynamic_shared: None });
        Ok(*functions.entry(name.into()).or_insert_with(new))
    }

    fn kernel(&mut self, function: Handle) -> Result<Arc<Kernel>> {
        let Function { module, name, kernel, .. } = self.functions.get(function)?;
        if let Some(kernel) = kernel {
            return Ok(kernel.clone());
        }
        let module = self.modules.get(*module)?;
        let decoded = Kernel::decode(&module.ptx, name, &module.globals)?;
        let (shared, params) = (decoded.static_shared_bytes, decoded.params.last().map_or(0, |last| last.end));
        ensure!(shared <= DEFAULT_SHARED_BYTES, InvalidPtx, "kernel {name} has {shared} bytes of static shared memory");
        ensure!(params <= MAX_PARAM_BYTES, InvalidPtx, "kernel {name} has {params} bytes of parameters");
        Ok(kernel.insert(Arc::new(decoded)).clone())
    }

    pub fn parameter_sizes(&mut self, function: Handle) -> Result<Vec<usize>> {
        Ok(self.kernel(function)?.params.iter().map(|span| span.len()).collect())
    }

    pub fn allow_dynamic_shared(&mut self, function: Handle, bytes: usize) -> Result {
        let most = self.config.max_shared_bytes() - self.kernel(function)?.static_shared_bytes;
        ensure!(bytes <= most, InvalidValue, "launch limit: {bytes} bytes of dynamic shared memory, of at most {most}");
        self.functions.get(function)?.max_dynamic_shared = Some(bytes);
        Ok(())
    }

    pub fn launch(&mut self, function: Handle, shape: Shape, arguments: &[impl AsRef<[u8]>], stream: Handle) -> Result {
        let kernel = self.kernel(function)?;
        let max_dynamic_shared = self.functions.get(function)?.max_dynamic_shared;
        check_limits(&kernel, shape, max_dynamic_shared)
            .map_err(|error| error.at(format_args!("kernel {}", kernel.name)))?;
        let fit = kernel.params.iter().map(|span| span.len()).eq(arguments.iter().map(|bytes| bytes.as_ref().len()));
        ensure!(fit, InvalidValue, "the arguments do not match the parameters of kernel {}", kernel.name);
        let mut params = Vec::new();
        for (span, bytes) in kernel.params.iter().zip(arguments) {
            params.resize(span.start, 0);
            params.extend(bytes.as_ref());
        }
        self.enqueue(stream, Work::Kernel(Launch { kernel, shape, params }))
    }
}

fn check_limits(kernel: &Kernel, shape: Shape, max_dynamic_shared: Option<usize>) -> Result {
    let Shape { grid, block, dynamic_shared_bytes: bytes } = shape;
    let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
    ensure!(within(grid, MAX_GRID), InvalidValue, "launch limit: a grid of {grid:?}");
    ensure!(within(block, MAX_BLOCK), InvalidValue, "launch limit: a block of {block:?}");
    let most = kernel.max_threads.map_or(MAX_THREADS, |most| MAX_THREADS.min(most as usize));
    ensure!(shape.threads() <= most, InvalidValue, "launch limit: a block of {block:?}, over {most} threads");
    let required = kernel.required_block.unwrap_or(block);
    ensure!(block == required, InvalidValue, "launch limit: a block of {block:?}, not the required {required:?}");
    let most = max_dynamic_shared.unwrap_or(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes);
    ensure!(bytes <= most, InvalidValue, "launch limit: {bytes} bytes of dynamic shared memory, with {most} allowed");
    Ok(())
}
