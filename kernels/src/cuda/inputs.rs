//! A matmul's inputs as its candidate takes them: in the order of the matrix's columns, and in 16 bits or FP8.

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::address::Address;
use super::candidate::Context;
use super::device::CudaGpu;
use super::launch::{Argument, arguments};
use super::memory::{Buffer, bytes_for};
use super::row_threads::threads_in_turns;
use super::scales::SCALE_BLOCK;
use super::weights::{WeightType, Weights};

/// As in `cuda/basic.cu`.
const REORDERED_ROWS: usize = 16;
/// With a scale for each group, cuBLASLt takes only a multiple of this many rows. Its manual says 4, but NVIDIA's
/// Transformer Engine has found that it needs 8.
pub const ROW_MULTIPLE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputType {
    Elements,
    /// FP8, with a scale for each row.
    Fp8Rows,
    /// FP8, with a scale for each 128 values of a row. Rows of zeros pad it to a [`ROW_MULTIPLE`].
    Fp8Groups,
}

#[derive(Clone, Copy)]
pub struct Inputs {
    pub start: Address,
    pub rows: usize,
    pub width: usize,
    pub input_type: InputType,
    pub scales: Address,
    /// The column that each input has been moved to; 0 if they are in order.
    pub places: Address,
}

/// Which expert each row of a result belongs to.
#[derive(Clone, Copy)]
pub struct Assignments {
    pub count: usize,
    pub choices: Address,
    /// Each expert's [`Weights`].
    pub experts: Address,
}

/// Mirrors the struct in `cuda/quantise.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Quantised {
    codes: Address,
    scales: Address,
    rows: u32,
    has_groups: u32,
}

/// The bytes that [`Inputs::prepare`] may need for a matrix.
pub fn scratch_bytes(gpu: &CudaGpu, kind: WeightType, reorders: bool, rows: usize, width: usize) -> usize {
    bytes_for(&parts(reorders, kind == WeightType::Fp8 && gpu.architecture >= 89, rows, width))
}

/// The bytes of the reordered inputs, of their FP8 codes, and of their scales.
fn parts(reorders: bool, quantises: bool, rows: usize, width: usize) -> [usize; 3] {
    let quantised_rows = if quantises { rows.next_multiple_of(ROW_MULTIPLE) } else { 0 };
    [usize::from(reorders) * rows * width * 2, quantised_rows * width, quantised_rows * width.div_ceil(SCALE_BLOCK) * 4]
}

impl Inputs {
    pub fn elements(start: Address, rows: usize, width: usize) -> Self {
        Self { start, rows, width, input_type: InputType::Elements, scales: 0, places: 0 }
    }

    pub fn is_quantised(self) -> bool {
        self.input_type != InputType::Elements
    }

    pub fn padded_rows(self) -> usize {
        if self.input_type == InputType::Fp8Groups { self.rows.next_multiple_of(ROW_MULTIPLE) } else { self.rows }
    }

    /// For the kernels of `cuda/quantise.cu`, which have a block for each of the padded rows.
    pub fn quantised_argument(self) -> Argument {
        let has_groups = (self.input_type == InputType::Fp8Groups).into();
        Argument::of(Quantised { codes: self.start, scales: self.scales, rows: self.rows as u32, has_groups })
    }

    /// How the kernel before a matmul should write these inputs, so that they need no kernel of their own.
    pub fn as_taken(self, weights: Weights, input_type: InputType, scratch: &Buffer) -> Result<Self> {
        match (weights.order != 0, input_type) {
            (_, InputType::Elements) => Ok(Self { places: weights.places(), ..self }),
            (true, _) => Ok(self),
            (false, _) => {
                let [_, start, scales] = scratch.divide(parts(false, true, self.rows, self.width))?;
                Ok(Self { start, scales, input_type, ..self })
            }
        }
    }

    /// Reorders and quantises the inputs, unless the kernel that wrote them has done so.
    /// Reordering gives each of the `assignments` a row of its own.
    pub fn prepare(
        mut self,
        context: &Context,
        weights: Weights,
        input_type: InputType,
        scratch: &Buffer,
        assignments: Option<Assignments>,
    ) -> Result<Self> {
        if self.places != 0 || self.is_quantised() {
            return Ok(self);
        }
        let reorders = weights.order != 0;
        let quantises = input_type != InputType::Elements;
        let rows = assignments.filter(|_| reorders).map_or(self.rows, |assignments| assignments.count);
        let width = self.width;
        let [reordered, codes, scales] = scratch.divide(parts(reorders, quantises, rows, width))?;
        if reorders {
            let (blocks, experts, choices) = match assignments {
                Some(assignments) => (rows, assignments.experts, assignments.choices),
                None => (rows.div_ceil(REORDERED_ROWS), 0, 0),
            };
            let per_input = rows / self.rows;
            let arguments = arguments![reordered, self.start, weights.order, experts, choices, rows, width, per_input];
            context.kernel("basic", "reorder_inputs")?.launch((blocks, width.div_ceil(128)), 128, arguments)?;
            self = Self::elements(reordered, rows, width);
        }
        if quantises {
            let quantised = Self { start: codes, scales, input_type, ..self };
            let arguments = arguments![quantised.quantised_argument(), self.start, width];
            let threads = threads_in_turns(rows, width)?;
            context.kernel("quantise", "quantise_inputs")?.launch((quantised.padded_rows(), 1), threads, arguments)?;
            self = quantised;
        }
        Ok(self)
    }
}
