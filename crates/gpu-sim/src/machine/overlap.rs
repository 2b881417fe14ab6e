//! Programmatic dependent launch. Kernels still run one after another here, so a race with a kernel that might
//! still be running on a GPU is found from that kernel's footprint.

use std::collections::BTreeSet;

use super::{Footprint, Mask, WarpRegister, lanes};
use crate::Result;
use crate::memory::allocation_of;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// `ld.global.nc`, which promises that nothing writes the data while the kernel lives.
    ConstantRead,
    Write,
}

/// How far a kernel's `griddepcontrol.wait` holds back the kernel after it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waited {
    /// The kernel can end before its predecessors do.
    #[default]
    Never,
    /// It ends after its predecessors, but the next kernel can start while they run.
    AfterTrigger,
    /// The next kernel cannot start until this one's predecessors have ended.
    BeforeTrigger,
}

/// The kernels that may still be running when a dependent kernel starts, oldest first.
#[derive(Default)]
pub struct InFlight {
    kernels: Vec<Footprint>,
    /// This many of the oldest outlast a wait too, because a kernel after them never waited.
    unawaited: usize,
    /// Covers all that the kernels wrote, so that most reads are cleared at once.
    written_allocations: BTreeSet<usize>,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.kernels.is_empty()
    }

    /// Adds the kernel that the next one depends on.
    pub fn push(&mut self, kernel: Footprint, waited: Waited) {
        match waited {
            Waited::Never => self.unawaited = self.kernels.len(),
            Waited::AfterTrigger => {}
            Waited::BeforeTrigger => self.kernels.truncate(self.unawaited),
        }
        self.written_allocations.extend(kernel.writes.chunk_starts().map(allocation_of));
        self.kernels.push(kernel);
    }

    fn check(&self, access: Access, address: u64, len: u64, has_waited: bool) -> Result {
        let settled = has_waited && access != Access::ConstantRead;
        let rivals = if settled { &self.kernels[..self.unawaited] } else { &self.kernels[..] };
        for Footprint { kernel, reads, writes } in rivals.iter().rev() {
            let theirs = if writes.meets(address, len) {
                "writes"
            } else if access == Access::Write && reads.meets(address, len) {
                "reads"
            } else {
                continue;
            };
            let ours = if access == Access::Write { "write" } else { "read" };
            let when = match (has_waited, settled) {
                (false, _) => "before griddepcontrol.wait",
                (true, false) => "with ld.global.nc, which may be moved above the wait",
                (true, true) => "after a wait for a kernel that itself never waits",
            };
            bail!(LaunchFailed, "missing dependency wait: global {ours} of what {kernel} {theirs}, {when}");
        }
        Ok(())
    }
}

/// Follows one kernel's global accesses.
pub struct Tracker<'a> {
    pub running: &'a InFlight,
    /// Filled only if something will look at it.
    pub footprint: Option<&'a mut Footprint>,
    pub waited: Waited,
}

impl Tracker<'_> {
    /// `waited` has the lanes that are past their wait.
    pub fn note(&mut self, access: Access, addresses: &WarpRegister, len: u64, mask: Mask, waited: Mask) -> Result {
        let all_settled = access != Access::ConstantRead && self.running.unawaited == 0;
        let suspects = if all_settled { mask & !waited } else { mask };
        let mut cleared = None;
        for lane in lanes(suspects) {
            let allocation = allocation_of(addresses[lane]);
            if cleared == Some(allocation) {
                continue;
            }
            if access == Access::Write || self.running.written_allocations.contains(&allocation) {
                self.running.check(access, addresses[lane], len, waited >> lane & 1 == 1)?;
            } else {
                cleared = Some(allocation);
            }
        }
        if let Some(footprint) = &mut self.footprint {
            let bytes = if access == Access::Write { &mut footprint.writes } else { &mut footprint.reads };
            lanes(mask).for_each(|lane| bytes.insert(addresses[lane], len));
        }
        Ok(())
    }
}
