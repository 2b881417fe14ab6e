//! A block's shared memory, with the checks for races and unwritten reads.
//!
//! Warps take turns, each running from one barrier to the next. A clock ticks at every turn and every
//! synchronisation, and each byte is stamped with the time and lane of its last write and read. An access races
//! with a stamp from an earlier turn since the last barrier, or from another lane since the warp last synchronised.
//! In a pipelined kernel, `ordering` knows which of those earlier turns a warp has waited for all the same.

mod ordering;
mod pipelined;

pub use ordering::Knowledge;
use ordering::{Author, Ordering};
use pipelined::ChunkReads;
pub use pipelined::{CHUNK, Landing};

use crate::{Error, Result};

/// A time, with a lane in its low bits.
type Stamp = u32;
const TICK: Stamp = 64;
const SEVERAL_LANES: Stamp = 32;
/// The write stamp of an asynchronous copy that has not been waited for.
const IN_FLIGHT: Stamp = Stamp::MAX;

#[derive(Clone, Copy, Default)]
struct Clock {
    block_start: Stamp,
    last_barrier: Stamp,
    turn_start: Stamp,
    now: Stamp,
}

impl Clock {
    #[inline(always)]
    fn in_earlier_turn(self, stamp: Stamp) -> bool {
        (stamp >= self.last_barrier) & (stamp < self.turn_start)
    }

    #[inline(always)]
    fn by_other_lane(self, stamp: Stamp, lane: usize) -> bool {
        (stamp >= self.now) & (stamp != self.stamp(lane))
    }

    #[inline(always)]
    fn stamp(self, lane: usize) -> Stamp {
        self.now + lane as Stamp
    }
}

#[derive(Default)]
pub struct SharedMemory {
    bytes: Vec<u8>,
    writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    size: usize,
    clock: Clock,
    /// Only in a pipelined kernel.
    ordering: Option<Ordering>,
    chunks: ChunkReads,
}

impl SharedMemory {
    /// Memory is usually not cleared between blocks, since a stamp from before the block's start means "unwritten".
    pub fn start_block(&mut self, size: usize) {
        if size > self.bytes.len() || self.clock.now > Stamp::MAX / 8 {
            *self = Self { bytes: vec![0; size], writes: vec![0; size], reads: vec![0; size], ..Self::default() };
        }
        self.size = size;
        self.ordering = None;
        self.pass_barrier();
        self.clock.block_start = self.clock.now;
    }

    pub fn pass_barrier(&mut self) {
        self.clock.now += TICK;
        self.clock.last_barrier = self.clock.now;
    }

    pub fn start_turn(&mut self, warp: usize) {
        self.clock.turn_start = self.clock.now + TICK;
        self.clock.now += 2 * TICK;
        if let Some(ordering) = &mut self.ordering {
            ordering.warp = warp;
            ordering.hand_over(Author { agent: warp as u16, is_async: false }, self.clock.turn_start);
        }
    }

    #[inline(always)]
    fn by_other_warp(&self, stamp: Stamp) -> bool {
        self.clock.in_earlier_turn(stamp) && self.ordering.as_ref().is_none_or(|ordering| !ordering.follows(stamp))
    }

    #[inline(always)]
    fn races(&self, stamp: Stamp, lane: usize) -> bool {
        self.by_other_warp(stamp) | self.clock.by_other_lane(stamp, lane)
    }

    pub fn sync_warp(&mut self) {
        self.clock.now += TICK;
    }

    /// Whether the block has synchronised so often that the clock is about to run out.
    pub fn is_overdue(&self) -> bool {
        self.clock.now > Stamp::MAX / 2
    }

    #[inline(always)]
    fn check_bounds(&self, at: usize, len: usize, verb: &str) -> Result {
        let size = self.size;
        ensure!(at + len <= size, IllegalAddress, "out-of-bounds shared {verb} of {len} bytes at {at} of {size}");
        Ok(())
    }

    /// Whether all `N` bytes have the same stamps, so that one check is enough.
    #[inline(always)]
    fn stamped_alike<const N: usize>(&self, at: usize) -> bool {
        let writes = &self.writes[at..][..N];
        let reads = &self.reads[at..][..N];
        let mut differences = 0;
        for (write, read) in writes.iter().zip(reads) {
            differences |= (write ^ writes[0]) | (read ^ reads[0]);
        }
        differences == 0
    }

