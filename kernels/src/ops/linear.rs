use candle_core::{CpuStorage, InplaceOp2, InplaceOp3, Layout, Result, Tensor, bail};
use paceline_core::TokenId;

use super::expect_shape;
use crate::cpu::memory::{Borrowed, view, view_mut};
use crate::cpu::tile::with_element;
use crate::cpu::{linear, weights};
use crate::{Kernels, Matrix};

/// What a matmul does with the old contents of its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Replace,
    /// Adds to them: a residual connection.
    Add,
}

impl Kernels {
    /// `out = input · matrixᵀ + bias`.
    pub fn linear(
        &self,
        out: &Tensor,
        input: &Tensor,
        matrix: &Matrix,
        bias: Option<&Tensor>,
        write: Write,
    ) -> Result<()> {
        let rows = input.dim(0)?;
        expect_shape("a matmul's input", input, &[rows, matrix.shape.inputs])?;
        expect_shape("a matmul's output", out, &[rows, matrix.shape.outputs])?;
        if let Some(bias) = bias {
            expect_shape("a bias", bias, &[matrix.shape.outputs])?;
        }
        out.inplace_op3(input, &matrix.data, &Linear { kernels: self, matrix, bias, write })
    }

    /// Copies each token's row of `table` into `out`. The table can also serve as the output head.
    pub fn embed(&self, out: &Tensor, table: &Matrix, tokens: &[TokenId]) -> Result<()> {
        expect_shape("the embeddings", out, &[tokens.len(), table.shape.inputs])?;
        if let Some(token) = tokens.iter().find(|token| token.index() >= table.shape.outputs) {
            bail!("token id {} is outside the vocabulary of {}", token.0, table.shape.outputs);
        }
        out.inplace_op2(&table.data, &Embed { table, tokens })
    }
}

struct Linear<'a> {
    kernels: &'a Kernels,
    matrix: &'a Matrix,
    bias: Option<&'a Tensor>,
    write: Write,
}

impl InplaceOp3 for Linear<'_> {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        input: &CpuStorage,
        input_layout: &Layout,
        weights: &CpuStorage,
        weights_layout: &Layout,
    ) -> Result<()> {
        let bias = self.bias.map(Borrowed::new);
        with_element!(self.matrix.data.dtype(), W => {
            let job = linear::Job::<W> {
                input: view(input, input_layout)?,
                weights: view(weights, weights_layout)?,
                shape: self.matrix.shape,
                bias: bias.as_ref().map(Borrowed::values).transpose()?,
                write: self.write,
            };
            job.run(&self.kernels.cpu, view_mut(out, out_layout)?);
            Ok(())
        })
    }
}

struct Embed<'a> {
    table: &'a Matrix,
    tokens: &'a [TokenId],
}

impl InplaceOp2 for Embed<'_> {
    fn name(&self) -> &'static str {
        "embed"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        out_layout: &Layout,
        table: &CpuStorage,
        table_layout: &Layout,
    ) -> Result<()> {
        let shape = self.table.shape;
        with_element!(self.table.data.dtype(), W => {
            let table = view::<W>(table, table_layout)?;
            for (row, token) in view_mut(out, out_layout)?.chunks_exact_mut(shape.inputs).zip(self.tokens) {
                weights::unpack_row(row, table, shape, token.index());
            }
            Ok(())
        })
    }
}
