//! Mixtures of experts, replayed from a recording. The router's sums are exact, so both sides choose the same experts.

use candle_core::{DType, Result, Tensor};

use super::cases::norm;
use super::matrices::Storage::{self, Floats, Quantised, Shuffled};
use super::matrices::{exact_in_fp8, linear};
use super::quantised::{FP8_BLOCKS, FP8_INPUTS, INT4_PLAIN, INT4_ZEROS, INT8_ZEROS, MXFP4, NVFP4, allowance};
use super::{Pair, download, poisoned, random, upload};
use crate::{Activation, Batch, Experts, Format, Linear, MixInputs, Router, Routing, Scoring, Source, Term};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shared {
    None,
    Plain,
    Gated,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    experts: usize,
    chosen: usize,
    width: usize,
    inner: usize,
    normalise: bool,
    scoring: Scoring,
    activation: Activation,
    /// The router's and the experts' biases, and a scale for each expert.
    has_vectors: bool,
    shared: Shared,
    /// The parts of the gate and up projection, for each expert in turn. The first is also how `down` is stored.
    storage: &'static [&'static [Storage]],
}

const SMALL: Case = Case {
    rows: 5,
    experts: 4,
    chosen: 2,
    width: 96,
    inner: 64,
    normalise: true,
    scoring: Scoring::Softmax,
    activation: Activation::Silu,
    has_vectors: false,
    shared: Shared::None,
    storage: &[&[Floats]],
};
const MIXED: &[&[Storage]] =
    &[&[Shuffled(INT4_ZEROS), Shuffled(INT4_PLAIN)], &[Floats], &[Quantised(INT4_PLAIN), Floats]];

pub fn compare_all(pair: &mut Pair) -> Result<()> {
    let fp8: &[&[Storage]] = &[&[Quantised(FP8_BLOCKS)]];
    let int4: &[&[Storage]] = &[&[Quantised(INT4_ZEROS)]];
    let sigmoid = |groups, kept| Scoring::Sigmoid { groups, kept };
    let clamped = Activation::ClampedSilu { alpha: 1.702, limit: 1.0 };
    let narrow = Case { width: 32, inner: 32, ..SMALL };
    let cases = [
        Case { rows: 1, ..SMALL },
        Case { rows: 11, width: 72, inner: 40, normalise: false, ..SMALL },
        Case { rows: 3, experts: 70, chosen: 8, width: 32, inner: 32, normalise: false, ..SMALL },
        Case { rows: 25, ..SMALL },
        // Some experts have more tokens than a block takes.
        Case { rows: 150, experts: 3, chosen: 3, width: 32, inner: 32, ..SMALL },
        Case { storage: fp8, width: 160, ..SMALL },
        Case { storage: fp8, rows: 40, ..SMALL },
        Case { storage: int4, ..SMALL },
        Case { storage: int4, rows: 20, experts: 2, chosen: 1, width: 2080, inner: 32, ..SMALL },
        Case { storage: MIXED, rows: 18, ..SMALL },
        Case { experts: 40, chosen: 4, scoring: sigmoid(4, 2), shared: Shared::Plain, ..narrow },
        Case { rows: 19, scoring: sigmoid(1, 1), normalise: false, activation: Activation::Relu2, ..SMALL },
        Case { experts: 16, activation: Activation::GeluTanh, shared: Shared::Gated, ..narrow },
        Case { rows: 19, activation: clamped, has_vectors: true, ..SMALL },
        Case { inner: 40, activation: clamped, has_vectors: true, normalise: false, ..SMALL },
        Case { storage: &[&[Quantised(MXFP4)]], activation: clamped, has_vectors: true, ..SMALL },
        Case { storage: &[&[Quantised(NVFP4)], &[Quantised(INT8_ZEROS)]], rows: 20, ..SMALL },
        // These go round Hopper's stages, in several blocks each way, and the second is split along its inputs.
        Case { storage: fp8, rows: 140, experts: 2, width: 672, inner: 32, has_vectors: true, ..SMALL },
        Case { storage: fp8, rows: 17, experts: 2, chosen: 1, width: 1056, inner: 160, ..SMALL },
        Case { storage: &[&[Quantised(FP8_BLOCKS)], &[Quantised(Format::Fp8 { group: 32 })]], rows: 18, ..SMALL },
        Case { storage: &[&[Quantised(MXFP4)]], rows: 70, inner: 160, activation: clamped, has_vectors: true, ..SMALL },
        Case { storage: MIXED, activation: clamped, has_vectors: true, ..SMALL },
    ];
    cases.into_iter().try_for_each(|case| compare(pair, case))?;
    [(3, 72, false), (2, 4104, true)].into_iter().try_for_each(|case| compare_terms(pair, case))
}

