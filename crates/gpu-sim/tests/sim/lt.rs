//! cuBLASLt.

use paceline_gpu_sim::ScaleMode::*;
use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::lt::{Arguments, Descriptor, Layout, Preference, Problem};
use paceline_gpu_sim::{Config, Defect, Float, Result, Rounding, ScaleMode, Scales};

use crate::{Rig, fails};

// Two blocks of 128 each way, and three along k, all with the last one partial.
const M: usize = 136;
const N: usize = 132;
const K: usize = 272;
const WORKSPACE_BYTES: usize = 1 << 20;

fn a(i: usize, l: usize) -> f64 {
    ((i + 2 * l) % 7) as f64 - 2.0
}

fn b(l: usize, j: usize) -> f64 {
    ((3 * j + l) % 5) as f64
}

fn scale(index: usize) -> f64 {
    (1 + index % 11) as f64
}

/// A TN product of small whole numbers, which float32 sums exactly.
struct Product {
    rig: Rig,
    problem: Problem,
    arguments: Arguments,
    /// The address of `scale(0)`, `scale(1)` and so on.
    scales: u64,
}

fn upload(rig: &mut Rig, float: Float, values: impl Iterator<Item = f64>) -> u64 {
    let encode = |value| float.encode(value, Rounding::Nearest).to_le_bytes().into_iter().take(float.bytes());
    let bytes: Vec<u8> = values.flat_map(encode).collect();
    let address = rig.device.allocate(bytes.len()).unwrap();
    rig.device.copy_to_device(address, &bytes, rig.stream).unwrap();
    address
}

fn hopper() -> Config {
    Config { arch: 90, ..Config::default() }
}

impl Product {
    fn new(config: Config, input: Float, output: Float) -> Self {
        let mut rig = Rig::with(config);
        let left = upload(&mut rig, input, (0..M * K).map(|at| a(at / K, at % K)));
        let right = upload(&mut rig, input, (0..N * K).map(|at| b(at % K, at / K)));
        let scales = upload(&mut rig, Float::F32, (0..3 * M).map(scale));
        let result = rig.device.allocate(M * N * output.bytes()).unwrap();
        let layout = |float, rows, columns| Layout { float, rows, columns, leading: rows };
        let problem = Problem {
            descriptor: Descriptor { transposed: [true, false], ..Descriptor::default() },
            layouts: [layout(input, K, M), layout(input, K, N), layout(output, M, N), layout(output, M, N)],
        };
        let arguments = Arguments {
            alpha: 1.0,
            beta: 0.0,
            addresses: [left, right, result, result],
            algorithm: None,
            workspace: rig.device.allocate(WORKSPACE_BYTES).unwrap(),
            workspace_bytes: WORKSPACE_BYTES,
        };
        Self { rig, problem, arguments, scales }
    }

    fn fp8(config: Config, modes: [ScaleMode; 2]) -> Self {
        let mut product = Self::new(config, Float::E4M3, Float::F32);
        // B's scales start at `scale(4)`.
        let addresses = [product.scales, product.scales + 16];
        product.problem.descriptor.scales = [0, 1].map(|side| Scales { address: addresses[side], mode: modes[side] });
        product
    }

    fn with_algorithm(mut self, rank: usize) -> Self {
        let preference = Preference { workspace_bytes: WORKSPACE_BYTES, ..Preference::default() };
        self.arguments.algorithm = Some(self.rig.device.lt_heuristics(&self.problem, &preference).unwrap()[rank]);
        self
    }

    fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn run(mut self) -> Result<Vec<f64>> {
        self.rig.device.lt_matmul(&self.problem, self.arguments, self.rig.stream)?;
        let float = self.problem.layouts[3].float;
        let mut bytes = vec![0; M * N * float.bytes()];
        self.rig.device.copy_to_host(&mut bytes, self.arguments.addresses[3], self.rig.stream)?;
        let raw = |bytes: &[u8]| bytes.iter().rev().fold(0, |raw, &byte| raw << 8 | u64::from(byte));
        Ok(bytes.chunks(float.bytes()).map(|bytes| float.decode(raw(bytes))).collect())
    }
}

