use candle_core::{CpuStorage, InplaceOp2, InplaceOp3, Layout, Result, Tensor};

use super::expect_shape;
use crate::cpu::memory::{Borrowed, view, view_mut};
use crate::cpu::rotary::{self, Projections};
use crate::cpu::tile::with_element;
use crate::cpu::{attention, cache_write};
use crate::{Batch, Kernels, KvCache};

impl Kernels {
    /// Fills each token's row of `out` with the cosines, then the sines, of its position times `frequencies`.
    pub fn rotations(&self, out: &Tensor, frequencies: &Tensor, batch: &Batch) -> Result<()> {
        expect_shape("the rotations", out, &[batch.tokens().len(), 2 * frequencies.dims1()?])?;
        out.inplace_op2(frequencies, &Rotations { batch })
    }

    /// Stores the batch's rotated keys and its values in `cache`, then lets each rotated query attend
    /// to its sequence's cached positions up to its own.
    pub fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotations: &Tensor,
        cache: &KvCache,
        batch: &Batch,
    ) -> Result<()> {
        let (rows, heads) = (batch.tokens().len(), cache.paging.heads);
        expect_shape("attention's output", out, &[rows, heads.query_width()])?;
        expect_shape("attention's input", qkv, &[rows, heads.qkv_width()])?;
        expect_shape("the rotations", rotations, &[rows, heads.size])?;
        let layer = Layer { kernels: self, rotations, cache, batch };
        cache.data.inplace_op2(qkv, &WriteCache(&layer))?;
        out.inplace_op3(qkv, &cache.data, &Attend(&layer))
    }
}

struct Rotations<'a> {
    batch: &'a Batch,
}

impl InplaceOp2 for Rotations<'_> {
    fn name(&self) -> &'static str {
        "rotations"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        frequencies: &CpuStorage,
        layout: &Layout,
    ) -> Result<()> {
        rotary::fill_rotations(view_mut(out, out_layout)?, view(frequencies, layout)?, self.batch);
        Ok(())
    }
}

struct Layer<'a> {
    kernels: &'a Kernels,
    rotations: &'a Tensor,
    cache: &'a KvCache,
    batch: &'a Batch,
}

struct WriteCache<'a>(&'a Layer<'a>);

impl InplaceOp2 for WriteCache<'_> {
    fn name(&self) -> &'static str {
        "write-cache"
    }

    fn cpu_fwd(
        &self,
        data: &mut CpuStorage,
        data_layout: &Layout,
        qkv: &CpuStorage,
        qkv_layout: &Layout,
    ) -> Result<()> {
        let Layer { kernels, rotations, cache, batch } = self.0;
        let rotations = Borrowed::new(rotations);
        let input =
            Projections { qkv: view(qkv, qkv_layout)?, rotations: rotations.values()?, heads: cache.paging.heads };
        with_element!(cache.data.dtype(), W => {
            cache_write::run::<W>(&kernels.cpu, view_mut(data, data_layout)?, cache.paging, input, batch);
            Ok(())
        })
    }
}

struct Attend<'a>(&'a Layer<'a>);

impl InplaceOp3 for Attend<'_> {
    fn name(&self) -> &'static str {
        "paged-attention"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        qkv: &CpuStorage,
        qkv_layout: &Layout,
        data: &CpuStorage,
        data_layout: &Layout,
    ) -> Result<()> {
        let Layer { kernels, rotations, cache, batch } = self.0;
        let rotations = Borrowed::new(rotations);
        let input =
            Projections { qkv: view(qkv, qkv_layout)?, rotations: rotations.values()?, heads: cache.paging.heads };
        with_element!(cache.data.dtype(), W => {
            let job = attention::Job::<W> { input, cache: view(data, data_layout)?, paging: cache.paging, batch };
            job.run(&kernels.cpu, view_mut(out, out_layout)?);
            Ok(())
        })
    }
}
