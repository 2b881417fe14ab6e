//! cuBLASLt's handle, heuristics and matmul.

use super::cublas::{create_handle, cublas, destroy_handle};
use super::lt_descriptors::{PREFERENCES, problem};
use super::{Out, initialize, lock, or_default, put};
use crate::lt::{Algorithm, Arguments, Problem};
use crate::{Handle, Result};

/// A `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
struct Offer {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state: u32,
    waves: f32,
    reserved: [i32; 4],
}

fn offer(algorithm: Algorithm, problem: &Problem) -> Offer {
    Offer { algorithm, workspace_bytes: algorithm.workspace_bytes(problem), state: 0, waves: 1.0, reserved: [0; 4] }
}

fn given<T: Copy>(value: Option<&T>, name: &str) -> Result<T> {
    value.copied().ok_or_else(|| error!(InvalidValue, "{name} is null"))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    initialize().map_or(0, |simulator| simulator.config.cublas_version as usize)
}

/// As in the real library, a cuBLAS handle serves as one of these too.
#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(out: Out<Handle>) -> u32 {
    create_handle("cublasLtCreate", out)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> u32 {
    destroy_handle("cublasLtDestroy", handle)
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle, descriptor: Handle, a: Handle, b: Handle, c: Handle, d: Handle, preference: Handle,
    wanted: i32, offers: *mut Offer, count: Out<i32>,
) -> u32 {
    cublas("cublasLtMatmulAlgoGetHeuristic", |device, handles| {
        handles.get(handle)?;
        ensure!(wanted > 0 && !offers.is_null(), InvalidValue, "there is no room for an algorithm");
        let problem = problem(descriptor, [a, b, c, d])?;
        let mut algorithms = device.lt_heuristics(&problem, lock(&PREFERENCES).get(preference)?)?;
        algorithms.truncate(wanted as usize);
        for (index, &algorithm) in algorithms.iter().enumerate() {
            // SAFETY: the caller gives room for `wanted` results.
            unsafe { offers.add(index).write(offer(algorithm, &problem)) };
        }
        put(count, algorithms.len() as i32)
    })
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoCheck(
    handle: Handle, descriptor: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
    algorithm: Option<&Algorithm>, out: Out<Offer>,
) -> u32 {
    cublas("cublasLtMatmulAlgoCheck", |device, handles| {
        handles.get(handle)?;
        let problem = problem(descriptor, [a, b, c, d])?;
        let algorithm = given(algorithm, "the algorithm")?;
        device.lt_check(&problem, &algorithm)?;
        put(out, offer(algorithm, &problem))
    })
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    handle: Handle, descriptor: Handle, alpha: Option<&f32>,
    a: u64, a_layout: Handle, b: u64, b_layout: Handle, beta: Option<&f32>,
    c: u64, c_layout: Handle, d: u64, d_layout: Handle,
    algorithm: Option<&Algorithm>, workspace: u64, workspace_bytes: usize, stream: Handle,
) -> u32 {
    cublas("cublasLtMatmul", |device, handles| {
        device.calls.call("cublasLtMatmul", false)?;
        handles.get(handle)?;
        let c_layout = if c_layout == 0 { d_layout } else { c_layout };
        let arguments = Arguments {
            alpha: given(alpha, "alpha")?,
            beta: given(beta, "beta")?,
            addresses: [a, b, c, d],
            algorithm: algorithm.copied(),
            workspace,
            workspace_bytes,
        };
        device.lt_matmul(&problem(descriptor, [a_layout, b_layout, c_layout, d_layout])?, arguments, or_default(stream))
    })
}
