//! What an instruction can reach: one warp's registers, and memory.

mod barriers;
mod counters;
mod footprint;
mod groups;
mod overlap;
mod shared;

pub use barriers::{Barriers, NAMED_BARRIERS};
pub use counters::Counters;
pub use footprint::{ByteSet, Footprint};
pub use groups::AsyncGroups;
pub use overlap::{Access, InFlight, Tracker, Waited};
pub use shared::{CHUNK, Knowledge, Landing, SharedMemory};

use crate::Result;
use crate::memory::GlobalMemory;

/// A register across a warp. Bits above a value's type may hold anything, and a predicate is bit 0.
pub type WarpRegister = [u64; 32];
/// A bit for each lane.
pub type Mask = u32;
/// The index of a register. Constants and special registers have rows too.
pub type RegisterId = usize;

#[inline(always)]
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}

/// One `cp.async` of a warp.
pub struct AsyncCopy {
    pub targets: [u32; 32],
    pub len: usize,
    pub in_flight: Mask,
    /// How many groups each lane had committed before it.
    pub groups: [u32; 32],
}

#[derive(Default)]
pub struct WarpMemory {
    /// Its place in the block.
    pub index: usize,
    pub registers: Vec<WarpRegister>,
    /// The lanes' local memories, one after another.
    pub local: Vec<u8>,
    pub copies: Vec<AsyncCopy>,
    pub committed_groups: [u32; 32],
    /// Its `wgmma`s, and its bulk copies to global memory.
    pub products: AsyncGroups,
    pub stores: AsyncGroups,
    /// The lanes that have run `griddepcontrol.wait`, or have synchronised with one that has.
    pub waited: Mask,
    /// Whether a lane let the next kernel start before it had waited.
    pub triggered_early: bool,
}

pub struct Machine<'a, 't> {
    pub warp: &'a mut WarpMemory,
    pub shared: &'a mut SharedMemory,
    pub barriers: &'a mut Barriers,
    pub global: &'a mut GlobalMemory,
    pub params: &'a [u8],
    pub counters: Option<&'a mut Counters>,
    pub tracker: Option<&'a mut Tracker<'t>>,
}

impl Machine<'_, '_> {
    /// Notes an access of `len` bytes of global memory by each lane in `mask`.
    #[inline(always)]
    pub fn track(&mut self, access: Access, addresses: &WarpRegister, len: usize, mask: Mask) -> Result {
        let Some(tracker) = &mut self.tracker else { return Ok(()) };
        tracker.note(access, addresses, len as u64, mask, self.warp.waited)
    }

    /// Notes and counts a bulk copy's access.
    pub fn track_range(&mut self, access: Access, start: u64, len: usize, lane: usize) -> Result {
        let end = start + len as u64;
        if let Some(counters) = &mut self.counters {
            counters.global_range(access, start..end);
        }
        let mut at = start;
        while at < end && self.tracker.is_some() {
            let piece = (64 - at % 64).min(end - at);
            self.track(access, &[at; 32], piece as usize, 1 << lane)?;
            at += piece;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn get(&self, row: RegisterId) -> &WarpRegister {
        &self.warp.registers[row]
    }

    #[inline(always)]
    pub fn set(&mut self, row: RegisterId, values: &WarpRegister, mask: Mask) {
        let register = &mut self.warp.registers[row];
        if mask == Mask::MAX {
            *register = *values;
        } else {
            lanes(mask).for_each(|lane| register[lane] = values[lane]);
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn holds(&self, (row, negated): (RegisterId, bool)) -> Mask {
        let mut mask = 0;
        let values = self.get(row);
        for (lane, &value) in values.iter().enumerate() {
            mask |= (value as Mask & 1) << lane;
        }
        if negated { !mask } else { mask }
    }
}

/// A decoded instruction, to be run for the lanes in a mask.
pub type Op = Box<dyn Fn(&mut Machine, Mask) -> Result + Send + Sync>;

/// Boxes `f`, compiled for wide vectors if the CPU has them. Mark `f` `#[inline(always)]` for that to reach it.
pub fn op(f: impl Fn(&mut Machine, Mask) -> Result + Send + Sync + 'static) -> Op {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        #[allow(clippy::redundant_closure, reason = "the new closure inherits the target features")]
        fn wide(f: impl Fn(&mut Machine, Mask) -> Result + Send + Sync + 'static) -> Op {
            Box::new(move |machine, mask| f(machine, mask))
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has both features.
            return unsafe { wide(f) };
        }
    }
    Box::new(f)
}

/// Sets `target` to `f` of the sources in each lane. `f` sees inactive lanes too, so it must not panic.
pub fn lanewise<const N: usize>(
    target: RegisterId,
    sources: [RegisterId; N],
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Op {
    op(
        #[inline(always)]
        move |machine, mask| {
            let inputs = sources.map(|row| machine.get(row));
            let mut values = [0; 32];
            for (lane, value) in values.iter_mut().enumerate() {
                *value = f(std::array::from_fn(|index| inputs[index][lane]));
            }
            machine.set(target, &values, mask);
            Ok(())
        },
    )
}