/// `factor` gets the row, the column and the block along k.
fn expected(factor: impl Fn(usize, usize, usize) -> f64) -> Vec<f64> {
    let element = |i, j| (0..K).map(|l| a(i, l) * b(l, j) * factor(i, j, l / 128)).sum();
    (0..M * N).map(|at| element(at % M, at / M)).collect()
}

fn rounded(float: Float, values: &[f64]) -> Vec<f64> {
    values.iter().map(|&value| float.decode(float.encode(value, Rounding::Nearest))).collect()
}

#[test]
fn types() {
    let exact = expected(|_, _, _| 1.0);
    for (input, output) in [(Float::BF16, Float::BF16), (Float::F16, Float::F32), (Float::E4M3, Float::F16)] {
        assert!(Product::new(Config::default(), input, output).run().unwrap() == rounded(output, &exact));
    }
    fails(Product::new(hopper(), Float::F16, Float::BF16).run(), NotSupported, "no matmul takes");
    fails(Product::new(hopper(), Float::E4M3, Float::E4M3).run(), NotSupported, "no matmul takes");
}

#[test]
fn scale_modes() {
    let gives = |modes, factor: fn(usize, usize, usize) -> f64| {
        assert!(Product::fp8(hopper(), modes).run().unwrap() == expected(factor), "{modes:?}");
    };
    gives([Scalar, Scalar], |_, _, _| scale(0) * scale(4));
    gives([OuterVector, OuterVector], |i, j, _| scale(i) * scale(4 + j));
    gives([Vector128, Vector128], |i, j, block| scale(block * M + i) * scale(4 + block * N + j));
    gives([Block128, Vector128], |i, j, block| scale(i / 128 * 4 + block) * scale(4 + block * N + j));
    gives([Vector128, Block128], |i, j, block| scale(block * M + i) * scale(4 + j / 128 * 4 + block));
}

#[test]
fn bias_and_addend() {
    let mut product = Product::fp8(hopper(), [Scalar; 2]);
    product.problem.descriptor.adds_bias = true;
    product.problem.descriptor.bias = upload(&mut product.rig, Float::BF16, (0..M).map(|i| i as f64));
    product.arguments.addresses[2] = upload(&mut product.rig, Float::F32, (0..M * N).map(|at| at as f64));
    (product.arguments.alpha, product.arguments.beta) = (2.0, 3.0);
    let sums = expected(|_, _, _| 2.0 * scale(4)).into_iter().enumerate();
    assert!(product.run().unwrap() == sums.map(|(at, sum)| sum + (3 * at + at % M) as f64).collect::<Vec<_>>());
}

#[test]
fn modes_need_their_gpu_and_library() {
    let arch = |arch| Config { arch, ..Config::default() };
    let cublas = |cublas_version| Config { cublas_version, ..hopper() };
    fails(Product::fp8(arch(80), [Scalar; 2]).run(), NotSupported, "FP8 needs sm_89");
    Product::fp8(arch(89), [Scalar; 2]).run().unwrap();
    for modes in [[OuterVector; 2], [Block128, Vector128]] {
        fails(Product::fp8(arch(89), modes).run(), NotSupported, "needs sm_90");
        fails(Product::fp8(cublas(120804), modes).run(), NotSupported, "needs cuBLAS 12.9");
        Product::fp8(cublas(120900), modes).run().unwrap();
    }
    for modes in [[Block128; 2], [OuterVector, Scalar], [Scalar, Vector128], [OuterVector, Block128]] {
        fails(Product::fp8(hopper(), modes).run(), NotSupported, "do not go together");
    }
}

