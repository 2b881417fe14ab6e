//! Each kernel against plain arithmetic, on every instruction set that this machine has.

mod attention;
mod experts;
mod linear;
mod quantised;
mod rowwise;
mod sampling;

use candle_core::{DType, Device, Tensor};
use paceline_kernels::{Isa, Kernels, Linear, Processor, Setup, Source, check};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Every instruction set with every element type.
fn variants() -> impl Iterator<Item = (Isa, DType)> {
    Isa::supported().flat_map(|isa| [DType::BF16, DType::F16, DType::F32].map(|dtype| (isa, dtype)))
}

fn kernels(isa: Isa, threads: usize, dtype: DType) -> Box<dyn Kernels> {
    let setup = Setup::new(dtype, 16);
    Processor::Cpu { isa, threads }.kernels(setup).unwrap()
}

fn linear(kernels: &dyn Kernels, weights: &Tensor, bias: Option<Tensor>) -> Linear {
    Linear { parts: kernels.load_matrices(&[Source::Floats(weights)]).unwrap(), bias }
}

/// Multiples of 1/64 from -1 to 1, which every element type holds exactly.
fn random(rows: usize, width: usize, seed: u64) -> Tensor {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..rows * width).map(|_| rng.random_range(-64..=64) as f32 / 64.0).collect();
    Tensor::from_vec(values, (rows, width), &Device::Cpu).unwrap()
}

fn rows_of(tensor: &Tensor) -> Vec<Vec<f32>> {
    tensor.to_vec2().unwrap()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{case:?}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "{case:?}: {actual} is not {expected} at {index}");
    }
}

#[test]
fn the_check_passes_on_this_machine() {
    let comparisons =
        check::compare_all(&Processor::Cpu { isa: Isa::detect(), threads: 2 }, &Default::default()).unwrap();
    let failed: Vec<_> = comparisons.iter().filter(|comparison| !comparison.passed()).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}
