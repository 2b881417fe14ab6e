//! A quantised matrix as floats, for where the kernels do not take its format.

use std::ops::Range;

use candle_core::{Result, Tensor};
use paceline_kernels::{Codes, Format, MatrixSource, QuantisedSource};

pub struct Dequantised(pub Box<dyn QuantisedSource>);

struct SomeRows<'a>(&'a dyn QuantisedSource, Range<usize>);

impl MatrixSource for Dequantised {
    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        <dyn QuantisedSource>::dequantise(&SomeRows(&*self.0, rows))
    }
}

impl QuantisedSource for SomeRows<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.1.len(), self.0.shape().1)
    }

    fn format(&self) -> Format {
        self.0.format()
    }

    fn input_order(&self) -> Option<&[u32]> {
        self.0.input_order()
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        self.0.read(self.1.start + rows.start..self.1.start + rows.end)
    }
}
