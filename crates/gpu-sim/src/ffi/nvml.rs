//! NVML's memory, utilisation and power.

use std::ffi::c_char;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::context::PCI_BUS_ID;
use super::launch::string;
use super::{Out, Simulator, attempt, initialize, lock, put, simulator};
use crate::{Handle, Result, Status};

const DEVICE: Handle = 0x300;
const MILLIWATTS: u32 = 75_000;

/// When the utilisation was last asked for, and how many nanoseconds kernels had run by then.
static LAST_SAMPLE: Mutex<Option<(Instant, u64)>> = Mutex::new(None);

/// Returns an `nvmlReturn_t`.
fn nvml(name: &str, call: impl FnOnce() -> Result) -> u32 {
    match attempt(name, call) {
        None => 0,
        Some(Status::NotInitialized) => 1,
        Some(Status::NotFound) => 6,
        Some(_) => 2, // INVALID_ARGUMENT
    }
}

fn about<T>(name: &str, device: Handle, out: Out<T>, answer: impl FnOnce(&Simulator) -> T) -> u32 {
    nvml(name, || {
        ensure!(device == DEVICE, InvalidValue, "{device:#x} is not a device");
        put(out, answer(simulator()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    nvml("nvmlInit", || initialize().map(|simulator| _ = busy_percent(simulator)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    nvml("nvmlShutdown", || simulator().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        6 => c"Not Found",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, out: Out<Handle>) -> u32 {
    nvml("nvmlDeviceGetHandleByPciBusId", || {
        // SAFETY: the caller gives a C string.
        let id = unsafe { string(id) }?;
        // The domain may have four digits or eight.
        ensure!(id.trim_start_matches('0') == PCI_BUS_ID.trim_start_matches('0'), NotFound, "no device is at {id}");
        put(out, DEVICE)
    })
}

fn total_free_used(simulator: &Simulator) -> [u64; 3] {
    let (total, used) = (simulator.config.memory_bytes as u64, simulator.gauges.used_bytes.load(Relaxed) as u64);
    [total, total - used, used]
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(device: Handle, out: Out<[u64; 3]>) -> u32 {
    about("nvmlDeviceGetMemoryInfo", device, out, total_free_used)
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Out<MemoryV2>) -> u32 {
    let version = out.as_ref().map_or(0, |memory| memory.version);
    about("nvmlDeviceGetMemoryInfo", device, out, |simulator| {
        let [total, free, used] = total_free_used(simulator);
        MemoryV2 { version, total, reserved: 0, free, used }
    })
}

/// The share of the time since the last call that went to kernels.
fn busy_percent(simulator: &Simulator) -> u32 {
    let mut last = lock(&LAST_SAMPLE);
    let (now, busy) = (Instant::now(), simulator.gauges.busy_nanos.load(Relaxed));
    let (then, busy_then) = last.replace((now, busy)).unwrap_or((now, busy));
    (100 * u128::from(busy - busy_then) / (now - then).as_nanos().max(1)).min(100) as u32
}

/// The two rates are for kernels and for memory, which are not told apart here.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<[u32; 2]>) -> u32 {
    about("nvmlDeviceGetUtilizationRates", device, out, |simulator| [busy_percent(simulator); 2])
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) -> u32 {
    about("nvmlDeviceGetPowerUsage", device, out, |_| MILLIWATTS)
}
