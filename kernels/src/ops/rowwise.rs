use candle_core::{CpuStorage, InplaceOp2, InplaceOp3, Layout, Result, Tensor};

use super::expect_shape;
use crate::Kernels;
use crate::cpu::memory::{view, view_mut};
use crate::cpu::rowwise;

impl Kernels {
    /// Scales each row of `input` to a root mean square of 1, then by `weight`.
    pub fn rms_norm(&self, out: &Tensor, input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<()> {
        expect_shape("a norm's output", out, input.dims())?;
        expect_shape("a norm's weight", weight, &[input.dim(1)?])?;
        out.inplace_op3(input, weight, &RmsNorm { kernels: self, epsilon })
    }

    /// `out = silu(gate) * up`, where a row of `gate_up` holds `gate` and then `up`.
    pub fn gated_silu(&self, out: &Tensor, gate_up: &Tensor) -> Result<()> {
        let (rows, width) = out.dims2()?;
        expect_shape("the gate and up projections", gate_up, &[rows, 2 * width])?;
        out.inplace_op2(gate_up, &GatedSilu { kernels: self, width })
    }

    /// Copies the given rows of `input` into `out`.
    pub fn gather_rows(&self, out: &Tensor, input: &Tensor, rows: &[usize]) -> Result<()> {
        let width = input.dim(1)?;
        expect_shape("the gathered rows", out, &[rows.len(), width])?;
        out.inplace_op2(input, &GatherRows { rows, width })
    }
}

struct RmsNorm<'a> {
    kernels: &'a Kernels,
    epsilon: f32,
}

impl InplaceOp3 for RmsNorm<'_> {
    fn name(&self) -> &'static str {
        "rms-norm"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        input: &CpuStorage,
        input_layout: &Layout,
        weight: &CpuStorage,
        weight_layout: &Layout,
    ) -> Result<()> {
        let (input, weight) = (view(input, input_layout)?, view(weight, weight_layout)?);
        rowwise::rms_norm(&self.kernels.cpu, view_mut(out, out_layout)?, input, weight, self.epsilon);
        Ok(())
    }
}

struct GatedSilu<'a> {
    kernels: &'a Kernels,
    width: usize,
}

impl InplaceOp2 for GatedSilu<'_> {
    fn name(&self) -> &'static str {
        "gated-silu"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        input: &CpuStorage,
        input_layout: &Layout,
    ) -> Result<()> {
        rowwise::gated_silu(&self.kernels.cpu, view_mut(out, out_layout)?, view(input, input_layout)?, self.width);
        Ok(())
    }
}

struct GatherRows<'a> {
    rows: &'a [usize],
    width: usize,
}

impl InplaceOp2 for GatherRows<'_> {
    fn name(&self) -> &'static str {
        "gather-rows"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        input: &CpuStorage,
        input_layout: &Layout,
    ) -> Result<()> {
        let input = view::<f32>(input, input_layout)?;
        for (out, row) in view_mut(out, out_layout)?.chunks_exact_mut(self.width).zip(self.rows) {
            out.copy_from_slice(&input[row * self.width..][..self.width]);
        }
        Ok(())
    }
}
