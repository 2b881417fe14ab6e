use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::{Float, Gemm, GemmOptions, Matrix, Result, Rounding};

use crate::{Rig, fails};

/// A 2 by 3 by 2 product in bf16 on the numbers 1 to 16, after `change`. Returns four elements of the output.
fn product(change: impl FnOnce(&mut Gemm)) -> Result<Vec<f32>> {
    let mut rig = Rig::new();
    let address = rig.device.allocate(32)?;
    let numbers = (1..=16).flat_map(|n| (Float::BF16.encode(n.into(), Rounding::Nearest) as u16).to_le_bytes());
    rig.device.copy_to_device(address, &numbers.collect::<Vec<_>>(), rig.stream)?;
    let a = Matrix { address, float: Float::BF16, transposed: false, leading: 2, stride: 0 };
    let b = Matrix { leading: 3, ..a };
    let c = Matrix { address: rig.output, float: Float::F32, ..a };
    let options = GemmOptions::default();
    let mut gemm = Gemm { name: "gemm", m: 2, n: 2, k: 3, batch: 1, alpha: 1.0, beta: 0.0, a, b, c, options };
    change(&mut gemm);
    rig.device.gemm(gemm, rig.stream)?;
    Ok(rig.read(4)?.into_iter().map(f32::from_bits).collect())
}

#[test]
fn layouts() {
    assert_eq!(product(|_| {}).unwrap(), [22.0, 28.0, 49.0, 64.0]);
    assert_eq!(product(|g| (g.a.transposed, g.a.leading) = (true, 4)).unwrap(), [14.0, 38.0, 32.0, 92.0]);
    assert_eq!(product(|g| (g.b.transposed, g.alpha) = (true, 2.0)).unwrap(), [96.0, 120.0, 114.0, 144.0]);
    assert_eq!(product(|g| (g.n, g.batch, g.b.stride, g.c.stride) = (1, 2, 1, 2)).unwrap(), [22.0, 28.0, 31.0, 40.0]);
}

#[test]
fn only_a_beta_reads_the_output() {
    fails(product(|g| g.beta = 1.0), LaunchFailed, "unwritten global memory");
}

#[test]
fn refusals() {
    fails(product(|g| g.a.transposed = true), InvalidValue, "leading dimension of A");
    fails(product(|g| g.b.leading = 2), InvalidValue, "leading dimension of B");
    fails(product(|g| g.c.leading = 1), InvalidValue, "leading dimension of C");
    fails(product(|g| g.b.float = Float::F16), NotSupported, "no matmul takes");
    fails(product(|g| g.c.float = Float::F16), NotSupported, "no matmul takes");
    fails(product(|g| g.c.address += 2), InvalidValue, "misaligned");
    fails(product(|g| g.batch = 2), InvalidValue, "overlap");
    product(|g| g.b.leading = 13).unwrap();
    fails(product(|g| g.b.leading = 14), InvalidValue, "out-of-bounds");
}
