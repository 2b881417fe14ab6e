//! cuBLASLt's algorithms as candidates, for 16-bit and for FP8 weights.

use candle_core::{DType, Error, Result};

use super::{FEW_ROWS, Matmul, Needs, Product};
use crate::backend::LIBRARY_ALGORITHMS;
use crate::cuda::candidate::{Candidate, Context};
use crate::cuda::cublaslt::{Algorithm, CublasLt, Operands, Problem, Scales};
use crate::cuda::inputs::InputType;
use crate::cuda::launch::{ALIGNMENT, Address};
use crate::cuda::packing::STRIP;
use crate::cuda::weights::SCALE_BLOCK;
use crate::{Epilogue, Format, MatmulShape, row_bucket};

pub struct Library {
    /// In the heuristics' list, from 0.
    pub rank: usize,
}

impl Candidate<Matmul> for Library {
    fn name(&self) -> &'static str {
        LIBRARY_ALGORITHMS[self.rank]
    }

    fn supports(&self, context: &Context, shape: MatmulShape, rows: usize) -> bool {
        let takes_format = match shape.format {
            None => true,
            // Logits decide between close tokens, so their inputs keep 16 bits. Before Hopper, the library has only
            // one scale for a whole tensor.
            Some(Format::Fp8 { group }) => {
                let takes_scales =
                    group >= shape.inputs || (group == SCALE_BLOCK && shape.outputs.is_multiple_of(STRIP));
                takes_scales && shape.epilogue != Epilogue::Logits && context.gpu.architecture >= 90
            }
            Some(Format::Int4 { .. }) => false,
        };
        rows > FEW_ROWS
            && takes_format
            && context.gpu.cublaslt.algorithm(problem(context, shape, row_bucket(rows)), self.rank).is_some()
    }

    fn needs(&self, _: &Context, shape: MatmulShape) -> Result<Needs> {
        let input_type = match scales(shape) {
            None => InputType::Elements,
            Some(Scales::Rows) => InputType::Fp8Rows,
            Some(_) => InputType::Fp8Groups,
        };
        Ok(Needs { input_type, applies_gate: false })
    }

    fn launch(&self, context: &Context, &Product { shape, stored, weights, input, out }: &Product) -> Result<()> {
        let mut problem = problem(context, shape, input.padded_rows());
        let first = Address::from(weights.first_output);
        let mut operands = Operands {
            weights: weights.data,
            weight_scales: weights.scales,
            input: input.start,
            input_scales: input.scales,
            bias: out.bias + 2 * first,
            out: out.start + first * problem.out_dtype.size_in_bytes() as Address,
        };
        if problem.scales == Some(Scales::Blocks) {
            match stored.block_scales.get() {
                Some(scales) => operands.weight_scales = scales.start,
                None => problem.scales = Some(Scales::Groups),
            }
        }
        problem.out_width = out.width as usize;
        problem.out_alignment = 1 << (operands.out | ALIGNMENT).trailing_zeros();
        let library = &context.gpu.cublaslt;
        let none = || Error::msg(format!("cuBLASLt has no algorithm for {problem:?}"));
        let algorithm = self.algorithm(library, problem).ok_or_else(none)?;
        context.gpu.queue("cublasLtMatmul", |stream| library.multiply(problem, operands, &algorithm, stream))
    }
}

impl Library {
    /// The first candidate is the library's favourite for these very rows. Any other was chosen for its time at the
    /// bucket's rows, and the same rank at fewer rows would be another algorithm.
    fn algorithm(&self, library: &CublasLt, problem: Problem) -> Option<Algorithm> {
        let of_bucket = || library.algorithm(Problem { rows: row_bucket(problem.rows), ..problem }, self.rank);
        let timed = (self.rank > 0).then(of_bucket).flatten().filter(|algorithm| library.suits(problem, algorithm));
        timed.or_else(|| library.algorithm(problem, 0))
    }
}

/// For a matrix that has a whole result to itself.
fn problem(context: &Context, shape: MatmulShape, rows: usize) -> Problem {
    let dtype = context.setup.dtype;
    Problem {
        dtype,
        scales: scales(shape),
        outputs: shape.outputs,
        inputs: shape.inputs,
        rows,
        out_dtype: if shape.epilogue == Epilogue::Logits { DType::F32 } else { dtype },
        out_width: shape.outputs,
        out_alignment: ALIGNMENT as u32,
        bias: shape.bias,
    }
}

/// A tensor's one scale is stored for each row, since stacked tensors differ in it.
fn scales(shape: MatmulShape) -> Option<Scales> {
    shape.format.map(|format| if format.group() >= shape.inputs { Scales::Rows } else { Scales::Blocks })
}
