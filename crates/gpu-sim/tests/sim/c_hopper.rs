//! The C calls for dependent launches, cuBLASLt, versions and MIG. Numbers and layouts are those of NVIDIA's headers.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::time::Duration;

use serde_json::json;

use crate::{in_own_process, json_lines, ptx, scratch};

#[repr(C)]
struct LaunchConfig<'a> {
    grid_block_shared: [u32; 7],
    stream: usize,
    attribute: &'a [u64; 9],
    attribute_count: u32,
}

/// An algorithm, its workspace, and three words of state.
type Offer = [u64; 12];

#[rustfmt::skip]
unsafe extern "C" {
    safe fn cuInit(flags: u32) -> u32;
    safe fn cuDriverGetVersion(version: &mut i32) -> u32;
    safe fn cuDeviceGetName(name: &mut [u8; 64], len: i32, device: i32) -> u32;
    safe fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) -> u32;
    safe fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> u32;
    safe fn cuCtxSetCurrent(context: usize) -> u32;
    safe fn cuCtxSynchronize() -> u32;
    safe fn cuStreamQuery(stream: usize) -> u32;
    safe fn cuMemAlloc_v2(address: &mut u64, len: usize) -> u32;
    safe fn cuMemsetD8_v2(address: u64, value: u8, len: usize) -> u32;
    safe fn cuMemcpyDtoH_v2(to: &mut [u16; 8], from: u64, len: usize) -> u32;
    fn cuModuleLoadData(module: &mut usize, ptx: *const c_char) -> u32;
    fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) -> u32;
    safe fn cuLaunchKernelEx(config: &LaunchConfig, function: usize, params: &[&u64; 2], extra: usize) -> u32;
    safe fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: &mut i32, function: usize, threads: i32, shared: usize) -> u32;
    safe fn cublasCreate_v2(handle: &mut usize) -> u32;
    safe fn cublasSetMathMode(handle: usize, mode: u32) -> u32;
    safe fn cublasGemmEx(
        handle: usize, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: &f32, a: u64, a_type: u32, lda: i32,
        b: u64, b_type: u32, ldb: i32, beta: &f32, c: u64, c_type: u32, ldc: i32, compute: u32, algorithm: i32,
    ) -> u32;
    safe fn cublasLtCreate(handle: &mut usize) -> u32;
    safe fn cublasLtMatmulDescCreate(descriptor: &mut usize, compute: u32, scale: u32) -> u32;
    fn cublasLtMatmulDescSetAttribute(descriptor: usize, attribute: u32, value: *const c_void, len: usize) -> u32;
    safe fn cublasLtMatrixLayoutCreate(layout: &mut usize, data_type: u32, rows: u64, columns: u64, ld: i64) -> u32;
    safe fn cublasLtMatmulPreferenceCreate(preference: &mut usize) -> u32;
    safe fn cublasLtMatmulPreferenceSetAttribute(preference: usize, attribute: u32, value: &u64, len: usize) -> u32;
    safe fn cublasLtMatmulAlgoGetHeuristic(
        handle: usize, descriptor: usize, a: usize, b: usize, c: usize, d: usize, preference: usize, wanted: i32,
        offers: &mut [Offer; 4], count: &mut i32,
    ) -> u32;
    safe fn cublasLtMatmul(
        handle: usize, descriptor: usize, alpha: &f32, a: u64, a_layout: usize, b: u64, b_layout: usize, beta: &f32,
        c: u64, c_layout: usize, d: u64, d_layout: usize, algorithm: &Offer, workspace: u64, len: usize, stream: usize,
    ) -> u32;
    fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, device: &mut usize) -> u32;
    fn nvmlDeviceGetHandleByUUID(id: *const c_char, device: &mut usize) -> u32;
    safe fn nvmlDeviceGetMigMode(device: usize, current: &mut u32, pending: &mut u32) -> u32;
    safe fn nvmlDeviceGetMemoryInfo(device: usize, total_free_used: &mut [u64; 3]) -> u32;
    safe fn nvmlDeviceGetUtilizationRates(device: usize, rates: &mut [u32; 2]) -> u32;
    safe fn nvmlDeviceGetPowerUsage(device: usize, milliwatts: &mut u32) -> u32;
}

