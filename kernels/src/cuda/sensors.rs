//! Memory, utilisation and power through NVML, which is loaded at run time if it is there.

use std::ffi::CStr;
use std::sync::Arc;

use candle_core::cuda_backend::cudarc::driver::{CudaContext, sys};
use nvml_wrapper::Nvml;
use paceline_core::{GpuReadings, GpuSensors};

pub fn open(context: &CudaContext) -> Option<GpuSensors> {
    // NVML numbers devices in its own way, whatever CUDA_VISIBLE_DEVICES says.
    let bus_id = bus_id(context)?;
    // Containers have only the versioned name.
    let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()?;
    Some(Arc::new(move || {
        let Ok(device) = nvml.device_by_pci_bus_id(bus_id.as_str()) else { return GpuReadings::default() };
        let memory = device.memory_info().ok();
        GpuReadings {
            memory_used_bytes: memory.as_ref().map(|memory| memory.used as f64),
            memory_total_bytes: memory.as_ref().map(|memory| memory.total as f64),
            utilization: device.utilization_rates().ok().map(|percent| f64::from(percent.gpu) / 100.0),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
        }
    }))
}

fn bus_id(context: &CudaContext) -> Option<String> {
    let mut text = [0u8; 32];
    // SAFETY: the driver writes at most the given length.
    unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, context.cu_device()) }
        .result()
        .ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_owned())
}
