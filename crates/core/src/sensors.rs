//! A GPU's memory, utilisation and power, for the metrics.

use std::sync::Arc;

/// Reads a GPU's state now, from any thread and without waiting for a step.
pub type GpuSensors = Arc<dyn Fn() -> GpuReadings + Send + Sync>;

/// A reading is `None` if the device does not report it.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuReadings {
    pub memory_used_bytes: Option<f64>,
    pub memory_total_bytes: Option<f64>,
    /// The share of recent time in which a kernel ran, from 0 to 1.
    pub utilization: Option<f64>,
    pub power_watts: Option<f64>,
}
