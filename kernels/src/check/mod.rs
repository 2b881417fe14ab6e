//! Holds a processor's kernels to the portable CPU kernels in `f32`, and times them against a GPU's limits.

mod adapters;
mod attention;
mod candidates;
mod cases;
mod collectives;
mod encoders;
mod experts;
mod latent;
mod matrices;
mod offload;
mod quantised;
mod recurrent;
mod sampling;
mod speed;
mod streams;

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::LayerGroups;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub use self::candidates::{Call, FixedKernels, Problem, Tester, all_but_plain};
pub use self::collectives::{AllReduceTime, CollectiveResults, collectives};
pub use self::speed::{Bound, CausalAttention, Decode, Speed, Timing, time};
use crate::{Backends, Heads, Isa, Kernels, Processor, Setup};

/// Enough for every case.
const MAX_ROWS: usize = 2048;
const MAX_TABLE_ENTRIES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Comparison {
    pub kernel: &'static str,
    pub case: String,
    /// The largest difference in any row, as a share of that row's largest value.
    pub error: f32,
    pub tolerance: f32,
}

impl Comparison {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Every kernel and variant in both 16-bit types, on odd sizes and at the edges of tiles and blocks.
pub fn compare_all(processor: &Processor, backends: &Backends) -> Result<Vec<Comparison>> {
    Ok([compare_type(processor, backends, DType::BF16)?, compare_type(processor, backends, DType::F16)?].concat())
}

fn compare_type(processor: &Processor, backends: &Backends, dtype: DType) -> Result<Vec<Comparison>> {
    let mut all = Vec::new();
    let mut with = |setup, cases: &dyn Fn(&mut Pair) -> Result<()>| {
        let mut pair = Pair::new(processor, setup, backends)?;
        cases(&mut pair).map(|()| all.append(&mut pair.comparisons))
    };
    let variants = [
        (4, 2, 64, 16),
        (7, 1, 128, 5),
        (2, 1, 256, 32),
        (3, 3, 80, 16),
        (20, 1, 24, 1),
        (2, 2, 192, 7),
        (2, 1, 512, 16),
    ];
    let variants = variants.map(|(query, kv, size, block)| (Setup::new(dtype, block), Heads { query, kv, size }));
    let usual = Setup::new(dtype, 16);
    with(usual, &|pair| {
        cases::compare_all(pair)?;
        quantised::compare_all(pair)?;
        [5, 288, 1001, 33_333].into_iter().try_for_each(|vocab| sampling::compare(pair, vocab))
    })?;
    with(usual, &experts::compare_all)?;
    with(usual, &streams::compare)?;
    with(usual, &adapters::compare_all)?;
    with(usual, &recurrent::compare_all)?;
    with(usual, &|pair| {
        encoders::compare_rowwise(pair)?;
        encoders::compare_attention(pair, Heads { query: 2, kv: 2, size: 72 }, 70)?;
        // Long enough to be split.
        encoders::compare_attention(pair, Heads { query: 1, kv: 1, size: 32 }, 1030)
    })?;
    let windowed = Setup { groups: LayerGroups { full: 0, sliding: 1, window: 9, ..LayerGroups::ONE }, ..usual };
    with(windowed, &|pair| encoders::compare_attention(pair, Heads { query: 4, kv: 2, size: 64 }, 37))?;
    with(Setup { floats_as_words: true, ..usual }, &encoders::compare_words)?;
    // More caches and blocks than one launch moves.
    with(usual, &|pair| offload::compare(pair, 96, 67, 70))?;
    for (index, (setup, heads)) in variants.into_iter().enumerate() {
        with(setup, &|pair| attention::compare_all(pair, heads, index < 3))?;
    }
    with(usual, &|pair| attention::compare_deeply(pair, Heads { query: 1, kv: 1, size: 128 }))?;
    // Windows within a block, and windows that are split in decoding and in a prompt.
    for (index, fp8_cache, [full, sliding, window]) in [
        (0, false, [0, 1, 1030]),
        (1, false, [0, 1, 1]),
        (2, false, [1, 2, 12]),
        (3, false, [0, 1, 140]),
        (0, true, [2, 1, 270]),
        (1, true, [1, 0, 0]),
        (2, true, [0, 1, 33]),
        (3, true, [1, 0, 0]),
        (6, true, [0, 1, 40]),
    ] {
        let (setup, heads) = variants[index];
        let setup = Setup { fp8_cache, groups: LayerGroups { full, sliding, window, ..LayerGroups::ONE }, ..setup };
        // The long case is slow, and tests how contexts are split, which is the same for both types.
        with(setup, &|pair| attention::compare_all(pair, heads, window > 1000 && dtype == DType::BF16))?;
    }
    for (index, (setup, heads, indexer)) in latent::variants(dtype).enumerate() {
        // The long cases are slow, and test what is the same for both types.
        let with_long = dtype == DType::BF16;
        with(setup, &|pair| {
            latent::compare_attention(pair, heads, with_long && [0, 5].contains(&index))?;
            latent::compare_indexer(pair, indexer, with_long && index < 2)
        })?;
    }
    Ok(all)
}

#[derive(Clone, Copy)]
struct Side<'a> {
    kernels: &'a dyn Kernels,
    is_reference: bool,
}

