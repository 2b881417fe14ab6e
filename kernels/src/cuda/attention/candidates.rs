//! The kernels of `cuda/flash.cu` and of `cuda/plain_attention.cuh`.

use candle_core::Result;

use super::{AttentionCall, PagedAttention, Params, padded_size};
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::launch::Kernel;
use crate::cuda::metadata::{TaskRules, task_queries};
use crate::{Heads, PLAIN};

const FLASH_THREADS: usize = 128;
const ROTARY_THREADS: usize = 256;

pub struct Flash;

impl Flash {
    fn kernel<'a>(context: &'a Context, heads: Heads, step: &str) -> Result<Kernel<'a>> {
        let suffix = if context.setup.fp8_cache { "_fp8" } else { "" };
        context.kernel("flash", &format!("{step}_flash_{}{suffix}", padded_size(heads)))
    }

    /// A block's shared memory, as `Stages` in `cuda/flash.cuh` lays it out.
    fn shared_bytes(context: &Context, heads: Heads, stages: usize) -> usize {
        let size = padded_size(heads);
        let value_bytes = if context.setup.fp8_cache { 1 } else { 2 };
        let keys = (8192 / size).min(64);
        (stages * 2 * keys * value_bytes + task_queries(heads) * 2) * size
    }

    fn resident_blocks(context: &Context, heads: Heads, kernel: &Kernel, stages: usize) -> Result<usize> {
        let bytes = Self::shared_bytes(context, heads, stages);
        if bytes < context.gpu.shared_bytes { kernel.resident_blocks(FLASH_THREADS, bytes) } else { Ok(0) }
    }

    /// A third stage keeps more bytes in flight. It is left out where it would leave no room for a second block.
    fn stages(context: &Context, heads: Heads, kernel: &Kernel) -> Result<usize> {
        let needed = Self::resident_blocks(context, heads, kernel, 2)?.clamp(1, 2);
        Ok(if Self::resident_blocks(context, heads, kernel, 3)? >= needed { 3 } else { 2 })
    }
}

impl Candidate<PagedAttention> for Flash {
    fn name(&self) -> &'static str {
        "flash"
    }

    fn supports(&self, _: &Context, _: Heads, _: usize) -> bool {
        true
    }

    fn requirements(&self, context: &Context, heads: Heads) -> Result<TaskRules> {
        let kernel = Self::kernel(context, heads, "attention")?;
        Self::resident_blocks(context, heads, &kernel, Self::stages(context, heads, &kernel)?)
            .map(TaskRules::splitting_for)
    }

    fn launch(
        &self,
        context: &Context,
        call @ &AttentionCall { params, rows, list, .. }: &AttentionCall,
    ) -> Result<()> {
        let heads = list.shape.heads;
        if !(list.rows_are_independent && call.has_queries()) {
            let lanes = call.written_heads() * (padded_size(heads) / 8).min(32);
            let threads = lanes.next_multiple_of(32).min(ROTARY_THREADS);
            let grid = [rows, lanes.div_ceil(threads), 1];
            Self::kernel(context, heads, "rotary")?.launch_with(grid, [threads, 1, 1], 0, &params)?;
        }
        if !call.has_queries() || list.tasks.count == 0 {
            return Ok(());
        }
        let kernel = Self::kernel(context, heads, "attention")?;
        let stages = Self::stages(context, heads, &kernel)?;
        let shared_bytes = Self::shared_bytes(context, heads, stages);
        let params = Params { stages: stages as u32, ..params };
        kernel.launch_with([list.tasks.count * heads.kv, 1, 1], [FLASH_THREADS, 1, 1], shared_bytes, &params)
    }
}

pub struct Plain;

impl Candidate<PagedAttention> for Plain {
    fn name(&self) -> &'static str {
        PLAIN
    }

    fn supports(&self, _: &Context, _: Heads, _: usize) -> bool {
        true
    }

    fn requirements(&self, _: &Context, _: Heads) -> Result<TaskRules> {
        Ok(TaskRules::default())
    }

    fn launch(
        &self,
        context: &Context,
        call @ &AttentionCall { params, rows, list, .. }: &AttentionCall,
    ) -> Result<()> {
        let heads = list.shape.heads;
        let launch = |name, grid| context.kernel("plain", name)?.launch_with(grid, [32, 1, 1], 0, &params);
        launch("rotary_plain", [rows, call.written_heads(), 1])?;
        if !call.has_queries() {
            return Ok(());
        }
        launch("attention_plain", [list.tasks.count * heads.kv, list.most_queries, 1])
    }
}
