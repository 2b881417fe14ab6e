//! Shared memory in a kernel whose warps synchronise in groups, and in which TMA and `wgmma` read and write it too.
//! Those two go through the async proxy, in aligned chunks of 16 bytes.

use super::ordering::{Author, Knowledge, MAX_WARPS, Ordering};
use super::{IN_FLIGHT, SharedMemory, Stamp, TICK};
use crate::Result;
use crate::machine::{Mask, lanes};

pub const CHUNK: usize = 16;
/// Marks a read of all of a chunk, in the bits that a stamp has for the lane.
const WHOLE: Stamp = 1;

/// A byte remembers one reader. That is not enough where a writer may have waited for only some of them.
#[derive(Default)]
pub struct ChunkReads {
    /// `[chunk][warp]`
    latest: Vec<Stamp>,
    /// How many asynchronous reads of each chunk have not been waited for.
    in_flight: Vec<u16>,
}

/// Bytes that a copy has written, and that nothing may look at yet.
pub struct Landing {
    pub at: usize,
    pub len: usize,
    /// From TMA, and not from `cp.async`.
    pub is_async: bool,
}

impl SharedMemory {
    /// Follows `start_block`.
    pub fn start_pipelined(&mut self, warps: usize) {
        let chunks = self.size.div_ceil(CHUNK);
        self.ordering = Some(Ordering::new(warps, self.clock.block_start));
        self.chunks.latest.resize(self.chunks.latest.len().max(chunks * warps), 0);
        self.chunks.in_flight.clear();
        self.chunks.in_flight.resize(chunks, 0);
    }

    fn ordering(&mut self) -> &mut Ordering {
        self.ordering.as_mut().expect("the kernel is pipelined")
    }

    fn knowledge(&mut self, warp: usize) -> &mut Knowledge {
        self.sync_warp();
        let now = self.clock.now;
        let knowledge = &mut self.ordering().warps[warp];
        knowledge.see(warp, now);
        knowledge
    }

    /// Passes on all that the running warp has done and has waited for.
    pub fn release(&mut self, to: &mut Knowledge) {
        let warp = self.ordering().warp;
        to.join(self.knowledge(warp));
    }

    pub fn acquire(&mut self, from: &Knowledge) {
        let warp = self.ordering().warp;
        self.knowledge(warp).join(from);
    }

    /// A barrier for some warps. `joint` comes from those that only arrived.
    pub fn meet(&mut self, warps: Mask, mut joint: Knowledge) {
        if self.ordering.is_some() {
            lanes(warps).for_each(|warp| joint.join(self.knowledge(warp)));
            lanes(warps).for_each(|warp| self.ordering().warps[warp].clone_from(&joint));
        }
    }

    pub fn fence_proxy(&mut self) {
        if let Some(Ordering { warp, .. }) = self.ordering {
            self.knowledge(warp).fence();
        }
    }

    /// Makes an mbarrier's copies visible to whoever acquires `released`.
    pub fn land_for_barrier(&mut self, barrier: usize, landings: &[Landing], released: &mut Knowledge) {
        let agent = MAX_WARPS + barrier;
        for is_async in [false, true] {
            self.sync_warp();
            let now = self.clock.now;
            self.ordering().hand_over(Author { agent: agent as u16, is_async }, now);
            for landing in landings.iter().filter(|landing| landing.is_async == is_async) {
                self.land(landing.at, landing.len, 0);
            }
        }
        released.see(agent, self.clock.now + TICK);
        let warp = self.ordering().warp;
        self.start_turn(warp);
    }

    #[inline(never)]
    pub(super) fn note_read(&mut self, at: usize, len: usize) {
        let Some(Ordering { warp, warps, .. }) = &self.ordering else { return };
        self.chunks.latest[at / CHUNK * warps.len() + warp] = self.clock.now + if len == CHUNK { WHOLE } else { 0 };
    }

    #[inline(never)]
    pub(super) fn check_readers(&self, at: usize, len: usize) -> Result {
        let Some(ordering) = &self.ordering else { return Ok(()) };
        ensure!(
            self.chunks.in_flight[at / CHUNK] == 0,
            LaunchFailed,
            "missing wait: shared write at {at} before the wait for the wgmma or bulk copy that reads it"
        );
        let warps = ordering.warps.len();
        for (warp, &read) in self.chunks.latest[at / CHUNK * warps..][..warps].iter().enumerate() {
            let overlaps = read >= self.clock.last_barrier && (len == CHUNK || read & WHOLE != 0);
            ensure!(
                !overlaps || ordering.follows_agent(warp, read),
                LaunchFailed,
                "missing barrier: shared write at {at} races with a read by another warp"
            );
        }
        Ok(())
    }

    /// The different write stamps of a chunk, of which there is usually one.
    fn writes_of(&self, at: usize) -> &[Stamp] {
        let writes = &self.writes[at..][..CHUNK];
        let differences = writes.iter().fold(0, |all, write| all | write ^ writes[0]);
        if differences == 0 { &writes[..1] } else { writes }
    }

    /// The read lasts until `end_async_reads` is given the chunk, which is added to `chunks`.
    pub fn read_async(&mut self, at: usize, chunks: &mut Vec<u32>) -> Result<[u8; CHUNK]> {
        self.check_bounds(at, CHUNK, "read")?;
        for &write in self.writes_of(at) {
            if write < self.clock.block_start || write == IN_FLIGHT || self.by_other_warp(write) {
                return Err(self.fault(at, "read", "write", write));
            }
            ensure!(
                self.ordering.as_ref().is_some_and(|ordering| ordering.is_fenced(write)),
                LaunchFailed,
                "missing proxy fence: wgmma or a bulk copy reads shared memory at {at}, with no fence.proxy.async \
                 after the store to it"
            );
        }
        self.chunks.in_flight[at / CHUNK] += 1;
        chunks.push((at / CHUNK) as u32);
        Ok(self.bytes[at..][..CHUNK].try_into().expect("a chunk"))
    }

    pub fn end_async_reads(&mut self, chunks: &[u32]) {
        for &chunk in chunks {
            self.chunks.in_flight[chunk as usize] -= 1;
            self.note_read(chunk as usize * CHUNK, CHUNK);
        }
    }

    pub fn write_async(&mut self, at: usize, value: &[u8; CHUNK]) -> Result {
        self.check_bounds(at, CHUNK, "write")?;
        self.check_readers(at, CHUNK)?;
        if let Some(&write) = self.writes_of(at).iter().find(|&&write| write == IN_FLIGHT || self.by_other_warp(write))
        {
            return Err(self.fault(at, "write", "write", write));
        }
        self.writes[at..][..CHUNK].fill(IN_FLIGHT);
        self.bytes[at..][..CHUNK].copy_from_slice(value);
        Ok(())
    }

    /// An mbarrier is used only after its initialisation, and is otherwise free of races.
    pub fn check_initialised(&self, at: usize) -> Result {
        let write = self.writes[at];
        if self.by_other_warp(write) { Err(self.fault(at, "mbarrier operation", "write", write)) } else { Ok(()) }
    }
}
