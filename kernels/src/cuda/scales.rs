//! An FP8 matrix's scales, which are gathered on the host while its codes are loaded.

use std::ops::Range;

use crate::Codes;

/// The inputs, and the outputs, that share a scale in a block of FP8 weights as cuBLASLt takes them.
pub const SCALE_BLOCK: usize = 128;
/// The tiled kernel divides by scales. One that is this far below its row's largest counts as 0.
const NEGLIGIBLE: f32 = 1e-18;
/// cuBLASLt pads the scales of each 128 outputs to a multiple of this many.
const BLOCK_STRIDE: usize = 4;

pub struct Scales {
    outputs: usize,
    /// The outputs, padded to whole strips.
    stride: usize,
    groups: usize,
    /// `[group][output]`. It takes memory only while the matrix is being loaded.
    values: Vec<f32>,
    rows_done: usize,
}

impl Scales {
    pub fn new(outputs: usize, stride: usize, groups: usize) -> Self {
        Self { outputs, stride, groups, values: Vec::new(), rows_done: 0 }
    }

    /// Takes `[row][group]`. After the last rows it returns all, as `cuda/matrix.cuh` has them.
    pub fn add(&mut self, rows: Range<usize>, scales: &[f32]) -> Option<Vec<f32>> {
        self.values.resize(self.groups * self.stride, 1.0);
        self.rows_done += rows.len();
        for (row, scales) in rows.zip(scales.chunks_exact(self.groups)) {
            self.values[row..].iter_mut().step_by(self.stride).zip(scales).for_each(|(to, &scale)| *to = scale);
        }
        (self.rows_done == self.outputs).then(|| std::mem::take(&mut self.values))
    }

    /// `[128 outputs][group]` for cuBLASLt, if each 128 outputs have the same scales.
    pub fn of_blocks(&self, all: &[f32]) -> Option<Vec<f32>> {
        let block_stride = self.groups.next_multiple_of(BLOCK_STRIDE);
        let mut blocks = vec![1.0; self.outputs.div_ceil(SCALE_BLOCK) * block_stride];
        for (group, scales) in all.chunks_exact(self.stride).enumerate() {
            for (block, scales) in scales[..self.outputs].chunks(SCALE_BLOCK).enumerate() {
                if scales.iter().any(|&scale| scale != scales[0]) {
                    return None;
                }
                blocks[block * block_stride + group] = scales[0];
            }
        }
        Some(blocks)
    }
}

/// Gives groups with a negligible scale codes of 0, and their row's largest scale.
pub fn replace_negligible(Codes { codes, scales, .. }: &mut Codes, inputs: usize, group: usize) {
    for (codes, scales) in codes.chunks_exact_mut(inputs).zip(scales.chunks_exact_mut(inputs.div_ceil(group))) {
        let largest = scales.iter().fold(NEGLIGIBLE, |largest, scale| largest.max(scale.abs()));
        for (codes, scale) in codes.chunks_mut(group).zip(scales) {
            if scale.abs() < largest * NEGLIGIBLE {
                codes.fill(0);
                *scale = largest;
            }
        }
    }
}
