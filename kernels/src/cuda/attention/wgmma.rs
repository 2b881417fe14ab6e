//! The candidate of `cuda/flash_wgmma.cu`. It takes a batch's prompts, and leaves all else to the kernels of `flash`.

use candle_core::Result;

use super::candidates::Flash;
use super::{AttentionCall, PagedAttention, Params, padded_size};
use crate::Heads;
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::hopper::{DenseMatrix, PIPELINE_BLOCK, PIPELINE_BYTES, TensorMap, has_wgmma};
use crate::cuda::metadata::TaskRules;

/// As in `cuda/paged_tiles.cuh`.
const PAGE: usize = 16;
const TASK_QUERIES: usize = 128;
/// The sums of a larger head do not fit into a warp's registers.
const LARGEST_HEAD: usize = 256;
const FEW_ROWS: usize = 16;

pub struct FlashWgmma;

impl Candidate<PagedAttention> for FlashWgmma {
    fn name(&self) -> &'static str {
        "flash_wgmma"
    }

    fn supports(&self, context: &Context, heads: Heads, rows: usize) -> bool {
        let has_whole_pages = context.setup.block_size.is_multiple_of(PAGE);
        has_wgmma(&context.gpu) && has_whole_pages && heads.size <= LARGEST_HEAD && rows > FEW_ROWS
    }

    fn requirements(&self, context: &Context, heads: Heads) -> Result<TaskRules> {
        Ok(TaskRules { prompt_queries: Some(TASK_QUERIES), ..Flash.requirements(context, heads)? })
    }

    fn launch(&self, context: &Context, call: &AttentionCall) -> Result<()> {
        let &AttentionCall { params, list, prompt_tasks, cache_lines, .. } = call;
        Flash.launch(context, call)?;
        if !call.has_queries() || list.prompt_tasks.count == 0 {
            return Ok(());
        }
        let heads = list.shape.heads;
        let lines = DenseMatrix { start: params.cache, rows: cache_lines, columns: heads.size, element_bytes: 2 };
        let (suffix, map) = match context.setup.fp8_cache {
            true => ("_fp8", TensorMap::default()),
            false => ("", TensorMap::new(&context.gpu, lines, PAGE)?),
        };
        let kernel = context.kernel("flash_wgmma", &format!("attention_flash_wgmma_{}{suffix}", padded_size(heads)))?;
        let params = Params { tasks: prompt_tasks, ..params };
        let grid = [list.prompt_tasks.count * heads.kv, 1, 1];
        kernel.launch_with_pair(grid, PIPELINE_BLOCK, PIPELINE_BYTES, (&params, &map))
    }
}
