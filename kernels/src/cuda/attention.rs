use std::f32::consts::LOG2_E;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::CudaKernels;
use super::device::{CudaGpu, uninitialised};
use super::launch::{Address, Argument, Kernel, address, arguments};
use super::plan::{Planner, WIDTHS, Width};
use crate::{Heads, KvCache, Setup};

/// As in `cuda/attention.cuh`.
const PARTIAL_EXTRA: usize = 8;

pub struct Attention {
    rotate_and_cache: Kernel,
    /// One for each of [`WIDTHS`].
    attend: [Kernel; 2],
    merge: Kernel,
    partials: Tensor,
}

impl Attention {
    pub fn new(gpu: &Arc<CudaGpu>, planner: &Planner) -> Result<Self> {
        let Setup { dtype, heads, .. } = planner.setup;
        if !heads.size.is_multiple_of(8) || heads.size > 256 {
            bail!("the head size is {}; on a GPU it must be a multiple of 8, up to 256", heads.size);
        }
        let (module, padded) = (gpu.module(dtype)?, heads.size.next_power_of_two().max(64));
        let attend = |width: Width| {
            let keys = if padded == 256 { width.keys / 2 } else { width.keys };
            // The queries, and two stages of keys and values.
            let bytes = (width.queries() + 4 * keys) * padded * dtype.size_in_bytes();
            Kernel::load(gpu, &module, &format!("attention_{}_{padded}", width.name))?.with_shared_memory(bytes)
        };
        let [narrow, wide] = WIDTHS.map(|width| planner.spare_tasks(width) * width.queries());
        let partials = [narrow.max(wide), heads.kv, heads.size + PARTIAL_EXTRA];
        Ok(Self {
            rotate_and_cache: Kernel::load(gpu, &module, "rotate_and_cache")?,
            attend: [attend(WIDTHS[0])?, attend(WIDTHS[1])?],
            merge: Kernel::load(gpu, &module, "attention_merge")?,
            partials: uninitialised(&gpu.device, DType::F32, &partials)?,
        })
    }
}

impl CudaKernels {
    pub(super) fn attend(&self, out: &Tensor, qkv: &Tensor, rotations: &Tensor, cache: &KvCache) -> Result<()> {
        let Setup { dtype, heads, block_size, .. } = self.planner.setup;
        let (form, words) = self.planned()?;
        let at = |offset: usize| words + 4 * offset as Address;
        let out = address(out, dtype, &[form.rows, heads.query_width()])?;
        let qkv = address(qkv, dtype, &[form.rows, heads.qkv_width()])?;
        let rotations = address(rotations, DType::F32, &[form.rows, heads.size])?;
        let cache = address(&cache.0, dtype, cache.0.dims())?;
        let Attention { rotate_and_cache, attend, merge, partials } = &self.attention;
        let partials = address(partials, DType::F32, partials.dims())?;
        let Heads { query, kv, size } = heads;
        let layout = Argument([query, kv, size, block_size].map(|count| count as u32));

        let threads = (heads.qkv_width() / 8).min(1024);
        rotate_and_cache.launch((form.rows, 1), threads, arguments![qkv, cache, rotations, words, layout])?;
        for ((launches, width), attend) in form.attention.iter().zip(WIDTHS).zip(attend) {
            let (tasks, merges, scale) = (launches.tasks, launches.merges, LOG2_E / (size as f32).sqrt());
            if tasks.count > 0 {
                let arguments = arguments![out, partials, qkv, cache, at(tasks.at), at(form.tables_at), layout, scale];
                attend.launch((tasks.count * kv, 1), 32 * width.warps, arguments)?;
            }
            if merges.count > 0 {
                let arguments = arguments![out, partials, at(merges.at), layout, width.queries()];
                merge.launch((merges.count * kv, launches.most_queries), size / 2, arguments)?;
            }
        }
        Ok(())
    }
}
