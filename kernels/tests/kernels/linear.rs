use candle_core::DType;
use paceline_core::TokenId;
use paceline_kernels::{Batch, Token};

use crate::{kernels, linear, random, rows_of, variants};

/// With these inputs no product or sum is rounded, so the result must be exact.
#[test]
fn a_matmul_of_any_shape_is_exact_on_exact_inputs() {
    for (isa, dtype) in variants() {
        let kernels = kernels(isa, 3, dtype);
        for (outputs, inputs) in [(1, 1), (16, 16), (33, 17), (70, 100), (160, 576)] {
            let (weights, bias) = (random(outputs, inputs, 1), random(1, outputs, 2).flatten_all().unwrap());
            let [biased, plain] = [Some(bias.clone()), None].map(|bias| linear(&*kernels, &weights, bias));
            for rows in (1..=14).chain([25, 64]) {
                let (input, out) = (random(rows, inputs, 3), random(rows, outputs, 4));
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

#[test]
fn a_row_has_the_same_bits_in_any_company_and_on_any_number_of_threads() {
    let (weights, input) = (random(100, 200, 1).sin().unwrap(), random(40, 200, 2).sin().unwrap());
    for (isa, dtype) in variants() {
        let multiply = |threads, rows| {
            let kernels = kernels(isa, threads, dtype);
            let out = kernels.buffer(DType::F32, rows, 100).unwrap();
            kernels.linear(&out, &input.narrow(0, 0, rows).unwrap(), &linear(&*kernels, &weights, None)).unwrap();
            rows_of(&out)
        };
        let all = multiply(1, 40);
        for rows in 1..=14 {
            assert_eq!(multiply(3, rows), all[..rows], "{isa} {dtype:?} {rows}");
        }
    }
}

#[test]
fn embeddings_come_back_from_the_packed_table() {
    let table = random(50, 37, 1);
    for (isa, dtype) in variants() {
        let kernels = kernels(isa, 2, dtype);
        let (matrix, out) = (linear(&*kernels, &table, None).matrix, kernels.buffer(DType::F32, 3, 37).unwrap());
        let embed = |tokens: [u32; 3]| {
            let mut batch = Batch::default();
            batch.push(tokens.map(|token| Token::Known(TokenId(token))), 0, &[]);
            kernels.embed(&out, &matrix, &batch)
        };
        embed([49, 0, 17]).unwrap();
        assert_eq!(rows_of(&out), [49, 0, 17].map(|row| rows_of(&table)[row].clone()));
        assert!(embed([0, 0, 50]).is_err());
    }
}
