//! compressed-tensors' INT4: codes as `[output][input / 8]` words, scales as `[output][group]`, and zero points as
//! `[output / 8][group]` words. Codes and zero points are both stored 8 above their signed values.

use std::ops::Range;

use anyhow::Result;
use paceline_kernels::{Codes, Format, QuantisedSource};
use safetensors::Dtype;

use super::nibble;
use crate::checkpoint::{Checkpoint, FLOATS, Stored};
use crate::module::Module;

pub struct Packed {
    codes: Stored,
    scales: Stored,
    zeros: Option<Stored>,
    inputs: usize,
    group: usize,
    order: Option<Vec<u32>>,
}

impl Packed {
    pub fn open(
        checkpoint: &Checkpoint,
        module: &Module,
        group: usize,
        symmetric: bool,
        order: Option<Vec<u32>>,
    ) -> Result<Self> {
        let outputs = module.outputs;
        let inputs = module.inputs;
        let groups = module.inputs.div_ceil(group);
        let words = |part, shape: [usize; 2]| checkpoint.tensor(module, part)?.checked(&[Dtype::I32], &shape);
        Ok(Self {
            codes: words("weight_packed", [outputs, inputs.div_ceil(8)])?,
            scales: checkpoint.tensor(module, "weight_scale")?.checked(FLOATS, &[outputs, groups])?,
            zeros: (!symmetric).then(|| words("weight_zero_point", [outputs.div_ceil(8), groups])).transpose()?,
            inputs,
            group,
            order,
        })
    }

    fn read_zeros(&self, rows: Range<usize>) -> candle_core::Result<Vec<u8>> {
        let groups = self.scales.shape[1];
        let first = rows.start / 8;
        let Some(zeros) = &self.zeros else { return Ok(vec![8; rows.len() * groups]) };
        let words = &zeros.rows(first..rows.end.div_ceil(8))?;
        let of_row =
            |row| (0..groups).map(move |group| nibble(words, ((row / 8 - first) * groups + group) * 8 + row % 8));
        Ok(rows.flat_map(of_row).collect())
    }
}

impl QuantisedSource for Packed {
    fn shape(&self) -> (usize, usize) {
        (self.codes.shape[0], self.inputs)
    }

    fn format(&self) -> Format {
        Format::Int4 { group: self.group, zero_points: self.zeros.is_some() }
    }

    fn input_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, rows: Range<usize>) -> candle_core::Result<Codes> {
        let mut codes = Vec::with_capacity(rows.len() * self.inputs);
        for row in self.codes.rows(rows.clone())?.chunks_exact(4 * self.codes.shape[1]) {
            match &self.order {
                Some(order) => codes.extend(order.iter().map(|&input| nibble(row, input as usize))),
                None => codes.extend((0..self.inputs).map(|input| nibble(row, input))),
            }
        }
        let groups = self.scales.shape[1];
        let scales = self.scales.finite_floats(rows.start * groups..rows.end * groups)?;
        Ok(Codes { codes, scales, zeros: self.read_zeros(rows)? })
    }
}