/// What a call that succeeds writes.
#[track_caller]
fn out<T: Default>(call: impl FnOnce(&mut T) -> u32) -> T {
    let mut value = T::default();
    assert_eq!(call(&mut value), 0);
    value
}

fn open() {
    assert_eq!([cuInit(0), cuCtxSetCurrent(out(|context| cuDevicePrimaryCtxRetain(context, 0)))], [0; 2]);
}

fn filled(value: u8, len: usize) -> u64 {
    let address = out(|address| cuMemAlloc_v2(address, len));
    assert_eq!(cuMemsetD8_v2(address, value, len), 0);
    address
}

fn function(body: &str) -> usize {
    let text = CString::new(ptx(body)).unwrap();
    // SAFETY: both get C strings.
    unsafe {
        let module = out(|module| cuModuleLoadData(module, text.as_ptr()));
        out(|function| cuModuleGetFunction(function, module, c"test".as_ptr()))
    }
}

fn launch(function: usize, buffer: u64, [id, value]: [u64; 2]) -> u32 {
    let attribute = &[id, value, 0, 0, 0, 0, 0, 0, 0];
    let config = LaunchConfig { grid_block_shared: [1, 1, 1, 2, 1, 1, 0], stream: 0, attribute, attribute_count: 1 };
    cuLaunchKernelEx(&config, function, &[&buffer; 2], 0)
}

#[test]
fn the_launch_attribute_makes_a_dependent() {
    if !in_own_process("the_launch_attribute_makes_a_dependent", &[("GPU_SIM_ARCH", "90")]) {
        return;
    }
    open();
    let function = function("");
    let buffer = filled(0, 8);
    assert_eq!(out(|blocks| cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, 256, 0)), 2);
    assert_eq!(launch(function, buffer, [4, 2]), 801, "clusters");
    for (dependent, status) in [(0, 0), (1, 719)] {
        assert_eq!([(); 2].map(|()| launch(function, buffer, [6, dependent])), [0; 2]);
        assert_eq!(cuCtxSynchronize(), status);
    }
}

#[test]
fn an_fp8_matmul_from_the_heuristics() {
    let report = scratch("c-lt").join("report");
    let variables = [("GPU_SIM_ARCH", "90"), ("GPU_SIM_REPORT", report.to_str().unwrap())];
    if !in_own_process("an_fp8_matmul_from_the_heuristics", &variables) {
        return;
    }
    open();
    let handle = out(|handle| cublasLtCreate(handle));
    let descriptor = out(|descriptor| cublasLtMatmulDescCreate(descriptor, 68, 0));
    // Bytes of 0x40 are 2 in E4M3, and just over 3 in float32 and bf16.
    let input = filled(0x40, 256);
    // SAFETY: each value has at least `len` bytes.
    let set =
        |id, value: u64, len| unsafe { cublasLtMatmulDescSetAttribute(descriptor, id, (&raw const value).cast(), len) };
    assert_eq!(set(3, 1, 8), 7, "an operation has four bytes");
    let statuses = [
        set(3, 1, 4),
        set(17, input, 8),
        set(18, input, 8),
        set(31, 3, 4),
        set(32, 3, 4),
        set(7, 4, 4),
        set(8, input, 8),
    ];
    assert_eq!(statuses, [0; 7]);
    let [a, b, d] = [(28, 16, 8), (28, 16, 1), (14, 8, 1)].map(|(code, rows, columns)| {
        out(|layout| cublasLtMatrixLayoutCreate(layout, code, rows, columns, rows as i64))
    });
    let preference = out(|preference| cublasLtMatmulPreferenceCreate(preference));
    assert_eq!(cublasLtMatmulPreferenceSetAttribute(preference, 1, &256, 8), 0);
    let mut offers = [[0; 12]; 4];
    let count =
        out(|count| cublasLtMatmulAlgoGetHeuristic(handle, descriptor, a, b, d, d, preference, 4, &mut offers, count));
    assert_eq!((count, offers.map(|offer| offer[8])), (3, [0, 64, 32, 0]));

    let [result, workspace] = [filled(0, 16), filled(0, 256)];
    let status = cublasLtMatmul(
        handle, descriptor, &1.0, input, a, input, b, &0.0, result, d, result, d, &offers[1], workspace, 256, 0,
    );
    assert_eq!(status, 0);
    // 16 * 2 * 2 * 3.004 * 3.004 + 3 is 580 in bf16.
    assert_eq!(out(|values| cuMemcpyDtoH_v2(values, result, 16)), [0x4411; 8]);
    let line = &json_lines(&report)[0];
    assert_eq!([&line["kernel"], &line["global_bytes_read"]], [&json!("cublasLtMatmul"), &json!(144 + 36 + 16)]);
}

