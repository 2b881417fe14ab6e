//! Runs a kernel: one block after another, and in a block one warp at a time, until it has to wait.

mod barrier;
mod warp;

use warp::Flow;

use crate::Result;
use crate::isa::{Kernel, Preset};
use crate::machine::{
    AsyncGroups, Barriers, Counters, Machine, Mask, SharedMemory, Tracker, Waited, WarpMemory, lanes,
};
use crate::memory::GlobalMemory;

/// Warps that only poll for this many rounds wait for ever. A kernel may look a few times and then do something else.
const MAX_IDLE_ROUNDS: usize = 64;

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
            if kernel.is_pipelined {
                shared.start_pipelined(warp_count);
            }
            let barriers = &mut Barriers::default();
            let mut idle_rounds = 0;
            for (index, (flow, memory)) in warps.iter_mut().enumerate() {
                flow.start(Mask::MAX >> (32 * index + 32).saturating_sub(shape.threads()));
                memory.products = AsyncGroups::default();
                memory.stores = AsyncGroups::default();
                memory.waited = 0;
                memory.triggered_early = false;
                for &(row, axis) in &kernel.block_index_rows {
                    memory.registers[row] = [block[axis]; 32];
                }
            }
            loop {
                let events = barriers.events;
                for (index, (flow, warp)) in warps.iter_mut().enumerate() {
                    shared.start_turn(index);
                    let mut machine = Machine {
                        warp,
                        shared,
                        barriers,
                        global,
                        params,
                        counters: counters.as_deref_mut(),
                        tracker: tracker.as_deref_mut(),
                    };
                    flow.run(&kernel.code, &mut machine).map_err(|error| place(error, index, flow.current))?;
                }
                if warps.iter().all(|(flow, _)| flow.groups.is_empty()) {
                    break;
                }
                let has_moved = barrier::open_barriers(warps, shared, barriers) || barriers.events != events;
                idle_rounds = if has_moved { 0 } else { idle_rounds + 1 };
                if idle_rounds > MAX_IDLE_ROUNDS {
                    let (error, warp) = barrier::deadlock(warps, barriers);
                    return Err(place(error, warp, warps[warp].0.current));
                }
            }
            barriers.check_byte_counts().map_err(|error| place(error, 0, warps[0].0.current))?;
            std::mem::take(barriers).end_block(shared);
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
    memory.index = index;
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
