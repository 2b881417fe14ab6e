//! The commit groups of a warp's `wgmma`s or bulk stores. Each gives its result at once, but holds its registers and
//! the shared memory that it reads until the wait for its group.

use super::{RegisterId, SharedMemory};
use crate::Result;

#[derive(Default)]
pub struct AsyncGroups {
    committed: u64,
    /// The groups below this number have been waited for.
    awaited: u64,
    /// Each operation's group, and the chunks that it reads.
    in_flight: Vec<(u64, Vec<u32>)>,
    /// For each register, how many groups must have been waited for before it is used.
    needed: Vec<u64>,
}

impl AsyncGroups {
    pub fn add(&mut self, chunks: Vec<u32>, accumulators: &[RegisterId]) {
        self.in_flight.push((self.committed, chunks));
        for &register in accumulators {
            self.needed.resize(self.needed.len().max(register + 1), 0);
            self.needed[register] = self.committed + 1;
        }
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// Ends every committed group but the `newest`.
    pub fn wait(&mut self, shared: &mut SharedMemory, newest: u64) {
        self.awaited = self.awaited.max(self.committed.saturating_sub(newest));
        let ended = self.in_flight.partition_point(|&(group, _)| group < self.awaited);
        self.in_flight.drain(..ended).for_each(|(_, chunks)| shared.end_async_reads(&chunks));
    }

    #[inline(always)]
    pub fn check_unused(&self, registers: &[RegisterId]) -> Result {
        let is_held = |&register: &RegisterId| self.needed.get(register).is_some_and(|&groups| groups > self.awaited);
        ensure!(
            self.in_flight.is_empty() || !registers.iter().any(is_held),
            LaunchFailed,
            "missing wait: an accumulator is used before the wgmma.wait_group that covers it"
        );
        Ok(())
    }
}
