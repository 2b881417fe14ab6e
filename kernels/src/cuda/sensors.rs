//! Memory, utilisation and power through NVML, which is loaded at run time if it is there.

use std::sync::Arc;

use candle_core::cuda_backend::cudarc::driver::{CudaContext, sys};
use nvml_wrapper::Nvml;
use paceline_core::{GpuReadings, GpuSensors};

pub fn open(context: &CudaContext) -> Option<GpuSensors> {
    // NVML numbers devices in its own way, whatever CUDA_VISIBLE_DEVICES says.
    let uuid = uuid(context)?;
    // Containers have only the versioned name.
    let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()?;
    // A MIG instance has its own memory. NVML has no utilisation or power for it, and the whole card's would mislead.
    let names = ["GPU", "MIG"].map(|kind| format!("{kind}-{uuid}"));
    let name = names.into_iter().find(|name| nvml.device_by_uuid(name.as_str()).is_ok())?;
    Some(Arc::new(move || {
        let Ok(device) = nvml.device_by_uuid(name.as_str()) else { return GpuReadings::default() };
        let memory = device.memory_info().ok();
        GpuReadings {
            memory_used_bytes: memory.as_ref().map(|memory| memory.used as f64),
            memory_total_bytes: memory.as_ref().map(|memory| memory.total as f64),
            utilization: device.utilization_rates().ok().map(|percent| f64::from(percent.gpu) / 100.0),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
        }
    }))
}

/// Under MIG, the instance's.
fn uuid(context: &CudaContext) -> Option<String> {
    let mut bytes = [0u8; 16];
    // SAFETY: the driver's record is 16 bytes.
    unsafe { sys::cuDeviceGetUuid_v2(bytes.as_mut_ptr().cast(), context.cu_device()) }.result().ok()?;
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    Some([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
}
