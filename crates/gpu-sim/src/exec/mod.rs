//! Runs a kernel: one block after another, and in a block one warp at a time, from barrier to barrier.

mod warp;

use warp::{Flow, Waiting};

use crate::Result;
use crate::isa::{Kernel, Preset};
use crate::machine::{Counters, Machine, Mask, SharedMemory, Tracker, Waited, WarpMemory, lanes};
use crate::memory::GlobalMemory;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
}

impl Shape {
    pub(crate) fn threads(&self) -> usize {
        self.block.iter().map(|&size| size as usize).product()
    }
}

pub struct Launch {
    pub kernel: std::sync::Arc<Kernel>,
    pub shape: Shape,
    pub params: Vec<u8>,
    /// Whether it may start before the kernel ahead of it has ended.
    pub dependent: bool,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y]
}

/// Runs kernels, and reuses its buffers from one launch to the next.
#[derive(Default)]
pub struct Interpreter {
    warps: Vec<(Flow, WarpMemory)>,
    shared: SharedMemory,
}

impl Interpreter {
    pub fn run(
        &mut self,
        launch: &Launch,
        global: &mut GlobalMemory,
        mut counters: Option<&mut Counters>,
        mut tracker: Option<&mut Tracker>,
    ) -> Result {
        let Launch { kernel, shape, params, .. } = launch;
        let warp_count = shape.threads().div_ceil(32);
        self.warps.resize_with(warp_count.max(self.warps.len()), Default::default);
        let warps = &mut self.warps[..warp_count];
        let shared = &mut self.shared;
        for (index, (_, memory)) in warps.iter_mut().enumerate() {
            prepare_warp(memory, index, launch);
        }
        for block in 0..shape.grid.iter().map(|&size| u64::from(size)).product() {
            let block = coordinates(block, shape.grid);
            let place = |error: Box<crate::Error>, warp: usize, at: usize| {
                let name = &kernel.name;
                let line = kernel.code[at].line;
                error.at(format_args!("kernel {name}, PTX line {line}, block {block:?}, warp {warp}"))
            };
            shared.start_block(kernel.static_shared_bytes + shape.dynamic_shared_bytes);
            for (index, (flow, memory)) in warps.iter_mut().enumerate() {
                flow.start(Mask::MAX >> (32 * index + 32).saturating_sub(shape.threads()));
                memory.waited = 0;
                memory.triggered_early = false;
                for &(row, axis) in &kernel.block_index_rows {
                    memory.registers[row] = [block[axis]; 32];
                }
            }
            loop {
                for (index, (flow, warp)) in warps.iter_mut().enumerate() {
                    shared.start_turn();
                    let mut machine = Machine {
                        warp,
                        shared,
                        global,
                        params,
                        counters: counters.as_deref_mut(),
                        tracker: tracker.as_deref_mut(),
                    };
                    flow.run(&kernel.code, &mut machine).map_err(|error| place(error, index, flow.current))?;
                }
                let Some(first) = warps.iter().position(|(flow, _)| !flow.groups.is_empty()) else { break };
                check_barrier(&warps[first..]).map_err(|error| place(error, first, warps[first].0.groups[0].next))?;
                shared.pass_barrier();
                let waited = warps.iter().any(|(flow, memory)| memory.waited != 0 && !flow.groups.is_empty());
                for (flow, memory) in warps.iter_mut() {
                    flow.pass_barrier();
                    memory.waited |= if waited { Mask::MAX } else { 0 };
                }
            }
            if let Some(tracker) = &mut tracker {
                // The next kernel starts only when every block has let it, so the latest block decides.
                tracker.waited = tracker.waited.max(how_block_waited(warps));
            }
            // Copies that nobody waited for must not look pending to the next block.
            for copy in warps.iter_mut().flat_map(|(_, memory)| memory.copies.drain(..)) {
                lanes(copy.in_flight).for_each(|lane| shared.land(copy.targets[lane] as usize, copy.len, lane));
            }
        }
        Ok(())
    }
}

fn how_block_waited(warps: &[(Flow, WarpMemory)]) -> Waited {
    if warps.iter().all(|(_, memory)| memory.waited == 0) {
        Waited::Never
    } else if warps.iter().any(|(_, memory)| memory.triggered_early) {
        Waited::AfterTrigger
    } else {
        Waited::BeforeTrigger
    }
}

fn prepare_warp(memory: &mut WarpMemory, index: usize, Launch { kernel, shape, .. }: &Launch) {
    memory.registers.resize(kernel.rows.max(memory.registers.len()), [0; 32]);
    memory.local.resize(32 * kernel.local_bytes, 0xff);
    memory.committed_groups = [0; 32];
    for &(row, preset) in &kernel.presets {
        memory.registers[row] = match preset {
            Preset::Constant(value) => [value; 32],
            Preset::Thread(axis) => {
                std::array::from_fn(|lane| coordinates((32 * index + lane) as u64, shape.block)[axis])
            }
            Preset::BlockSize(axis) => [shape.block[axis].into(); 32],
            Preset::GridSize(axis) => [shape.grid[axis].into(); 32],
            Preset::Lane => std::array::from_fn(|lane| lane as u64),
            Preset::Block(_) => continue,
        };
    }
}

/// Every thread that has not exited stands at a barrier now, and it must be the same one.
fn check_barrier(warps: &[(Flow, WarpMemory)]) -> Result {
    let waiting = warps[0].0.groups[0].waiting;
    let same = warps.iter().flat_map(|(flow, _)| &flow.groups).all(|group| group.waiting == waiting);
    ensure!(same, LaunchTimeout, "deadlock: the block's threads wait at different barriers");
    if let Waiting::AtBarrier { threads: Some(expected), .. } = waiting {
        let arrived = 32 * warps.iter().filter(|(flow, _)| !flow.groups.is_empty()).count() as u64;
        ensure!(expected <= arrived, LaunchTimeout, "deadlock: a barrier expects {expected} threads, of {arrived}");
        ensure!(expected == arrived, IllegalInstruction, "unknown instruction: a barrier for a part of the block");
    }
    Ok(())
}