struct Pair {
    subject: Box<dyn Kernels>,
    reference: Box<dyn Kernels>,
    setup: Setup,
    comparisons: Vec<Comparison>,
}

type Rows = Vec<Vec<f32>>;

impl Pair {
    fn new(processor: &Processor, setup: Setup, backends: &Backends) -> Result<Self> {
        let setup = Setup { max_rows: MAX_ROWS, max_table_entries: MAX_TABLE_ENTRIES, ..setup };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let reference = Processor::Cpu { isa: Isa::Portable, threads }.kernels(Setup { dtype: DType::F32, ..setup })?;
        let subject = processor.kernels(setup)?;
        subject.use_backends(backends.clone());
        Ok(Self { subject, reference, setup, comparisons: Vec::new() })
    }

    /// The relative error of rounding to the 16-bit type once, and a little for the sums in `f32`.
    fn one_rounding(&self) -> f32 {
        1e-5 + if self.setup.dtype == DType::F16 { 1.0 / 2048.0 } else { 1.0 / 256.0 }
    }

    fn compare(
        &mut self,
        kernel: &'static str,
        case: impl std::fmt::Debug,
        tolerance: f32,
        run: impl Fn(&dyn Kernels) -> Result<Rows>,
    ) -> Result<()> {
        self.compare_sides(kernel, case, tolerance, |side| run(side.kernels))
    }

    fn compare_sides(
        &mut self,
        kernel: &'static str,
        case: impl std::fmt::Debug,
        tolerance: f32,
        run: impl Fn(Side) -> Result<Rows>,
    ) -> Result<()> {
        let actual = run(Side { kernels: &*self.subject, is_reference: false })?;
        let expected = run(Side { kernels: &*self.reference, is_reference: true })?;
        self.note(kernel, case, tolerance, &actual, &expected);
        Ok(())
    }

    fn note(
        &mut self,
        kernel: &'static str,
        case: impl std::fmt::Debug,
        tolerance: f32,
        actual: &Rows,
        expected: &Rows,
    ) {
        let case = format!("{} {case:?}", self.setup.dtype.as_str()).replace('"', "");
        self.comparisons.push(Comparison { kernel, case, error: largest_error(actual, expected), tolerance });
    }
}

/// Infinite for a value that is missing or no number.
fn largest_error(actual: &Rows, expected: &Rows) -> f32 {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return f32::INFINITY;
    }
    let row_error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let size = expected.iter().fold(f32::MIN_POSITIVE, |size, value| size.max(value.abs()));
        let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs() / size);
        errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(0.0, f32::max)
    };
    actual.iter().zip(expected).map(row_error).fold(0.0, f32::max)
}

/// Multiples of 1/64 from -1 to 1, which both 16-bit types hold exactly.
fn random(rows: usize, width: usize, seed: u64) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..rows * width).map(|_| rng.random_range(-64..=64) as f32 / 64.0).collect();
    Tensor::from_vec(values, (rows, width), &Device::Cpu)
}

fn upload(kernels: &dyn Kernels, values: &Tensor, dtype: DType) -> Result<Tensor> {
    values.force_contiguous()?.to_dtype(dtype)?.to_device(kernels.device())
}

/// An output full of NaN, so that a value that the kernel leaves out shows.
fn poisoned(kernels: &dyn Kernels, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
    upload(kernels, &Tensor::full(f32::NAN, (rows, width), &Device::Cpu)?, dtype)
}

fn download(tensor: &Tensor) -> Result<Rows> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_counts_against_its_own_row_and_nothing_hides_a_missing_value() {
        let expected = vec![vec![100.0, 1.0], vec![0.5, 0.25]];
        assert_eq!(largest_error(&vec![vec![100.0, 2.0], vec![0.5, 0.5]], &expected), 0.5);
        assert_eq!(largest_error(&vec![vec![f32::NAN, 1.0], vec![0.5, 0.25]], &expected), f32::INFINITY);
        assert_eq!(largest_error(&vec![vec![100.0, 1.0]], &expected), f32::INFINITY);
    }
}
