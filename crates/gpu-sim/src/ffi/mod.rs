//! NVIDIA's C calls, over the devices of the whole process. `scripts/gpu-sim` adds refusals for those missing here.
//!
//! Each has the safety contract of the call that it stands in for. Where the pointer is to one value, it is taken
//! as an `Option<&mut T>`, which has the same ABI.

#![allow(non_snake_case)]

mod context;
mod cublas;
mod cublas_lt;
mod curand;
mod launch;
mod lt_descriptors;
mod memory;
mod nccl;
mod nvml;
mod peers;
mod stream;
mod tensor_map;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::device::Gauges;
use crate::{Config, Device, Handle, LEGACY_STREAM, Result, Status};

type Out<'a, T> = Option<&'a mut T>;

struct Simulator {
    config: Config,
    gpus: Vec<Gpu>,
}

struct Gpu {
    device: Mutex<Device>,
    // These two can be read while a kernel holds the device.
    config: Config,
    gauges: Arc<Gauges>,
}

impl Simulator {
    fn gpu(&self, ordinal: usize) -> Result<&Gpu> {
        self.gpus.get(ordinal).ok_or_else(|| error!(InvalidDevice, "there is no device {ordinal}"))
    }
}

static SIMULATOR: OnceLock<Result<Simulator>> = OnceLock::new();

thread_local! {
    /// The device whose context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

fn initialize() -> Result<&'static Simulator> {
    SIMULATOR.get_or_init(|| {
        let config = Config::from_env()?;
        let gpu = |ordinal| {
            let device = Device::new(config.of_device(ordinal))?;
            Ok(Gpu { config: device.config.clone(), gauges: device.gauges.clone(), device: Mutex::new(device) })
        };
        Ok(Simulator { gpus: (0..config.devices).map(gpu).collect::<Result<_>>()?, config })
    });
    simulator()
}

fn simulator() -> Result<&'static Simulator> {
    SIMULATOR.get().ok_or_else(|| error!(NotInitialized, "cuInit has not been called"))?.as_ref().map_err(Clone::clone)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn put<T>(out: Out<T>, value: T) -> Result {
    *out.ok_or_else(|| error!(InvalidValue, "a result pointer is null"))? = value;
    Ok(())
}

fn or_default(stream: Handle) -> Handle {
    if stream == 0 { LEGACY_STREAM } else { stream }
}

/// Runs a call and prints why it failed, if it does.
fn attempt(name: &str, call: impl FnOnce() -> Result) -> Option<Status> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| bail!(Unknown, "the simulator panicked"));
    let error = outcome.err()?;
    // A fault comes back from every later call, and is worth printing once.
    if error.status != Status::NotReady && context::remember(&error) {
        eprintln!("gpu-sim: {name}: {error}");
    }
    Some(error.status)
}

fn with_context(call: impl FnOnce(&mut Device) -> Result) -> Result {
    simulator()?;
    on_device(CURRENT.get().ok_or_else(|| error!(InvalidContext, "this thread has no current context"))?, call)
}

fn on_device(ordinal: usize, call: impl FnOnce(&mut Device) -> Result) -> Result {
    let mut device = lock(&simulator()?.gpu(ordinal)?.device);
    device.check_alive()?;
    catch_unwind(AssertUnwindSafe(|| call(&mut device))).unwrap_or_else(|_| {
        device.fault = Some(error!(Unknown, "the simulator panicked"));
        device.check_alive()
    })
}

/// A driver call that needs no context.
fn query(name: &str, call: impl FnOnce(&Config) -> Result) -> u32 {
    attempt(name, || call(&simulator()?.config)).map_or(0, |status| status as u32)
}

/// A driver call on the current context that may answer "not ready".
fn poll(name: &str, call: impl FnOnce(&mut Device) -> Result) -> u32 {
    query(name, |_| peers::without_waiting(call))
}

/// A driver call on the current context that runs no queued work.
fn driver(name: &str, call: impl FnOnce(&mut Device) -> Result) -> u32 {
    query(name, |_| with_context(call))
}

/// A driver call that goes into `GPU_SIM_CALLS`.
fn logged(name: &str, call: impl FnOnce(&mut Device) -> Result) -> u32 {
    driver(name, |device| device.calls.call(name, false).and_then(|()| call(device)))
}

/// A driver call that may wait for queued work. It is made again after each collective that had to wait, and never
/// returns from a planted hang.
fn blocking(name: &str, call: impl FnMut(&mut Device) -> Result) -> u32 {
    query(name, |_| match peers::waiting(call) {
        Err(hang) if hang.status == Status::NotReady => {
            eprintln!("gpu-sim: {name}: {hang}");
            loop {
                std::thread::park();
            }
        }
        outcome => outcome,
    })
}

/// A [`blocking`] call that goes into `GPU_SIM_CALLS`.
fn logged_wait(name: &str, call: impl FnMut(&mut Device) -> Result) -> u32 {
    match driver(name, |device| device.calls.call(name, true)) {
        0 => blocking(name, call),
        failure => failure,
    }
}
