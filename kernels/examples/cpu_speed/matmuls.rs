//! The matmuls of a layer of SmolLM2-360M, and the experts of one of Qwen3-30B-A3B, in each width.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use paceline_kernels::{
    Activation, Codes, Experts, Format, Kernels, Linear, Matrix, MixInputs, QuantisedSource, Quantiser, Router,
    Routing, Setup, Source,
};

use crate::limits::Resource;
use crate::{Bench, MEMORY_BYTES, random, setup};

/// Outputs and inputs.
const DENSE: [(usize, usize); 4] = [(1600, 960), (960, 960), (5120, 960), (960, 2560)];
const EXPERT: [(usize, usize); 2] = [(2 * 768, 2048), (2048, 768)];
const EXPERTS: usize = 128;
const CHOSEN: usize = 8;

#[derive(Clone, Copy)]
struct Width {
    name: &'static str,
    bits: usize,
    multiplier: Resource,
    /// The multiplier's products for each one of the matmul.
    products: usize,
}

const WIDTHS: [Width; 4] = [
    Width { name: "bf16", bits: 16, multiplier: Resource::Bf16Products, products: 1 },
    Width { name: "fp8", bits: 8, multiplier: Resource::Bf16Products, products: 1 },
    Width { name: "int4", bits: 4, multiplier: Resource::ByteProducts, products: 1 },
    Width { name: "int4 by 16 bits", bits: 4, multiplier: Resource::ByteProducts, products: 2 },
];

pub fn dense(bench: &mut Bench) -> Result<()> {
    for width in WIDTHS {
        let name = |rows| format!("{} matmuls, {rows} rows", width.name);
        let wanted: Vec<usize> = [1, 4, 16, 128].into_iter().filter(|&rows| bench.wants(&name(rows))).collect();
        if wanted.is_empty() {
            continue;
        }
        let kernels = width.kernels(bench)?;
        let layers = width.load(&*kernels, DENSE, MEMORY_BYTES * 8 / width.bits / weights(&DENSE))?;
        for rows in wanted {
            let buffers = |&(outputs, inputs)| Ok((kernels.buffer(DType::F32, rows, outputs)?, random(rows, inputs)?));
            let buffers = DENSE.iter().map(buffers).collect::<Result<Vec<_>>>()?;
            let products = rows * weights(&DENSE) * width.products;
            bench.report(
                &name(rows),
                [(Resource::ReadBytes, bytes(&layers[0])), (width.multiplier, products)],
                |call| {
                    let mut calls = layers[call % layers.len()].iter().zip(&buffers);
                    calls.try_for_each(|(linear, (out, input))| kernels.linear(out, input, linear))
                },
            )?;
        }
    }
    Ok(())
}

/// With the routing and the activation. The rows choose the experts in turn, so each gets as many.
pub fn experts(bench: &mut Bench) -> Result<()> {
    let hidden = EXPERT[0].1;
    for width in &WIDTHS[..3] {
        let name = |rows| format!("{} experts, {rows} rows", width.name);
        let wanted: Vec<usize> = [1, 16, 512].into_iter().filter(|&rows| bench.wants(&name(rows))).collect();
        if wanted.is_empty() {
            continue;
        }
        let kernels = width.kernels(bench)?;
        let all = width.load(&*kernels, EXPERT, EXPERTS)?;
        let expert_bytes = bytes(&all[0]);
        let first_inputs = Tensor::eye(hidden, DType::F32, &Device::Cpu)?.narrow(0, 0, EXPERTS)?;
        let router = kernels.load_matrices(&[Source::Floats(&first_inputs)])?.remove(0);
        let router_bytes = router.bytes();
        let (gate_up, down) = all.into_iter().map(|[gate_up, down]| (gate_up, down)).unzip();
        let router = Router::new(router, Routing::softmax(CHOSEN, true));
        let activation = Activation::Silu;
        let mixture = kernels.mixture(Experts { router, gate_up, down, activation, elsewhere: Default::default() })?;
        for rows in wanted {
            let inputs = (0..EXPERTS / CHOSEN).map(|call| choosing(rows, hidden, call)).collect::<Result<Vec<_>>>()?;
            let out = kernels.buffer(DType::F32, rows, hidden)?;
            let bytes = router_bytes + EXPERTS.min(rows * CHOSEN) * expert_bytes;
            let products = rows * CHOSEN * weights(&EXPERT);
            bench.report(&name(rows), [(Resource::ReadBytes, bytes), (width.multiplier, products)], |call| {
                kernels.mix(&out, MixInputs::new(&inputs[call % inputs.len()]), &mixture)
            })?;
        }
    }
    Ok(())
}

/// Rows whose first values, which are the router's logits, pick each group of experts in turn, from number `first`.
fn choosing(rows: usize, width: usize, first: usize) -> Result<Tensor> {
    let mut values: Vec<Vec<f32>> = random(rows, width)?.to_vec2()?;
    for (row, values) in values.iter_mut().enumerate() {
        values[(first + row) * CHOSEN % EXPERTS..][..CHOSEN].fill(2.0);
    }
    Tensor::new(values, &Device::Cpu)
}

fn weights(shapes: &[(usize, usize)]) -> usize {
    shapes.iter().map(|(outputs, inputs)| outputs * inputs).sum()
}

fn bytes(linears: &[Linear]) -> usize {
    linears.iter().flat_map(|linear| &linear.parts).map(Matrix::bytes).sum()
}

impl Width {
    fn kernels(self, bench: &Bench) -> Result<Box<dyn Kernels>> {
        bench.processor.kernels(Setup { byte_inputs: self.products == 1, ..setup() })
    }

    /// That many copies of matrices of these shapes.
    fn load<const N: usize>(
        self,
        kernels: &dyn Kernels,
        shapes: [(usize, usize); N],
        copies: usize,
    ) -> Result<Vec<[Linear; N]>> {
        let floats = shapes.iter().map(|&(outputs, inputs)| random(outputs, inputs)).collect::<Result<Vec<_>>>()?;
        let quantise = if self.bits == 8 { Quantiser::fp8 } else { Quantiser::int4 };
        let quantised = floats.iter().map(|weights| Quantised::new(&quantise(Box::new(weights.clone()))));
        let quantised = quantised.collect::<Result<Vec<_>>>()?;
        let source = |index: usize| match self.bits {
            16 => Source::Floats(&floats[index % N]),
            _ => Source::Quantised(&quantised[index % N]),
        };
        let mut matrices = kernels.load_matrices(&(0..copies * N).map(source).collect::<Vec<_>>())?.into_iter();
        let mut linear = |_| Linear { parts: matrices.next().into_iter().collect(), bias: None };
        Ok((0..copies).map(|_| shapes.map(&mut linear)).collect())
    }
}

/// A matrix that is quantised once, however often it is loaded.
struct Quantised {
    shape: (usize, usize),
    format: Format,
    all: Codes,
}

impl Quantised {
    fn new(source: &Quantiser) -> Result<Self> {
        Ok(Self { shape: source.shape(), format: source.format(), all: source.read(0..source.shape().0)? })
    }
}

impl QuantisedSource for Quantised {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn format(&self) -> Format {
        self.format
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        Ok(self.all.select(self.shape.0, rows))
    }
}
