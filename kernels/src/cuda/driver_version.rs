//! A driver translates PTX only from its own release of CUDA and earlier ones.

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::sys;
use candle_core::{Result, bail};

/// Each release of CUDA, and the first Linux driver that has it.
const FIRST_DRIVERS: [(u32, u32); 4] = [(12090, 575), (13000, 580), (13010, 590), (13020, 595)];

/// The newest CUDA that the driver runs, as 1000 * major + 10 * minor.
pub fn newest_cuda() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the driver writes one number.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().w()?;
    Ok(version as u32)
}

/// The same as `major.minor`. An error if that is older than this build's.
pub fn check() -> Result<String> {
    let version = newest_cuda()?;
    let found = release(version);
    if version < sys::CUDA_VERSION {
        let built = release(sys::CUDA_VERSION);
        let needed = match FIRST_DRIVERS.iter().find(|&&(cuda, _)| cuda == sys::CUDA_VERSION) {
            Some((_, driver)) => format!("driver {driver} or later"),
            None => format!("a driver for CUDA {built}"),
        };
        let (oldest, oldest_driver) = FIRST_DRIVERS[0];
        let rebuild = match sys::CUDA_VERSION > oldest {
            true => format!(", build with CUDA {} (driver {oldest_driver} or later)", release(oldest)),
            false => String::new(),
        };
        bail!(
            "the NVIDIA driver is too old: it runs CUDA {found}, and this build for CUDA {built} needs {needed}; \
             update the driver{rebuild}, or use --device cpu"
        );
    }
    Ok(found)
}

fn release(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