#[test]
fn the_math_mode_forbids_sums_in_16_bits() {
    if !in_own_process("the_math_mode_forbids_sums_in_16_bits", &[]) {
        return;
    }
    open();
    let handle = out(|handle| cublasCreate_v2(handle));
    let k = 1 << 18;
    let [input, result] = [filled(0x40, 2 * k as usize), filled(0, 16)];
    let product = |mode| {
        assert_eq!(cublasSetMathMode(handle, mode), 0);
        assert_eq!(
            cublasGemmEx(handle, 1, 0, 1, 1, k, &1.0, input, 14, k, input, 14, k, &0.0, result, 14, 1, 68, -1),
            0
        );
        f32::from_bits(u32::from(out(|values| cuMemcpyDtoH_v2(values, result, 16))[0]) << 16)
    };
    assert_eq!(product(16), 9.0 * k as f32);
    assert!(product(0) < 8.0 * k as f32);
}

#[test]
fn a_wait_for_a_hang_blocks_only_its_thread() {
    if !in_own_process("a_wait_for_a_hang_blocks_only_its_thread", &[("GPU_SIM_HANG", "other, test")]) {
        return;
    }
    open();
    let mut name = [0; 64];
    assert_eq!(cuDeviceGetName(&mut name, 64, 0), 0);
    assert!(name.starts_with(b"gpu-sim sm_89 (Hang: other) (Hang: test)\0"));
    assert_eq!(launch(function(""), filled(0, 8), [6, 0]), 0);
    let waiter = std::thread::spawn(|| {
        open();
        cuCtxSynchronize()
    });
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!([(); 3].map(|()| cuStreamQuery(0)), [600; 3]);
    assert!(!waiter.is_finished());
}

#[test]
fn an_old_driver_cannot_start_cublas() {
    if !in_own_process(
        "an_old_driver_cannot_start_cublas",
        &[("GPU_SIM_DRIVER", "12080"), ("GPU_SIM_CUBLAS", "130000")],
    ) {
        return;
    }
    assert_eq!(out(|version| cuDriverGetVersion(version)), 12080);
    open();
    assert_eq!([cublasCreate_v2(&mut 0), cublasLtCreate(&mut 0)], [1, 1]);
}

#[test]
fn under_mig_the_bus_names_the_whole_card() {
    if !in_own_process("under_mig_the_bus_names_the_whole_card", &[("GPU_SIM_MIG", "1"), ("GPU_SIM_MEMORY_MB", "1")]) {
        return;
    }
    open();
    assert_eq!(&out(|uuid| cuDeviceGetUuid_v2(uuid, 0)), b"paceline sim mig");
    // SAFETY: all three get C strings.
    let (card, instance) = unsafe {
        assert_eq!(nvmlDeviceGetHandleByUUID(c"GPU-70616365-6c69-6e65-2073-696d206d6967".as_ptr(), &mut 0), 6);
        (
            out(|card| nvmlDeviceGetHandleByPciBusId_v2(c"0000:01:00.0".as_ptr(), card)),
            out(|instance| nvmlDeviceGetHandleByUUID(c"MIG-70616365-6c69-6e65-2073-696d206d6967".as_ptr(), instance)),
        )
    };
    assert_eq!(out(|mode| nvmlDeviceGetMigMode(card, mode, &mut 0)), 1);
    assert_eq!(
        [card, instance].map(|device| out(|memory| nvmlDeviceGetMemoryInfo(device, memory))[0]),
        [7 << 20, 1 << 20]
    );
    assert_eq!([card, instance].map(|device| nvmlDeviceGetUtilizationRates(device, &mut [0; 2])), [3, 3]);
    assert_eq!([card, instance].map(|device| nvmlDeviceGetPowerUsage(device, &mut 0)), [0, 3]);
}
