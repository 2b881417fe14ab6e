use candle_core::{DType, Device, Tensor};
use paceline_kernels::{Activation, Isa, Norm};

use crate::{assert_close, kernels, linear, random, rows_of};

#[test]
fn the_norm_adds_to_the_residual_and_scales_each_row_to_its_weight() {
    for (isa, width) in Isa::supported().flat_map(|isa| [1, 15, 16, 577].map(|width| (isa, width))) {
        let (input, weight, out) = (random(40, width, 1), random(1, width, 2), random(40, width, 3));
        let delta = random(40, width, 4);
        let sum = (&input + &delta).unwrap();
        kernels(isa, 2, DType::F32)
            .add_norm(&out, &input, Some(&delta), None, &Norm { weight: weight.flatten_all().unwrap(), epsilon: 1e-5 })
            .unwrap();
        assert_eq!(rows_of(&input), rows_of(&sum));
        for (actual, row) in rows_of(&out).iter().zip(rows_of(&input)) {
            let size = (row.iter().map(|value| value * value).sum::<f32>() / width as f32 + 1e-5).sqrt();
            let expected: Vec<f32> =
                row.iter().zip(&rows_of(&weight)[0]).map(|(value, weight)| value / size * weight).collect();
            assert_close(actual, &expected, 1e-6, (isa, width));
        }
    }
}

#[test]
fn the_gate_is_silu_also_far_from_zero() {
    for (isa, scale) in Isa::supported().flat_map(|isa| [1.0, 200.0].map(|scale| (isa, scale))) {
        let (input, out) = ((random(9, 2 * 37, 1) * scale).unwrap(), random(9, 37, 2));
        let kernels = kernels(isa, 2, DType::F32);
        let identity = linear(&*kernels, &Tensor::eye(2 * 37, DType::F32, &Device::Cpu).unwrap(), None);
        kernels.gated_linear(&out, &random(9, 2 * 37, 3), &input, &identity, Activation::Silu).unwrap();
        for (actual, row) in rows_of(&out).iter().zip(rows_of(&input)) {
            let expected: Vec<f32> =
                (0..37).map(|index| row[index] / (1.0 + (-row[index]).exp()) * row[37 + index]).collect();
            assert_close(actual, &expected, 1e-6 * (scale * scale) as f32, (isa, scale));
        }
    }
}
