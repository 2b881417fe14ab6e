//! The flags that say where kernels run.

use anyhow::{Result, bail};
use clap::Args;
use paceline_models::{Isa, Processor, default_threads, open_gpu};

use crate::backends::BackendFlags;
use crate::parsers::from_one_to;

#[derive(Args)]
pub struct DeviceFlags {
    /// auto, cpu, cuda or cuda:N; auto takes the first GPU if there is one
    #[arg(long, default_value = "auto", value_parser = device)]
    device: Device,
    /// CPU threads for the model [default: one for each physical core]
    #[arg(long, value_parser = from_one_to(1024))]
    threads: Option<usize>,
    /// The CPU instruction set: portable, avx2, avx512 or avx512-bf16 [default: detected]
    #[arg(long, env = "PACELINE_ISA")]
    isa: Option<Isa>,
    #[command(flatten)]
    pub backends: BackendFlags,
}

#[derive(Clone, Copy)]
enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

impl DeviceFlags {
    pub fn open(&self) -> Result<Processor> {
        let gpu = match self.device {
            Device::Auto => open_gpu(0)?,
            Device::Cpu => None,
            Device::Cuda(ordinal) => open_gpu(ordinal)?,
        };
        match (gpu, self.device, cfg!(feature = "cuda")) {
            (Some(gpu), ..) => return Ok(Processor::Gpu(gpu)),
            (None, Device::Cuda(_), true) => bail!("the CUDA driver finds no GPU; use --device cpu to do without"),
            (None, Device::Cuda(_), false) => {
                bail!("this build has no CUDA support; build with `--features cuda`, or use --device cpu")
            }
            (None, Device::Auto, true) => tracing::warn!("the CUDA driver finds no GPU, so the CPU is used"),
            (None, ..) => {}
        }
        let isa = self.isa.unwrap_or_else(Isa::detect);
        let threads = self.threads.unwrap_or_else(default_threads);
        Ok(Processor::Cpu { isa, threads })
    }
}

fn device(text: &str) -> Result<Device, &'static str> {
    let numbered = |name: &str| name.strip_prefix("cuda:")?.parse().ok().map(Device::Cuda);
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(0)),
        name => numbered(name).ok_or("expected auto, cpu, cuda or cuda:N"),
    }
}
