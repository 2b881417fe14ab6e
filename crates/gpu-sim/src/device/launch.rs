//! Modules, functions and the limits on a launch.

use std::collections::HashMap;
use std::sync::Arc;

use super::config::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS, REGISTERS, RESERVED_SHARED_BYTES};
use super::work::Work;
use super::{Defect, Device, Handle};
use crate::exec::Launch;
use crate::isa::Kernel;
use crate::ptx::{Module, Space};
use crate::{Result, Shape};

const MAX_PARAM_BYTES: usize = 32764;
/// A guess at the registers of a thread, since only `ptxas` knows.
const THREAD_REGISTERS: usize = 128;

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
        let ptx = Module::scan(text)?;
        let arch = self.config.arch;
        ensure!(ptx.target <= arch, InvalidPtx, "the PTX is for sm_{}, and the device is sm_{arch}", ptx.target);
        ensure!(
            !ptx.is_for_target_only || ptx.target == arch,
            InvalidPtx,
            "the PTX is for sm_{}a, and the device is sm_{arch}",
            ptx.target
        );
        let newest = self.config.newest_ptx();
        ensure!(
            ptx.version <= newest,
            UnsupportedPtxVersion,
            "PTX {:?} is newer than the driver's {newest:?}",
            ptx.version
        );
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
        let shared = decoded.static_shared_bytes;
        let params = decoded.params.last().map_or(0, |last| last.end);
        ensure!(shared <= DEFAULT_SHARED_BYTES, InvalidPtx, "kernel {name} has {shared} bytes of static shared memory");
        ensure!(params <= MAX_PARAM_BYTES, InvalidPtx, "kernel {name} has {params} bytes of parameters");
        Ok(kernel.insert(Arc::new(decoded)).clone())
    }

    pub fn parameter_sizes(&mut self, function: Handle) -> Result<Vec<usize>> {
        Ok(self.kernel(function)?.params.iter().map(|span| span.len()).collect())
    }

    pub fn allow_dynamic_shared(&mut self, function: Handle, bytes: usize) -> Result {
        let most = self.config.limits().block_shared_bytes - self.kernel(function)?.static_shared_bytes;
        ensure!(bytes <= most, InvalidValue, "launch limit: {bytes} bytes of dynamic shared memory, of at most {most}");
        self.functions.get(function)?.max_dynamic_shared = Some(bytes);
        Ok(())
    }

    /// How many blocks of this size a multiprocessor holds at once.
    pub fn resident_blocks(&mut self, function: Handle, threads: usize, dynamic_shared_bytes: usize) -> Result<usize> {
        ensure!(threads > 0, InvalidValue, "a block of no threads");
        let kernel = self.kernel(function)?;
        let shape = Shape { grid: [1; 3], block: [threads as u32, 1, 1], dynamic_shared_bytes };
        if check_resources(&kernel, shape, self.functions.get(function)?.max_dynamic_shared).is_err() {
            return Ok(0);
        }
        let limits = self.config.limits();
        let threads = threads.next_multiple_of(32);
        // Launch bounds make the compiler use no more registers than let the promised blocks fit.
        let promised_threads = kernel.max_threads.map_or(threads, |most| (most * kernel.min_blocks) as usize);
        let registers = THREAD_REGISTERS.min(REGISTERS / promised_threads).max(1);
        let shared_bytes = kernel.static_shared_bytes + dynamic_shared_bytes + RESERVED_SHARED_BYTES;
        let by_shared = (limits.block_shared_bytes + RESERVED_SHARED_BYTES) / shared_bytes.next_multiple_of(128);
        let by_threads = limits.resident_threads.min(REGISTERS / registers) / threads;
        Ok(limits.resident_blocks.min(by_shared).min(by_threads))
    }

    pub fn launch(&mut self, function: Handle, shape: Shape, arguments: &[impl AsRef<[u8]>], stream: Handle) -> Result {
        let launch = self.prepare_launch(function, shape, arguments)?;
        self.enqueue(stream, Work::Kernel(launch))
    }

    /// A launch that may start before the kernel ahead of it in the stream has ended.
    pub fn launch_dependent(
        &mut self,
        function: Handle,
        shape: Shape,
        arguments: &[impl AsRef<[u8]>],
        stream: Handle,
    ) -> Result {
        let arch = self.config.arch;
        ensure!(arch >= 90, NotSupported, "a dependent launch needs sm_90, and the device is sm_{arch}");
        let launch = self.prepare_launch(function, shape, arguments)?;
        self.enqueue(stream, Work::Kernel(Launch { dependent: true, ..launch }))
    }

    fn prepare_launch(&mut self, function: Handle, shape: Shape, arguments: &[impl AsRef<[u8]>]) -> Result<Launch> {
        let kernel = self.kernel(function)?;
        let refused = self.config.has(Defect::Refuse, &kernel.name);
        ensure!(!refused, LaunchOutOfResources, "planted refusal of kernel {}", kernel.name);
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
        Ok(Launch { kernel, shape, params, dependent: false })
    }
}

fn check_limits(kernel: &Kernel, shape: Shape, max_dynamic_shared: Option<usize>) -> Result {
    let Shape { grid, block, .. } = shape;
    let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
    ensure!(within(grid, MAX_GRID), InvalidValue, "launch limit: a grid of {grid:?}");
    ensure!(within(block, MAX_BLOCK), InvalidValue, "launch limit: a block of {block:?}");
    let required = kernel.required_block.unwrap_or(block);
    ensure!(block == required, InvalidValue, "launch limit: a block of {block:?}, not the required {required:?}");
    check_resources(kernel, shape, max_dynamic_shared)
}

fn check_resources(kernel: &Kernel, shape: Shape, max_dynamic_shared: Option<usize>) -> Result {
    let Shape { block, dynamic_shared_bytes: bytes, .. } = shape;
    let most = kernel.max_threads.map_or(MAX_THREADS, |most| MAX_THREADS.min(most as usize));
    ensure!(shape.threads() <= most, InvalidValue, "launch limit: a block of {block:?}, over {most} threads");
    let most = max_dynamic_shared.unwrap_or(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes);
    ensure!(bytes <= most, InvalidValue, "launch limit: {bytes} bytes of dynamic shared memory, with {most} allowed");
    Ok(())
}
