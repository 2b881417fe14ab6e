//! From sources to matrices, a strip at a time on every thread.

use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use candle_core::{DType, Result};

use super::squeeze::Key;
use super::{Layout, Shape, Stored, floats, fp8, int4};
use crate::cpu::memory::{Pages, write, zeroed};
use crate::cpu::tile::with_element;
use crate::cpu::{Cpu, Isa};
use crate::matrix::Opaque;
use crate::{Format, Matrix, Source};

struct Plan<'a> {
    source: Source<'a>,
    shape: Shape,
    squeezed: bool,
    strip_bytes: usize,
}

/// The matrices share one allocation, so that huge pages can cover them all.
pub fn load(cpu: &Cpu, dtype: DType, sources: &[Source]) -> Result<Vec<Matrix>> {
    let plans = sources.iter().map(|&source| Plan::new(cpu, dtype, source)).collect::<Result<Vec<_>>>()?;
    let all = zeroed::<u8>(plans.iter().map(Plan::bytes).sum(), Pages::Huge)?;
    let mut start = 0;
    let load = |plan: &Plan| {
        let (bytes, Shape { outputs, inputs }) = (all.narrow(0, start, plan.bytes())?, plan.shape);
        start += plan.bytes();
        let keys = write(&bytes, &[plan.bytes()], |out| plan.pack(cpu, dtype, out))??;
        let (layout, input_order) = match plan.source {
            Source::Floats(_) => (Layout::Floats(dtype, keys), None),
            Source::Quantised(source) => (Layout::Quantised(source.format()), source.input_order().map(Vec::from)),
        };
        Ok(Matrix { stored: Opaque::new(Stored { bytes, layout, input_order }), outputs, inputs, bytes: plan.bytes() })
    };
    plans.iter().map(load).collect()
}

impl<'a> Plan<'a> {
    fn new(cpu: &Cpu, dtype: DType, source: Source<'a>) -> Result<Self> {
        let (outputs, inputs) = source.shape();
        let shape = Shape { outputs, inputs };
        let (squeezed, strip_bytes) = match source {
            Source::Floats(source) => {
                let squeezed = floats::can_squeeze(cpu.isa, dtype, source, shape)?;
                (squeezed, floats::stored_strip_len(shape, squeezed) * dtype.size_in_bytes())
            }
            Source::Quantised(source) => {
                source.format().check(inputs)?;
                match source.format() {
                    Format::Fp8 { group } => (false, fp8::Layout { shape, group }.strip_bytes()),
                    Format::Int4 { group, .. } => (false, int4::Layout { shape, group }.strip_bytes()),
                }
            }
        };
        Ok(Self { source, shape, squeezed, strip_bytes })
    }

    fn bytes(&self) -> usize {
        self.shape.strips() * self.strip_bytes
    }

    /// Returns the keys of a squeezed matrix.
    fn pack(&self, cpu: &Cpu, dtype: DType, out: &mut [u8]) -> Result<Option<Vec<Key>>> {
        let results: Vec<OnceLock<Result<Option<Key>>>> = (0..self.shape.strips()).map(|_| OnceLock::new()).collect();
        let isa = cpu.isa;
        cpu.pool.for_rows(out, self.strip_bytes, |strip, out| {
            results[strip].get_or_init(|| self.pack_strip(isa, dtype, out, strip));
        });
        let keys = results.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        Ok(keys.into_iter().collect())
    }

    fn pack_strip(&self, isa: Isa, dtype: DType, out: &mut [u8], strip: usize) -> Result<Option<Key>> {
        let (shape, rows) = (self.shape, self.shape.rows_of(strip));
        match self.source {
            Source::Floats(source) => {
                with_element!(dtype, W => floats::pack::<W>(isa, cast_slice_mut(out), &source.read(rows)?, shape, self.squeezed))
            }
            Source::Quantised(source) => {
                match source.format() {
                    Format::Fp8 { group } => fp8::Layout { shape, group }.pack(out, &source.read(rows)?),
                    Format::Int4 { group, .. } => int4::Layout { shape, group }.pack(out, &source.read(rows)?),
                }
                Ok(None)
            }
        }
    }
}
