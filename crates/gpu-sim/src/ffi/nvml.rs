//! NVML's memory, utilisation and power, of a whole card or of a MIG instance.

use std::ffi::c_char;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::context::{CARD_UUID, INSTANCE_UUID, PCI_BUS_ID, put_text};
use super::launch::string;
use super::{Out, Simulator, attempt, initialize, lock, put, simulator};
use crate::{Handle, Result, Status};

const CARD: Handle = 0x300;
/// Under MIG, the part of the card that CUDA sees.
const INSTANCE: Handle = 0x310;
const INSTANCES_OF_A_CARD: u64 = 7;
const MILLIWATTS: u32 = 75_000;

/// When the utilisation was last asked for, and how many nanoseconds kernels had run by then.
static LAST_SAMPLE: Mutex<Option<(Instant, u64)>> = Mutex::new(None);

/// Returns an `nvmlReturn_t`.
fn nvml(name: &str, call: impl FnOnce() -> Result) -> u32 {
    match attempt(name, call) {
        None => 0,
        Some(Status::NotInitialized) => 1,
        Some(Status::NotSupported) => 3,
        Some(Status::NotFound) => 6,
        Some(_) => 2, // INVALID_ARGUMENT
    }
}

fn about<T>(name: &str, device: Handle, out: Out<T>, answer: impl FnOnce(&Simulator) -> Result<T>) -> u32 {
    nvml(name, || {
        let simulator = simulator()?;
        let known = device == CARD || (device == INSTANCE && simulator.config.mig);
        ensure!(known, InvalidValue, "{device:#x} is not a device");
        put(out, answer(simulator)?)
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
        3 => c"Not Supported",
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
        put(out, CARD)
    })
}

fn uuid_text(prefix: &str, uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    [prefix, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: Out<Handle>) -> u32 {
    nvml("nvmlDeviceGetHandleByUUID", || {
        // SAFETY: the caller gives a C string.
        let uuid = unsafe { string(uuid) }?;
        let is_instance = simulator()?.config.mig && uuid == uuid_text("MIG", INSTANCE_UUID);
        ensure!(is_instance || uuid == uuid_text("GPU", CARD_UUID), NotFound, "no device is {uuid}");
        put(out, if is_instance { INSTANCE } else { CARD })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut u8, len: i32) -> u32 {
    nvml("nvmlSystemGetDriverVersion", || {
        let text = format!("gpu-sim {}", simulator()?.config.driver_version);
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { put_text(out, len, text) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) -> u32 {
    about("nvmlDeviceGetMigMode", device, current, |simulator| {
        ensure!(device == CARD, InvalidValue, "only a whole card has a MIG mode");
        ensure!(simulator.config.arch != 89 || simulator.config.mig, NotSupported, "this card has no MIG");
        let mode = simulator.config.mig.into();
        put(pending, mode).map(|()| mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceIsMigDeviceHandle(device: Handle, out: Out<u32>) -> u32 {
    about("nvmlDeviceIsMigDeviceHandle", device, out, |_| Ok((device == INSTANCE).into()))
}

fn total_free_used(simulator: &Simulator, device: Handle) -> [u64; 3] {
    let parts = if simulator.config.mig && device == CARD { INSTANCES_OF_A_CARD } else { 1 };
    let total = parts * simulator.config.memory_bytes as u64;
    let used = simulator.gauges.used_bytes.load(Relaxed) as u64;
    [total, total - used, used]
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(device: Handle, out: Out<[u64; 3]>) -> u32 {
    about("nvmlDeviceGetMemoryInfo", device, out, |simulator| Ok(total_free_used(simulator, device)))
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
        let [total, free, used] = total_free_used(simulator, device);
        Ok(MemoryV2 { version, total, reserved: 0, free, used })
    })
}

/// The share of the time since the last call that went to kernels.
fn busy_percent(simulator: &Simulator) -> u32 {
    let mut last = lock(&LAST_SAMPLE);
    let now = Instant::now();
    let busy = simulator.gauges.busy_nanos.load(Relaxed);
    let (then, busy_then) = last.replace((now, busy)).unwrap_or((now, busy));
    (100 * u128::from(busy - busy_then) / (now - then).as_nanos().max(1)).min(100) as u32
}

/// The two rates are for kernels and for memory, which are not told apart here.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<[u32; 2]>) -> u32 {
    about("nvmlDeviceGetUtilizationRates", device, out, |simulator| {
        ensure!(!simulator.config.mig, NotSupported, "there is no utilisation under MIG");
        Ok([busy_percent(simulator); 2])
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) -> u32 {
    about("nvmlDeviceGetPowerUsage", device, out, |_| {
        ensure!(device == CARD, NotSupported, "only a whole card has a power reading");
        Ok(MILLIWATTS)
    })
}
