//! The simulated GPU's make, and the files that tests watch it through.

use std::path::PathBuf;

use crate::Result;

#[derive(Clone)]
pub struct Config {
    /// The compute capability: 80 or 89.
    pub arch: u32,
    pub memory_bytes: usize,
    pub multiprocessors: u32,
    pub report: Option<PathBuf>,
    pub calls: Option<PathBuf>,
    /// Kernels fault once this file exists.
    pub fault_file: Option<PathBuf>,
}

pub const MAX_THREADS: usize = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The shared memory that a block gets without opting in.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

impl Default for Config {
    fn default() -> Self {
        Self { arch: 89, memory_bytes: 2048 << 20, multiprocessors: 8, report: None, calls: None, fault_file: None }
    }
}

impl Config {
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let number = |name| {
            let parse =
                |value: String| value.parse().map_err(|_| error!(InvalidValue, "{name}={value} is not a number"));
            variable(name).map(parse).transpose()
        };
        let default = Self::default();
        Ok(Self {
            arch: number("GPU_SIM_ARCH")?.unwrap_or(default.arch),
            memory_bytes: number("GPU_SIM_MEMORY_MB")?.map_or(default.memory_bytes, |mb: u32| (mb as usize) << 20),
            multiprocessors: number("GPU_SIM_MULTIPROCESSORS")?.unwrap_or(default.multiprocessors).max(1),
            report: variable("GPU_SIM_REPORT").map(PathBuf::from),
            calls: variable("GPU_SIM_CALLS").map(PathBuf::from),
            fault_file: variable("GPU_SIM_FAULT_FILE").map(PathBuf::from),
        })
    }

    pub(crate) fn max_shared_bytes(&self) -> usize {
        if self.arch == 80 { 163 << 10 } else { 99 << 10 }
    }

    /// By the numbers of `CUdevice_attribute`.
    pub(crate) fn attribute(&self, attribute: u32) -> Result<u32> {
        const RESERVED_SHARED_BYTES: u32 = 1024;
        let by_arch = |sm_80, sm_89| if self.arch == 80 { sm_80 } else { sm_89 };
        Ok(match attribute {
            1 => MAX_THREADS as u32,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED_BYTES as u32,
            10 => 32,         // warp size
            12 | 82 => 65536, // registers of a block, and of a multiprocessor
            16 => self.multiprocessors,
            18 => 0,                           // integrated
            38 => by_arch(40 << 20, 48 << 20), // L2 bytes, as in an A100 and an L4
            39 => by_arch(2048, 1536),         // threads of a multiprocessor
            41 | 115 => 1,                     // unified addressing, memory pools
            75 => self.arch / 10,
            76 => self.arch % 10,
            81 => self.max_shared_bytes() as u32 + RESERVED_SHARED_BYTES,
            97 => self.max_shared_bytes() as u32,
            106 => by_arch(32, 24), // blocks of a multiprocessor
            111 => RESERVED_SHARED_BYTES,
            _ => bail!(NotSupported, "device attribute {attribute} is not implemented"),
        })
    }
}
