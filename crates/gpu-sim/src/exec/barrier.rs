//! Named barriers, for a whole block or for some of its warps.

use super::warp::{Flow, Waiting};
use crate::Error;
use crate::machine::{Barriers, Mask, SharedMemory, WarpMemory, lanes};

type Warp = (Flow, WarpMemory);

fn warps_where(warps: &[Warp], holds: impl Fn(&Flow) -> bool) -> Mask {
    let chosen = warps.iter().enumerate().filter(|(_, (flow, _))| !flow.groups.is_empty() && holds(flow));
    chosen.fold(0, |all, (index, _)| all | 1 << index)
}

fn stands_at(flow: &Flow, barrier: Waiting) -> bool {
    flow.groups.iter().all(|group| group.waiting == barrier)
}

/// Lets the warps go on whose barrier has all its threads, and says whether there were any.
pub fn open_barriers(warps: &mut [Warp], shared: &mut SharedMemory, barriers: &mut Barriers) -> bool {
    let running = warps_where(warps, |_| true);
    let mut has_opened = false;
    for index in lanes(running) {
        let barrier @ Waiting::AtBarrier { id, threads } = warps[index].0.groups[0].waiting else { continue };
        let waiting = warps_where(warps, |flow| stands_at(flow, barrier));
        let arrivals = &mut barriers.named[id as usize];
        let arrived = arrivals.threads + 32 * u64::from(waiting.count_ones());
        if arrived != threads.unwrap_or(32 * u64::from(running.count_ones())) {
            continue;
        }
        shared.meet(waiting, std::mem::take(arrivals).knowledge);
        if threads.is_none() {
            shared.pass_barrier();
        }
        let waited = lanes(waiting).any(|warp| warps[warp].1.waited != 0);
        for warp in lanes(waiting) {
            let (flow, memory) = &mut warps[warp];
            flow.pass_barrier();
            memory.waited |= if waited { Mask::MAX } else { 0 };
        }
        has_opened = true;
    }
    has_opened
}

/// Why no warp can go on, and which to blame.
pub fn deadlock(warps: &[Warp], barriers: &Barriers) -> (Box<Error>, usize) {
    if let Some(warp) = lanes(warps_where(warps, Flow::is_polling)).next() {
        let never = || error!(LaunchTimeout, "deadlock: a wait for an mbarrier's phase never ends");
        return (barriers.check_byte_counts().err().unwrap_or_else(never), warp);
    }
    let running = warps_where(warps, |_| true);
    let first = running.trailing_zeros() as usize;
    let barrier = warps[first].0.groups[0].waiting;
    let error = match barrier {
        Waiting::AtBarrier { threads: Some(expected), .. }
            if warps_where(warps, |flow| stands_at(flow, barrier)) == running =>
        {
            error!(LaunchTimeout, "deadlock: a barrier expects {expected} threads, of {}", 32 * running.count_ones())
        }
        _ => error!(LaunchTimeout, "deadlock: the block's threads wait at different barriers"),
    };
    (error, first)
}