    /// Returns the byte's new read stamp: that of whichever reader a later write would race with.
    #[inline(always)]
    fn check_read(&self, at: usize, lane: usize) -> Result<Stamp> {
        let clock = self.clock;
        let write = self.writes[at];
        let read = self.reads[at];
        if write < clock.block_start || self.races(write, lane) {
            return Err(self.fault(at, "read", "write", write));
        }
        let reader = if clock.by_other_lane(read, lane) { clock.now + SEVERAL_LANES } else { clock.stamp(lane) };
        Ok(if self.by_other_warp(read) { read } else { reader })
    }

    #[inline(never)]
    fn check_reads(&mut self, at: usize, len: usize, lane: usize) -> Result {
        for at in at..at + len {
            self.reads[at] = self.check_read(at, lane)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn read<const N: usize>(&mut self, at: usize, lane: usize) -> Result<[u8; N]> {
        self.check_bounds(at, N, "read")?;
        if self.stamped_alike::<N>(at) {
            let reader = self.check_read(at, lane)?;
            self.reads[at..][..N].fill(reader);
        } else {
            self.check_reads(at, N, lane)?;
        }
        if self.ordering.is_some() {
            self.note_read(at, N);
        }
        Ok(self.bytes[at..][..N].try_into().expect("N bytes"))
    }

    /// An asynchronous write stores its bytes at once, since nothing may look at them until `land`.
    #[inline(always)]
    pub fn write<const N: usize>(&mut self, at: usize, value: [u8; N], lane: usize, asynchronous: bool) -> Result {
        self.check_bounds(at, N, "write")?;
        if self.ordering.is_some() {
            self.check_readers(at, N)?;
        }
        let clock = self.clock;
        let plain =
            self.stamped_alike::<N>(at) && !self.races(self.writes[at], lane) && !self.races(self.reads[at], lane);
        let stamp = if plain { clock.stamp(lane) } else { self.check_write(at, &value, lane, asynchronous)? };
        self.writes[at..][..N].fill(if asynchronous { IN_FLIGHT } else { stamp });
        self.bytes[at..][..N].copy_from_slice(&value);
        Ok(())
    }

    /// Returns the stamp for the write.
    #[inline(never)]
    fn check_write(&self, at: usize, value: &[u8], lane: usize, asynchronous: bool) -> Result<Stamp> {
        let clock = self.clock;
        let mut new = self.clock.stamp(lane);
        for (at, &byte) in (at..).zip(value) {
            let write = self.writes[at];
            let read = self.reads[at];
            let Some((earlier, stamp)) =
                [("write", write), ("read", read)].into_iter().find(|&(_, s)| self.races(s, lane))
            else {
                continue;
            };
            // Compilers let several threads store the same value, which comes out the same in any order.
            if write < clock.last_barrier || self.bytes[at] != byte || (write == IN_FLIGHT && !asynchronous) {
                return Err(self.fault(at, "write", earlier, stamp));
            }
            // Any lane of this warp may be one of the writers, so let all of them read.
            new = clock.turn_start;
        }
        Ok(new)
    }

    #[inline(always)]
    pub fn land(&mut self, at: usize, len: usize, lane: usize) {
        self.writes[at..][..len].fill(self.clock.stamp(lane));
    }

    /// The word that an atomic updates. Atomics race with plain writes, but not with each other.
    pub fn atomic(&mut self, at: usize, len: usize, lane: usize) -> Result<&mut [u8]> {
        self.check_bounds(at, len, "atomic")?;
        self.check_reads(at, len, lane)?;
        Ok(&mut self.bytes[at..][..len])
    }

    #[cold]
    fn fault(&self, at: usize, verb: &str, earlier: &str, stamp: Stamp) -> Box<Error> {
        if stamp == IN_FLIGHT {
            error!(LaunchFailed, "missing wait: shared {verb} at {at} before the wait for the copy that fills it")
        } else if stamp < self.clock.block_start {
            error!(LaunchFailed, "unwritten shared memory: read at {at}, with no write and barrier before it")
        } else {
            let other = if self.by_other_warp(stamp) { "warp" } else { "lane of the warp" };
            error!(LaunchFailed, "missing barrier: shared {verb} at {at} races with a {earlier} by another {other}")
        }
    }
}
