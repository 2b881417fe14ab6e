use candle_core::{DType, Tensor};
use paceline_kernels::{Activation, Experts, Isa, MixInputs, Router, Routing};

use crate::{assert_close, kernels, linear, random, rows_of};

const WIDTH: usize = 24;
const COUNT: usize = 5;

fn times(weights: &Tensor, input: &[f32]) -> Vec<f32> {
    rows_of(weights).iter().map(|row| row.iter().zip(input).map(|(weight, value)| weight * value).sum()).collect()
}

#[test]
fn a_row_sums_its_two_best_experts_whatever_the_other_rows() {
    compare(20, 30);
}

/// Whole strips of the gate are activated by their matmul, and so many rows take several jobs.
#[test]
fn it_is_the_same_with_wide_experts_and_very_many_rows() {
    compare(32, 4000);
}

fn compare(inner: usize, rows: usize) {
    let router = random(COUNT, WIDTH, 1);
    let input = random(rows, WIDTH, 2);
    let gate_up: Vec<Tensor> = (0..COUNT as u64).map(|seed| random(2 * inner, WIDTH, 10 + seed)).collect();
    let down: Vec<Tensor> = (0..COUNT as u64).map(|seed| random(WIDTH, inner, 20 + seed)).collect();
    let plain = |row: &[f32], normalise: bool| {
        let mut shares: Vec<(usize, f32)> = times(&router, row).into_iter().map(f32::exp).enumerate().collect();
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        let total: f32 = shares[..if normalise { 2 } else { COUNT }].iter().map(|(_, share)| share).sum();
        let [first, second] = [shares[0], shares[1]].map(|(expert, share)| {
            let both = times(&gate_up[expert], row);
            let gated = (0..inner).map(|index| both[index] / (1.0 + (-both[index]).exp()) * both[inner + index]);
            times(&down[expert], &gated.map(|value| value * share / total).collect::<Vec<_>>())
        });
        first.iter().zip(second).map(|(first, second)| first + second).collect::<Vec<f32>>()
    };
    for (isa, normalise) in Isa::supported().flat_map(|isa| [(isa, false), (isa, true)]) {
        let kernels = kernels(isa, 2, DType::F32);
        let load = |all: &[Tensor]| all.iter().map(|weights| linear(&*kernels, weights, None)).collect();
        let router = linear(&*kernels, &router, None).parts.remove(0);
        let router = Router::new(router, Routing::softmax(2, normalise));
        let experts = Experts {
            router,
            gate_up: load(&gate_up),
            down: load(&down),
            activation: Activation::Silu,
            elsewhere: Default::default(),
        };
        let mixture = kernels.mixture(experts).unwrap();
        let mix = |input: &Tensor| {
            let out = random(input.dims()[0], WIDTH, 3);
            kernels.mix(&out, MixInputs::new(input), &mixture).unwrap();
            rows_of(&out)
        };
        for (index, (actual, row)) in mix(&input).iter().zip(rows_of(&input)).enumerate().step_by(rows / 30) {
            assert_close(actual, &plain(&row, normalise), 1e-4, (isa, normalise, index));
            assert_eq!(&mix(&input.narrow(0, index, 1).unwrap())[0], actual);
        }
    }
}
