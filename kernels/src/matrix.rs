use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::cpu::Key;

/// A weight matrix in its stored width, in the layout of the device's matmul.
#[derive(Clone)]
pub struct Matrix {
    pub(crate) data: Tensor,
    /// On a CPU, one for each strip if `data` is squeezed.
    pub(crate) keys: Option<Arc<[Key]>>,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}

impl Matrix {
    pub fn bytes(&self) -> usize {
        self.data.elem_count() * self.data.dtype().size_in_bytes()
    }
}

pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Tensor>,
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
        // A view would take all of this tensor along to a GPU.
        self.narrow(0, rows.start, rows.len())?.force_contiguous()
    }
}