#[test]
fn refusals() {
    let blocks = |change: fn(&mut Product)| Product::fp8(hopper(), [Block128, Vector128]).changed(change).run();
    let not_transposed = |p: &mut Product| {
        p.problem.descriptor.transposed[0] = false;
        p.problem.layouts[0] = Layout { float: Float::E4M3, rows: M, columns: K, leading: M };
    };
    fails(blocks(not_transposed), NotSupported, "(TN)");
    fails(blocks(|p| p.problem.layouts[1].columns = 8), InvalidValue, "op(A), op(B) and C");
    fails(blocks(|p| p.problem.layouts[..2].iter_mut().for_each(|l| l.rows = 264)), NotSupported, "16 bytes");
    fails(blocks(|p| p.problem.layouts[3].leading += 2), NotSupported, "16 bytes");
    fails(blocks(|p| p.problem.layouts[1..].iter_mut().for_each(|l| l.columns = 6)), NotSupported, "multiples of 4");
    fails(blocks(|p| p.arguments.addresses[1] += 8), NotSupported, "aligned to 16 bytes");
    fails(blocks(|p| p.arguments.addresses[1] += 16), InvalidValue, "out-of-bounds");
    fails(blocks(|p| p.problem.descriptor.scales[0].address += 4), InvalidValue, "not aligned to 16 bytes");
    fails(blocks(|p| p.problem.descriptor.scales[0].address = 0), InvalidValue, "null");
    fails(blocks(|p| p.problem.descriptor.scales[1].address += 48), InvalidValue, "the scales of B");
    fails(blocks(|p| p.arguments.workspace += 16), InvalidValue, "256 bytes");
    fails(blocks(|p| p.problem.descriptor.adds_bias = true), InvalidValue, "the bias");
    let wide_bias = |p: &mut Product| {
        p.problem.descriptor.adds_bias = true;
        p.problem.descriptor.bias_type = Some(Float::F32);
    };
    fails(blocks(wide_bias), NotSupported, "must be BF16");
    let scaled = |p: &mut Product| p.problem.descriptor.scales[0].address = p.scales;
    fails(Product::new(hopper(), Float::F16, Float::F16).changed(scaled).run(), InvalidValue, "only FP8");
}

#[test]
fn the_heuristics_keep_to_the_preference() {
    let Product { rig, problem, .. } = Product::new(hopper(), Float::BF16, Float::BF16);
    let workspaces = |workspace_bytes, reduction_schemes| {
        let preference = Preference { workspace_bytes, reduction_schemes, ..Preference::default() };
        let algorithms = rig.device.lt_heuristics(&problem, &preference).unwrap();
        algorithms.iter().map(|algorithm| algorithm.workspace_bytes(&problem) / (M * N)).collect::<Vec<_>>()
    };
    assert_eq!(workspaces(WORKSPACE_BYTES, 7), [0, 8, 4]);
    assert_eq!(workspaces(WORKSPACE_BYTES, 2), [0, 8]);
    assert_eq!(workspaces(4 * M * N, 7), [0, 4]);
    assert_eq!(workspaces(0, 7), [0]);
}

#[test]
fn an_algorithm_has_its_needs() {
    let product = |rank| Product::new(hopper(), Float::BF16, Float::BF16).with_algorithm(rank);
    let right = rounded(Float::BF16, &expected(|_, _, _| 1.0));
    assert_eq!([0, 1, 2].map(|rank| product(rank).run().unwrap() == right), [true, true, false]);
    fails(product(1).changed(|p| p.arguments.workspace_bytes = 256).run(), InvalidValue, "a workspace of 256");
    fails(product(0).changed(|p| p.arguments.addresses[0] += 16).run(), NotSupported, "assumed 256 bytes");
    let foreign = product(0).arguments.algorithm;
    let fp8 = Product::fp8(hopper(), [Scalar; 2]).changed(|p| p.arguments.algorithm = foreign);
    fails(fp8.run(), NotSupported, "for other types");
}

#[test]
fn defects_go_by_the_algorithms_rank() {
    let product = |defect, text: &str, rank| {
        let config = Config { defects: vec![(defect, text.into())], ..hopper() };
        Product::new(config, Float::F16, Float::F32).with_algorithm(rank).run()
    };
    let right = expected(|_, _, _| 1.0);
    let are_right = |text| [0, 1].map(|rank| product(Defect::Break, text, rank).unwrap() == right);
    assert_eq!([are_right("cublasLtMatmul"), are_right("cublasLtMatmul_2")], [[false, false], [true, false]]);
    fails(product(Defect::Refuse, "Matmul_2", 1), NotSupported, "planted refusal");
    fails(product(Defect::Fault, "Matmul_2", 1), IllegalAddress, "planted fault");
}