/// Rows, their width, and whether the terms have norms.
fn compare_terms(pair: &mut Pair, case @ (rows, width, has_norms): (usize, usize, bool)) -> Result<()> {
    pair.compare("sum of two blocks", case, pair.one_rounding(), |kernels| {
        let dtype = kernels.activation_dtype();
        let values =
            [upload(kernels, &random(rows, width, 1)?, dtype)?, upload(kernels, &random(rows, width, 2)?, dtype)?];
        let norms = [norm(kernels, width, 3)?, norm(kernels, width, 4)?];
        let out = poisoned(kernels, dtype, rows, width)?;
        kernels
            .sum_terms(&out, [0, 1].map(|at| Term { values: &values[at], norm: has_norms.then_some(&norms[at]) }))?;
        download(&out)
    })
}

/// For a layer that has matrices of these kinds.
pub fn tolerance(pair: &Pair, parts: &[Storage]) -> f32 {
    let has_fp8 = parts.iter().any(|part| matches!(part.format(), Some(Format::Fp8 { .. })));
    3.0 * (2.0 * pair.one_rounding() + allowance(pair, parts)) + f32::from(has_fp8) * FP8_INPUTS
}

fn compare(pair: &mut Pair, case: Case) -> Result<()> {
    let Case {
        rows,
        experts: count,
        chosen,
        width,
        inner,
        normalise,
        scoring,
        activation,
        has_vectors,
        shared,
        storage,
    } = case;
    let tolerance = tolerance(pair, &storage.concat());
    pair.compare_sides("experts", case, tolerance, |side| {
        let kernels = side.kernels;
        let parts = |expert: usize| storage[expert % storage.len()];
        // The last two experts tie in every row.
        let router = random(count - 1, width, 1)?;
        let gate = random(1, width, 4)?;
        let router = [&router, &router.narrow(0, count - 2, 1)?, &gate];
        let router = (Tensor::cat(&router[..2 + usize::from(shared == Shared::Gated)], 0)? / 4.0)?;
        let dtype = kernels.activation_dtype();
        let vector = |wanted: bool, len, dtype, seed| {
            wanted.then(|| upload(kernels, &(random(1, len, seed)?.flatten_all()? / 2.0)?, dtype)).transpose()
        };
        let projection = |parts, shape: (usize, usize), seed: usize| {
            let bias = vector(has_vectors, shape.0, dtype, seed as u64)?;
            Ok(Linear { bias, ..linear(side, parts, shape, seed as u64)? })
        };
        let outputs = activation.projections() * inner;
        let gate_up = (0..count).map(|expert| projection(parts(expert), (outputs, width), expert));
        let down = (0..count).map(|expert| projection(&parts(expert)[..1], (width, inner), count + expert));
        let is_sigmoid = scoring != Scoring::Softmax;
        let mixture = kernels.mixture(Experts {
            elsewhere: Default::default(),
            router: Router {
                matrix: kernels.load_matrices(&[Source::Floats(&router)])?.remove(0),
                routing: Routing { scoring, chosen, normalise, scale: if is_sigmoid { 2.5 } else { 1.0 } },
                bias: vector(has_vectors, count, DType::F32, 5)?,
                correction: vector(is_sigmoid, count, DType::F32, 6)?,
                scales: vector(has_vectors, count, DType::F32, 7)?,
            },
            gate_up: gate_up.collect::<Result<_>>()?,
            down: down.collect::<Result<_>>()?,
            activation,
        })?;
        let input = upload(kernels, &exact_in_fp8(rows, width)?, kernels.activation_dtype())?;
        let out = poisoned(kernels, input.dtype(), rows, width)?;
        let router = &upload(kernels, &random(rows, width, 2)?, dtype)?;
        let result = upload(kernels, &(random(rows, width, 3)? * 4.0)?, dtype)?;
        let inputs = MixInputs { experts: &input, router, shared: (shared != Shared::None).then_some(&result) };
        let batch = Batch::blank(rows);
        let pass = || kernels.mix(&out, inputs, &mixture);
        kernels.record(&batch, &pass)?;
        kernels.run(&batch, &pass)?;
        download(&out)
    })
}
