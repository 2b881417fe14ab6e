use std::ops::Range;

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Result, Tensor};

use crate::Kernels;
use crate::cpu::memory::{self, Pages, view_mut};
use crate::cpu::tile::with_element;
use crate::cpu::weights::{self, Packed};

/// A weight matrix in its stored width, repacked for the device's matmul.
#[derive(Clone)]
pub struct Matrix {
    pub(crate) data: Tensor,
    pub(crate) shape: Packed,
}

/// A `[outputs, inputs]` matrix that can be read a few rows at a time, so that loading never holds
/// a second copy of it.
pub trait MatrixSource: Sync {
    /// `(outputs, inputs)`.
    fn shape(&self) -> (usize, usize);

    /// Some rows, as a CPU tensor of any floating-point type.
    fn read(&self, rows: Range<usize>) -> Result<Tensor>;
}

impl MatrixSource for Tensor {
    fn shape(&self) -> (usize, usize) {
        (self.dims()[0], self.dims()[1])
    }

    fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        self.narrow(0, rows.start, rows.len())
    }
}

impl Kernels {
    /// Loads matrices as `dtype`. They share one allocation, so that huge pages can cover them all.
    pub fn load_matrices<S: MatrixSource>(&self, dtype: DType, sources: &[S]) -> Result<Vec<Matrix>> {
        let shapes: Vec<Packed> = sources.iter().map(|source| Packed::new(source.shape())).collect();
        let all = memory::zeroed(dtype, shapes.iter().map(|shape| shape.len()).sum(), Pages::Huge)?;
        let mut start = 0;
        let load = |(source, shape): (&S, Packed)| {
            let data = all.narrow(0, start, shape.len())?;
            start += shape.len();
            data.inplace_op1(&Pack { kernels: self, source, dtype })?;
            Ok(Matrix { data, shape })
        };
        sources.iter().zip(shapes).map(load).collect()
    }
}

struct Pack<'a> {
    kernels: &'a Kernels,
    source: &'a dyn MatrixSource,
    dtype: DType,
}

impl InplaceOp1 for Pack<'_> {
    fn name(&self) -> &'static str {
        "pack-matrix"
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, layout: &Layout) -> Result<()> {
        with_element!(self.dtype, W => weights::pack::<W>(&self.kernels.cpu, view_mut(out, layout)?, self.source))
    }
}
