use candle_core::{DType, Device, Tensor};
use paceline_core::TokenId;
use paceline_kernels::{Activation, Batch, Isa, Token};

use crate::{kernels, linear, random, rows_of, variants};

/// With these inputs no product or sum is rounded, so the result must be exact.
#[test]
fn a_matmul_of_any_shape_is_exact_on_exact_inputs() {
    for (isa, dtype) in variants() {
        let kernels = kernels(isa, 3, dtype);
        for (outputs, inputs) in [(1, 1), (16, 16), (33, 17), (70, 100), (160, 576)] {
            let weights = random(outputs, inputs, 1);
            let bias = random(1, outputs, 2).flatten_all().unwrap();
            let [biased, plain] = [Some(bias.clone()), None].map(|bias| linear(&*kernels, &weights, bias));
            for rows in (1..=14).chain([25, 64]) {
                let input = random(rows, inputs, 3);
                let out = random(rows, outputs, 4);
                let product = input.matmul(&weights.t().unwrap()).unwrap();
                let sum = product.broadcast_add(&bias).unwrap();
                let case = (isa, dtype, rows, outputs, inputs);
                kernels.linear(&out, &input, &biased).unwrap();
                assert_eq!(rows_of(&out), rows_of(&sum), "{case:?}");
                kernels.linear(&out, &input, &plain).unwrap();
                assert_eq!(rows_of(&out), rows_of(&product), "{case:?}");
            }
        }
    }
}

/// Weights of every size, as in a trained model, with none of the zeros that would keep them from being compressed.
#[test]
fn compressed_weights_keep_every_bit() {
    let spread = (random(70, 208, 1) * 9.0).unwrap().sin().unwrap().affine(1.0, 1e-3).unwrap();
    let weights = spread.to_dtype(DType::BF16).unwrap().to_dtype(DType::F32).unwrap();
    let weights =
        weights.slice_assign(&[33..34, 70..72], &Tensor::new(&[[0.0, 2f32.powi(-40)]], &Device::Cpu).unwrap()).unwrap();
    let identity = Tensor::eye(208, DType::F32, &Device::Cpu).unwrap();
    for (isa, rows) in Isa::supported().flat_map(|isa| [(isa, 1), (isa, 16), (isa, 208)]) {
        let kernels = kernels(isa, 2, DType::BF16);
        let linear = linear(&*kernels, &weights, None);
        let out = kernels.buffer(DType::F32, rows, 70).unwrap();
        assert_eq!(linear.parts[0].bytes() < 96 * 208 * 2, isa != Isa::Portable);
        for first in (0..208).step_by(rows) {
            kernels.linear(&out, &identity.narrow(0, first, rows).unwrap(), &linear).unwrap();
            assert_eq!(rows_of(&out), rows_of(&weights.t().unwrap().narrow(0, first, rows).unwrap()), "{isa} {first}");
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_company_and_on_any_number_of_threads() {
    let weights = random(100, 200, 1).sin().unwrap();
    // Enough rows that threads pack them in parts, and share a decompressed copy of a strip.
    let input = random(70, 200, 2).sin().unwrap();
    for (isa, dtype) in variants() {
        let multiply = |threads, rows| {
            let kernels = kernels(isa, threads, dtype);
            let out = kernels.buffer(DType::F32, rows, 100).unwrap();
            kernels.linear(&out, &input.narrow(0, 0, rows).unwrap(), &linear(&*kernels, &weights, None)).unwrap();
            rows_of(&out)
        };
        let all = multiply(1, 70);
        for rows in (1..=14).chain([64, 70]) {
            assert_eq!(multiply(3, rows), all[..rows], "{isa} {dtype:?} {rows}");
        }
    }
}

#[test]
fn a_matmul_that_applies_the_gate_gives_the_bits_of_the_two_apart() {
    let weights = random(192, 100, 1).sin().unwrap();
    let bias = random(1, 192, 2).flatten_all().unwrap();
    for (isa, rows) in Isa::supported().flat_map(|isa| [(isa, 1), (isa, 90)]) {
        let kernels = kernels(isa, 3, DType::BF16);
        let linear = linear(&*kernels, &weights, Some(bias.clone()));
        let input = random(rows, 100, 3);
        let [gate_up, apart, together] = [192, 96, 96].map(|width| kernels.buffer(DType::F32, rows, width).unwrap());
        for activation in [Activation::Silu, Activation::ClampedSilu { alpha: 1.7, limit: 2.0 }] {
            kernels.gated_linear(&together, &gate_up, &input, &linear, activation).unwrap();
            kernels.linear(&gate_up, &input, &linear).unwrap();
            kernels.activate(&apart, &gate_up, activation).unwrap();
            assert_eq!(rows_of(&together), rows_of(&apart), "{isa} {rows} {activation:?}");
        }
    }
}

#[test]
fn embeddings_come_back_from_the_packed_table() {
    let table = random(50, 37, 1);
    for (isa, dtype) in variants() {
        let kernels = kernels(isa, 2, dtype);
        let matrix = linear(&*kernels, &table, None).parts.remove(0);
        let out = kernels.buffer(DType::F32, 3, 37).unwrap();
        let embed = |tokens: [u32; 3]| {
            let mut batch = Batch::default();
            batch.push(tokens.map(|token| Token::Known(TokenId(token))), 0, &[]);
            kernels.embed(&out, &matrix, 1.0, &batch)
        };
        embed([49, 0, 17]).unwrap();
        assert_eq!(rows_of(&out), [49, 0, 17].map(|row| rows_of(&table)[row].clone()));
        assert!(embed([0, 0, 50]).is_err());
    }
}
