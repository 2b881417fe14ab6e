//! A block's mbarriers, and the arrivals at its named barriers.
//!
//! A phase ends as late as it can, when something looks at it. So bytes beyond those that it expects are noticed, and
//! do not count towards the next phase.

use super::{Knowledge, Landing, SharedMemory};
use crate::{Error, Result};

const MAX_COUNT: u64 = (1 << 20) - 1;
pub const NAMED_BARRIERS: usize = 16;

#[derive(Default)]
struct MBarrier {
    /// None once it has been invalidated.
    address: Option<usize>,
    arrivals: u64,
    ended_phases: u64,
    phase: Phase,
    /// What the ended phases pass on, and their copies that nobody has waited for.
    released: Knowledge,
    landings: Vec<Landing>,
}

#[derive(Default)]
struct Phase {
    arrived: u64,
    expected_bytes: u64,
    copied_bytes: u64,
    knowledge: Knowledge,
    landings: Vec<Landing>,
}

impl MBarrier {
    fn is_full(&self) -> bool {
        self.phase.arrived == self.arrivals
    }

    fn end_phase_if_complete(&mut self) {
        if self.is_full() && self.phase.expected_bytes == self.phase.copied_bytes {
            let mut phase = std::mem::take(&mut self.phase);
            self.released.join(&phase.knowledge);
            self.landings.append(&mut phase.landings);
            self.ended_phases += 1;
        }
    }

    fn wrong_count(&self) -> Box<Error> {
        let Phase { expected_bytes, copied_bytes, .. } = self.phase;
        let at = self.address.unwrap_or_default();
        error!(
            LaunchFailed,
            "wrong byte count: the mbarrier at {at} expects {expected_bytes} bytes, and copies bring {copied_bytes}"
        )
    }

    fn check_excess(&self) -> Result {
        let has_excess = self.is_full() && self.phase.copied_bytes > self.phase.expected_bytes;
        if has_excess { Err(self.wrong_count()) } else { Ok(()) }
    }

    fn check_balance(&self) -> Result {
        let differs = self.is_full() && self.phase.copied_bytes != self.phase.expected_bytes;
        if differs { Err(self.wrong_count()) } else { Ok(()) }
    }
}

/// The warps that have run `bar.arrive`.
#[derive(Default)]
pub struct Arrivals {
    pub threads: u64,
    pub knowledge: Knowledge,
}

#[derive(Default)]
pub struct Barriers {
    mbarriers: Vec<MBarrier>,
    pub named: [Arrivals; NAMED_BARRIERS],
    /// Counts what may end a wait, to tell waiting from a deadlock.
    pub events: u64,
}

impl Barriers {
    pub fn initialise(&mut self, shared: &mut SharedMemory, at: usize, arrivals: u64, lane: usize) -> Result {
        ensure!((1..=MAX_COUNT).contains(&arrivals), IllegalInstruction, "illegal operand: {arrivals} arrivals");
        shared.write(at, arrivals.to_le_bytes(), lane, false)?;
        self.mbarriers.iter_mut().for_each(|old| _ = old.address.take_if(|address| *address == at));
        self.mbarriers.push(MBarrier { address: Some(at), arrivals, ..MBarrier::default() });
        Ok(())
    }

    fn find(&mut self, shared: &SharedMemory, at: usize) -> Result<(usize, &mut MBarrier)> {
        let found = self.mbarriers.iter_mut().enumerate().find(|(_, barrier)| barrier.address == Some(at));
        let found = found.ok_or_else(|| error!(LaunchFailed, "unwritten shared memory: no mbarrier is at {at}"))?;
        shared.check_initialised(at)?;
        Ok(found)
    }

    pub fn invalidate(&mut self, shared: &SharedMemory, at: usize) -> Result {
        let (_, barrier) = self.find(shared, at)?;
        barrier.check_balance()?;
        barrier.address = None;
        Ok(())
    }

    /// Expects `bytes` more, and then arrives `count` times. The phase also passes on the `landings`.
    pub fn arrive(
        &mut self,
        shared: &mut SharedMemory,
        at: usize,
        [bytes, count]: [u64; 2],
        landings: &mut Vec<Landing>,
    ) -> Result {
        self.events += 1;
        let (_, barrier) = self.find(shared, at)?;
        barrier.check_balance()?;
        barrier.end_phase_if_complete();
        let phase = &mut barrier.phase;
        phase.expected_bytes += bytes;
        phase.arrived += count;
        phase.landings.append(landings);
        shared.release(&mut phase.knowledge);
        ensure!(phase.expected_bytes <= MAX_COUNT, IllegalInstruction, "illegal operand: {bytes} bytes are expected");
        ensure!(phase.arrived <= barrier.arrivals, IllegalInstruction, "illegal operand: too many arrivals at {at}");
        barrier.check_excess()
    }

    pub fn add_copy(&mut self, shared: &SharedMemory, at: usize, landings: &mut Vec<Landing>) -> Result {
        self.events += 1;
        let (_, barrier) = self.find(shared, at)?;
        barrier.phase.copied_bytes += landings.iter().map(|landing| landing.len as u64).sum::<u64>();
        barrier.phase.landings.append(landings);
        barrier.check_excess()
    }

    /// Whether the latest phase with this parity has ended.
    pub fn try_wait(&mut self, shared: &mut SharedMemory, at: usize, parity: u64) -> Result<bool> {
        let (index, barrier) = self.find(shared, at)?;
        barrier.end_phase_if_complete();
        if barrier.ended_phases % 2 == parity % 2 {
            return Ok(false);
        }
        if !barrier.landings.is_empty() {
            shared.land_for_barrier(index, &std::mem::take(&mut barrier.landings), &mut barrier.released);
        }
        shared.acquire(&barrier.released);
        Ok(true)
    }

    /// For when no more copies can come.
    pub fn check_byte_counts(&self) -> Result {
        self.mbarriers.iter().try_for_each(MBarrier::check_balance)
    }

    /// Copies that nobody waited for must not look pending to the next block.
    pub fn end_block(self, shared: &mut SharedMemory) {
        let landings = self.mbarriers.iter().flat_map(|barrier| barrier.landings.iter().chain(&barrier.phase.landings));
        landings.for_each(|landing| shared.land(landing.at, landing.len, 0));
    }
}
