//! Holds a processor's kernels to the portable CPU kernels in `f32`, and times them against a GPU's limits.

mod attention;
mod cases;
mod sampling;
mod speed;

use candle_core::{DType, Device, Result, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub use self::speed::{Bound, Speed, Timing, time};
use crate::{Heads, Isa, Kernels, Processor, Setup};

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
pub fn compare_all(processor: &Processor) -> Result<Vec<Comparison>> {
    let mut all = Vec::new();
    for dtype in [DType::BF16, DType::F16] {
        let variants =
            [(4, 2, 64, 16), (7, 1, 128, 5), (2, 1, 256, 32), (3, 3, 80, 16), (20, 1, 24, 1), (2, 2, 192, 7)];
        for (index, (query, kv, size, block_size)) in variants.into_iter().enumerate() {
            let mut pair = Pair::new(processor, dtype, Heads { query, kv, size }, block_size)?;
            if index == 0 {
                cases::compare_all(&mut pair)?;
                [5, 288, 1001, 33_333].into_iter().try_for_each(|vocab| sampling::compare(&mut pair, vocab))?;
            }
            attention::compare_all(&mut pair, index < 3)?;
            all.append(&mut pair.comparisons);
        }
    }
    Ok(all)
}

/// A few cases for each kernel that a model with this setup uses.
pub fn compare_briefly(processor: &Processor, setup: &Setup) -> Result<Vec<Comparison>> {
    let mut pair = Pair::new(processor, setup.dtype, setup.heads, setup.block_size)?;
    cases::compare_briefly(&mut pair)?;
    sampling::compare(&mut pair, 1001)?;
    attention::compare_briefly(&mut pair)?;
    Ok(pair.comparisons)
}

struct Pair {
    subject: Box<dyn Kernels>,
    reference: Box<dyn Kernels>,
    setup: Setup,
    comparisons: Vec<Comparison>,
}

type Rows = Vec<Vec<f32>>;

impl Pair {
    fn new(processor: &Processor, dtype: DType, heads: Heads, block_size: usize) -> Result<Self> {
        let setup =
            Setup { max_rows: MAX_ROWS, max_table_entries: MAX_TABLE_ENTRIES, ..Setup::new(dtype, heads, block_size) };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let reference = Processor::Cpu { isa: Isa::Portable, threads }.kernels(Setup { dtype: DType::F32, ..setup })?;
        Ok(Self { subject: processor.kernels(setup)?, reference, setup, comparisons: Vec::new() })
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
        let error = largest_error(&run(&*self.subject)?, &run(&*self.reference)?);
        let case = format!("{} {case:?}", self.setup.dtype.as_str()).replace('"', "");
        self.comparisons.push(Comparison { kernel, case, error, tolerance });
        Ok(())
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
