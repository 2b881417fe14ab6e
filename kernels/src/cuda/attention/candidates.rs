//! The kernels of `cuda/flash.cu` and of `cuda/plain_attention.cuh`.

use candle_core::Result;

use super::{AttentionCall, PagedAttention, Params, padded_size};
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::launch::Kernel;
use crate::cuda::metadata::TASK_QUERIES;
use crate::{PLAIN, Setup};

const FLASH_THREADS: usize = 128;
const ROTARY_THREADS: usize = 256;

pub struct Flash;

impl Flash {
    fn kernel<'a>(context: &'a Context, params: &str) -> Result<Kernel<'a>> {
        let suffix = if context.setup.fp8_cache { "_fp8" } else { "" };
        context.kernel("flash", &format!("{params}_flash_{}{suffix}", padded_size(context.setup.heads)))
    }

    /// As `Stages` in `cuda/flash.cuh` lays it out.
    fn shared_bytes(&Setup { heads, fp8_cache, .. }: &Setup, stages: usize) -> usize {
        let size = padded_size(heads);
        let keys = if size <= 128 { 64 } else { 32 };
        (stages * 2 * keys * if fp8_cache { 1 } else { 2 } + TASK_QUERIES * 2) * size
    }

    fn resident_blocks(context: &Context, kernel: &Kernel, stages: usize) -> Result<usize> {
        let bytes = Self::shared_bytes(&context.setup, stages);
        if bytes < context.gpu.shared_bytes { kernel.resident_blocks(FLASH_THREADS, bytes) } else { Ok(0) }
    }

    /// A third stage keeps more bytes in flight, but is not worth the second block, which works while the first starts.
    fn stages(context: &Context, kernel: &Kernel) -> Result<usize> {
        let needed = Self::resident_blocks(context, kernel, 2)?.clamp(1, 2);
        Ok(if Self::resident_blocks(context, kernel, 3)? >= needed { 3 } else { 2 })
    }
}

impl Candidate<PagedAttention> for Flash {
    fn name(&self) -> &'static str {
        "flash"
    }

    fn supports(&self, _: &Context, (): (), _: usize) -> bool {
        true
    }

    fn requirements(&self, context: &Context, (): ()) -> Result<usize> {
        let kernel = Self::kernel(context, "attention")?;
        Self::resident_blocks(context, &kernel, Self::stages(context, &kernel)?)
    }

    fn launch(&self, context: &Context, &AttentionCall { params, key, tasks }: &AttentionCall) -> Result<()> {
        let heads = context.setup.heads;
        if !key.rows_are_independent {
            let lanes = (heads.query + 2 * heads.kv) * padded_size(heads) / 8;
            let threads = lanes.next_multiple_of(32).min(ROTARY_THREADS);
            let grid = [key.rows, lanes.div_ceil(threads), 1];
            Self::kernel(context, "rotary")?.launch_with(grid, [threads, 1, 1], 0, &params)?;
        }
        let kernel = Self::kernel(context, "attention")?;
        let stages = Self::stages(context, &kernel)?;
        let shared_bytes = Self::shared_bytes(&context.setup, stages);
        let params = Params { stages: stages as u32, ..params };
        kernel.launch_with([tasks * heads.kv, 1, 1], [FLASH_THREADS, 1, 1], shared_bytes, &params)
    }
}

pub struct Plain;

impl Candidate<PagedAttention> for Plain {
    fn name(&self) -> &'static str {
        PLAIN
    }

    fn supports(&self, _: &Context, (): (), _: usize) -> bool {
        true
    }

    fn requirements(&self, _: &Context, (): ()) -> Result<usize> {
        Ok(0)
    }

    fn launch(&self, context: &Context, &AttentionCall { params, key, tasks }: &AttentionCall) -> Result<()> {
        let heads = context.setup.heads;
        let launch = |name, grid| context.kernel("plain", name)?.launch_with(grid, [32, 1, 1], 0, &params);
        launch("rotary_plain", [key.rows, heads.query + 2 * heads.kv, 1])?;
        launch("attention_plain", [tasks * heads.kv, key.most_queries, 1])
    }
}
