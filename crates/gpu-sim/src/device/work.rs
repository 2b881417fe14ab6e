//! What a stream queues, and how each item runs.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{Device, Gemm, Handle};
use crate::exec::Launch;
use crate::{Counters, Result};

pub type Graph = Arc<Vec<Work>>;

/// A place in a stream: the point at which this many of its items have run.
#[derive(Clone, Copy)]
pub struct Position {
    pub stream: Handle,
    pub items: u64,
}

pub enum Work {
    Kernel(Launch),
    Gemm(Gemm),
    Fill {
        to: u64,
        len: usize,
        value: u8,
    },
    /// From pageable memory, which the driver copies during the call.
    Staged {
        to: u64,
        bytes: Vec<u8>,
    },
    FromPinned {
        to: u64,
        from: usize,
        len: usize,
    },
    ToPinned {
        to: usize,
        from: u64,
        len: usize,
    },
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    Free(u64),
    Record(Arc<OnceLock<Instant>>),
    Wait(Position),
    Graph(Graph),
}

impl Device {
    pub(super) fn execute(&mut self, work: &Work, in_graph: bool) -> Result {
        match *work {
            Work::Kernel(ref launch) => {
                self.run_kernel(&launch.kernel.name, in_graph, Some(launch.shape), |device, counters| {
                    device.interpreter.run(launch, &mut device.global, counters)
                })?
            }
            Work::Gemm(ref gemm) => {
                self.run_kernel(gemm.name, in_graph, None, |device, counters| gemm.run(&mut device.global, counters))?;
            }
            Work::Fill { to, len, value } => self.global.fill(to, len, value)?,
            Work::Staged { to, ref bytes } => self.global.write(to, bytes.len())?.copy_from_slice(bytes),
            Work::FromPinned { to, from, len } => {
                self.global.write(to, len)?.copy_from_slice(super::transfer::pinned(&mut self.pinned, from, len)?);
            }
            Work::ToPinned { to, from, len } => {
                super::transfer::pinned(&mut self.pinned, to, len)?
                    .copy_from_slice(&self.global.snapshot(from, len)?.bytes);
            }
            Work::Copy { to, from, len } => self.global.restore(to, &self.global.snapshot(from, len)?)?,
            Work::Free(address) => self.global.free(address),
            Work::Record(ref time) => drop(time.set(Instant::now())),
            Work::Wait(position) => self.run_until(position)?,
            Work::Graph(ref graph) => graph.iter().try_for_each(|work| self.execute(work, true))?,
        }
        Ok(())
    }

    fn run_kernel(
        &mut self,
        name: &str,
        in_graph: bool,
        shape: Option<crate::Shape>,
        run: impl FnOnce(&mut Self, Option<&mut Counters>) -> Result,
    ) -> Result {
        let planted = self.config.fault_file.as_ref().is_some_and(|file| file.exists());
        ensure!(!planted, IllegalAddress, "planted fault: GPU_SIM_FAULT_FILE exists; kernel {name}");
        // Counting takes time, so it is done only for a report.
        let (start, counting, mut counters) = (Instant::now(), self.report.is_on(), Counters::default());
        run(self, counting.then_some(&mut counters))?;
        self.gauges.busy_nanos.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        self.report.kernel(name, in_graph, shape, &counters)
    }
}
