//! From sources to matrices, a strip at a time on every thread.

use std::sync::{Arc, OnceLock};

use bytemuck::cast_slice_mut;
use candle_core::{DType, Result};

use super::floats::{self, Compressed, Floats};
use super::fp8::Fp8;
use super::int4::Int4;
use super::int16::Int16;
use super::layout::Layout;
use super::tiled::tile_start;
use super::words::Words;
use super::{Shape, Stored};
use crate::cpu::compression::SideInfo;
use crate::cpu::memory::{Pages, write, zeroed};
use crate::cpu::product::CompressedMultiplier;
use crate::cpu::tile::{LANES, with_element};
use crate::cpu::{Cpu, Isa};
use crate::matrix::Opaque;
use crate::{Format, Matrix, MatrixSource, QuantisedSource, Setup, Source};

struct Plan<'a> {
    shape: Shape,
    packing: Packing<'a>,
}

#[derive(Clone, Copy)]
enum Packing<'a> {
    Floats { source: &'a dyn MatrixSource, dtype: DType, compression: Option<CompressedMultiplier> },
    Fp8(&'a dyn QuantisedSource, Fp8),
    Int4(&'a dyn QuantisedSource, Int4),
    Int16(&'a dyn QuantisedSource, Int16),
    Words(&'a dyn MatrixSource, Words),
}

/// The matrices share one allocation, so that huge pages can cover them all.
pub fn load(cpu: &Cpu, setup: &Setup, sources: &[Source], loaded: &dyn Fn(usize)) -> Result<Vec<Matrix>> {
    let plans = sources.iter().map(|&source| Plan::new(cpu.isa, setup, source)).collect::<Result<Vec<_>>>()?;
    let all = zeroed::<u8>(plans.iter().map(Plan::bytes).sum(), Pages::Huge)?;
    let most_inputs = plans.iter().map(|plan| plan.shape.inputs).max().unwrap_or(0);
    let depths: Arc<[usize]> = (0..most_inputs.div_ceil(LANES)).map(|depth| tile_start(depth, 0)).collect();
    let mut start = 0;
    let load = |plan: &Plan| {
        let bytes = all.narrow(0, start, plan.bytes())?;
        let Shape { outputs, inputs } = plan.shape;
        start += plan.bytes();
        let side_info = write(&bytes, &[plan.bytes()], |out| plan.pack(cpu, out))??;
        loaded(outputs * inputs);
        let (layout, input_order): (Box<dyn Layout>, _) = match plan.packing {
            Packing::Floats { compression: Some(multiplier), .. } => {
                (Box::new(Compressed { plain: Floats::new(cpu.isa, plan.shape), multiplier, side_info }), None)
            }
            Packing::Floats { dtype, .. } => (
                with_element!(dtype, W => Ok(Box::new(Floats::<W>::new(cpu.isa, plan.shape)) as Box<dyn Layout>))?,
                None,
            ),
            Packing::Words(_, layout) => (Box::new(layout), None),
            Packing::Fp8(source, layout) => (Box::new(layout), source.input_order()),
            Packing::Int4(source, layout) => (Box::new(layout), source.input_order()),
            Packing::Int16(source, layout) => (Box::new(layout), source.input_order()),
        };
        let input_order = input_order.map(Vec::from);
        let stored = Opaque::new(Stored { bytes, layout, depths: Arc::clone(&depths), input_order });
        Ok(Matrix { stored, outputs, inputs, bytes: plan.bytes(), elsewhere: Default::default() })
    };
    plans.iter().map(load).collect()
}

impl<'a> Plan<'a> {
    fn new(isa: Isa, &Setup { dtype, byte_inputs, floats_as_words, .. }: &Setup, source: Source<'a>) -> Result<Self> {
        let (outputs, inputs) = source.shape();
        let shape = Shape { outputs, inputs };
        let packing = match source {
            Source::Floats(source) if let Some(layout) = Words::new(isa, shape).filter(|_| floats_as_words) => {
                Packing::Words(source, layout)
            }
            Source::Floats(source) => {
                Packing::Floats { source, dtype, compression: floats::compression(isa, dtype, source, shape)? }
            }
            Source::Quantised(source) => {
                source.format().check(inputs)?;
                match source.format() {
                    Format::Fp8 { group } => Packing::Fp8(source, Fp8::new(isa, shape, group)),
                    Format::Int4 { group, .. } => Packing::Int4(source, Int4 { isa, shape, group, byte_inputs }),
                    Format::Int8 { group, .. } => Packing::Int16(source, Int16 { isa, shape, group, is_fp4: false }),
                    Format::Fp4 { group, .. } => Packing::Int16(source, Int16 { isa, shape, group, is_fp4: true }),
                }
            }
        };
        Ok(Self { shape, packing })
    }

    fn strip_bytes(&self) -> usize {
        match self.packing {
            Packing::Floats { dtype, compression, .. } => {
                floats::strip_len(self.shape.inputs, compression.is_some()) * dtype.size_in_bytes()
            }
            Packing::Fp8(_, layout) => layout.strip_bytes(),
            Packing::Int4(_, layout) => layout.strip_bytes(),
            Packing::Int16(_, layout) => layout.strip_bytes(),
            Packing::Words(_, layout) => layout.strip_bytes(),
        }
    }

    fn bytes(&self) -> usize {
        self.shape.strips() * self.strip_bytes()
    }

    /// Returns the side information of a compressed matrix.
    fn pack(&self, cpu: &Cpu, out: &mut [u8]) -> Result<Vec<SideInfo>> {
        let results: Vec<OnceLock<Result<Option<SideInfo>>>> =
            (0..self.shape.strips()).map(|_| OnceLock::new()).collect();
        let isa = cpu.isa;
        cpu.pool.for_rows(out, self.strip_bytes(), |strip, out| {
            results[strip].get_or_init(|| self.pack_strip(isa, out, strip));
        });
        let side_info = results.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        Ok(side_info.into_iter().flatten().collect())
    }

    fn pack_strip(&self, isa: Isa, out: &mut [u8], strip: usize) -> Result<Option<SideInfo>> {
        let rows = self.shape.rows_of(strip);
        match self.packing {
            Packing::Floats { source, dtype, compression } => {
                let rows = source.read(rows)?;
                return with_element!(dtype, W => {
                    floats::pack::<W>(isa, cast_slice_mut(out), &rows, self.shape, compression.is_some())
                });
            }
            Packing::Fp8(source, layout) => layout.pack(out, &source.read(rows)?),
            Packing::Int4(source, layout) => layout.pack(out, &source.read(rows)?),
            Packing::Int16(source, layout) => layout.pack(out, source.read(rows)?),
            Packing::Words(source, layout) => layout.pack(out, &source.read(rows)?)?,
        }
        Ok(None)
    }
}
