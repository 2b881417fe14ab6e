use std::f32::consts::LOG2_E;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::device::{CudaGpu, Module, uninitialised};
use super::launch::{Address, Argument, Kernel, address, arguments};
use super::plan::{Planner, WIDTHS, Width, alike_groups};
use super::{CudaKernels, norm_argument};
use crate::{Attention, Heads, Setup};

/// As in `cuda/attention.cuh`.
const PARTIAL_EXTRA: usize = 8;

pub struct Attender {
    rotate_and_cache: Kernel,
    /// One for each of [`WIDTHS`].
    attend: [Kernel; 2],
    merge: Kernel,
    partials: Tensor,
}

impl Attender {
    pub fn new(gpu: &Arc<CudaGpu>, planner: &Planner) -> Result<Self> {
        let Setup { dtype, heads, fp8_cache, .. } = planner.setup;
        if !heads.size.is_multiple_of(8) || heads.size > 256 {
            bail!("the head size is {}; on a GPU it must be a multiple of 8, up to 256", heads.size);
        }
        if fp8_cache && !heads.size.is_multiple_of(16) {
            bail!("the head size is {}; --kv-cache-dtype fp8 on a GPU needs a multiple of 16", heads.size);
        }
        let (suffix, cached_bytes) = if fp8_cache { ("_fp8", 1) } else { ("", 2) };
        let (module, padded) = (gpu.module(Module::Common, dtype)?, heads.size.next_power_of_two().max(64));
        let attend = |width: Width| {
            let keys = if padded == 256 { width.keys / 2 } else { width.keys };
            // The queries, and two stages of keys and values.
            let bytes = (width.queries() * 2 + 4 * keys * cached_bytes) * padded;
            Kernel::load(gpu, &module, &format!("attention_{}_{padded}{suffix}", width.name))?.with_shared_memory(bytes)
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
    pub(super) fn attend(&self, out: &Tensor, qkv: &Tensor, rotations: &Tensor, layer: Attention) -> Result<()> {
        let Setup { dtype, heads, block_size, fp8_cache, groups, .. } = self.planner.setup;
        let (form, words) = self.planned()?;
        let at = |offset: usize| words + 4 * offset as Address;
        let out = address(out, dtype, &[form.rows, heads.query_width()])?;
        let qkv = address(qkv, dtype, &[form.rows, heads.qkv_width()])?;
        let rotations = address(rotations, DType::F32, &[form.rows, heads.size])?;
        let cache = address(&layer.cache.0, layer.cache.0.dtype(), layer.cache.0.dims())?;
        let Attender { rotate_and_cache, attend, merge, partials } = &self.attention;
        let partials = address(partials, DType::F32, partials.dims())?;
        let Heads { query, kv, size } = heads;
        let layout = Argument::of([query, kv, size, block_size].map(|count| count as u32));

        let lines = at(form.lines_at + layer.group * form.rows);
        let query_norm = norm_argument(layer.head_norms.map(|norms| &norms.query), size)?;
        let key_norm = norm_argument(layer.head_norms.map(|norms| &norms.key), size)?;
        let (head_lanes, fp8) = ((size / 8).next_power_of_two(), usize::from(fp8_cache));
        let arguments = arguments![qkv, cache, rotations, lines, layout, head_lanes, query_norm, key_norm, fp8];
        rotate_and_cache.launch((form.rows, 1), ((query + 2 * kv) * head_lanes).min(1024), arguments)?;

        let slides = layer.group >= groups.full;
        let (alike, window) =
            (alike_groups(groups)[usize::from(slides)].clone(), if slides { groups.window } else { !0 });
        let (stride, window) = (alike.len() as u64, window.min(i32::MAX as usize) as u64);
        let view = Argument::of([at(form.tables_at + layer.group - alike.start), stride | window << 32]);
        for ((launches, width), attend) in form.attention[usize::from(slides)].iter().zip(WIDTHS).zip(attend) {
            let (tasks, merges, scale) = (launches.tasks, launches.merges, LOG2_E * layer.scale);
            if tasks.count > 0 {
                let arguments = arguments![out, partials, qkv, cache, at(tasks.at), view, layout, scale];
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
