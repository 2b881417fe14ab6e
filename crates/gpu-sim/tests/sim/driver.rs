use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::{CaptureMode, Config, Device, Result, Shape};

use crate::{Rig, block_of, fails, json_lines, ptx, scratch};

const INCREMENT: &str = "ld.global.u32 %r0, [%in]; add.u32 %r0, %r0, 1; st.global.u32 [%in], %r0;";

/// A pinned word, which the device touches behind the borrow checker's back.
struct Pinned(*mut u8);

#[allow(unsafe_code)]
impl Pinned {
    fn new(rig: &mut Rig) -> Self {
        Self(rig.device.allocate_pinned(4).unwrap())
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: each test's device outlives its buffers, and runs only while no such borrow is in use.
        unsafe { std::slice::from_raw_parts_mut(self.0, 4) }
    }
}

#[test]
fn a_result_arrives_only_with_the_wait_for_it() {
    let mut rig = Rig::new();
    let [(mut first, first_done), (mut second, second_done)] = [(); 2].map(|()| {
        let mut host = Pinned::new(&mut rig);
        let event = rig.device.create_event(true);
        rig.launch(1, INCREMENT).unwrap();
        rig.device.copy_to_host(host.bytes(), rig.output, rig.stream).unwrap();
        rig.device.record_event(event, rig.stream).unwrap();
        (host, event)
    });
    assert_eq!([first.bytes()[0], second.bytes()[0]], [0, 0]);
    rig.device.synchronize_event(first_done).unwrap();
    assert_eq!([first.bytes()[0], second.bytes()[0]], [1, 0]);
    fails(rig.device.elapsed_milliseconds(first_done, second_done), NotReady, "not happened");
    fails(rig.device.query_event(second_done), NotReady, "not happened");
    rig.device.query_event(second_done).unwrap();
    assert_eq!(second.bytes()[0], 2);
    assert!(rig.device.elapsed_milliseconds(first_done, second_done).unwrap() > 0.0);
}

#[test]
fn a_pinned_buffer_that_is_reused_early_sends_the_wrong_data() {
    let mut rig = Rig::new();
    let mut pinned = Pinned::new(&mut rig);
    let mut pageable = [0; 4];
    for (host, arrives) in [(pinned.bytes(), 2), (&mut pageable, 1)] {
        host[0] = 1;
        rig.device.copy_to_device(rig.output, host, rig.stream).unwrap();
        host[0] = 2;
        std::hint::black_box(host);
        assert_eq!(rig.read(1).unwrap(), [arrives]);
    }
}

#[test]
fn streams_are_ordered_only_by_events() {
    let mut rig = Rig::new();
    let other = rig.device.create_stream(false);
    let event = rig.device.create_event(false);
    rig.device.fill(rig.output, 4, 1, other).unwrap();
    rig.device.record_event(event, other).unwrap();
    assert_eq!(rig.read(1).unwrap(), [u32::MAX]);
    rig.device.wait_for_event(rig.stream, event).unwrap();
    assert_eq!(rig.read(1).unwrap(), [0x0101_0101]);
}

#[test]
fn a_graph_runs_once_for_each_launch() {
    let report = scratch("graph").join("report");
    let mut rig = Rig::with(Config { report: Some(report.clone()), ..Config::default() });
    rig.device.begin_capture(rig.stream, CaptureMode::ThreadLocal).unwrap();
    rig.launch(1, INCREMENT).unwrap();
    let graph = rig.device.end_capture(rig.stream).unwrap();
    let executable = rig.device.instantiate(graph).unwrap();
    (0..2).for_each(|_| rig.device.launch_graph(executable, rig.stream).unwrap());
    assert_eq!(rig.run(1, INCREMENT).unwrap(), [3]);
    assert_eq!(
        json_lines(&report).iter().map(|line| line["in_graph"] == true).collect::<Vec<_>>(),
        [true, true, false]
    );
}

#[test]
fn waits_and_allocations_invalidate_a_capture() {
    let calls: [fn(&mut Rig) -> Result; 7] = [
        |rig| rig.device.synchronize_stream(rig.stream),
        |rig| rig.device.synchronize(),
        |rig| rig.read(1).map(drop),
        |rig| rig.device.copy_to_device(rig.input, &[1], rig.stream),
        |rig| rig.device.allocate(4).map(drop),
        |rig| rig.device.allocate_async(4, rig.stream).map(drop),
        |rig| rig.device.free(rig.input),
    ];
    for call in calls {
        let mut rig = Rig::new();
        rig.device.begin_capture(rig.stream, CaptureMode::ThreadLocal).unwrap();
        fails(call(&mut rig), CaptureUnsupported, "during capture");
        fails(rig.launch(1, ""), CaptureInvalidated, "invalidated");
        fails(rig.device.end_capture(rig.stream), CaptureInvalidated, "invalidated");
        call(&mut rig).unwrap();
    }
}

#[test]
fn the_capture_mode_decides_for_other_threads() {
    for (mode, allowed) in [(CaptureMode::Global, false), (CaptureMode::ThreadLocal, true)] {
        let mut rig = Rig::new();
        rig.device.begin_capture(rig.stream, mode).unwrap();
        assert_eq!(std::thread::scope(|scope| scope.spawn(|| rig.device.allocate(4).is_ok()).join().unwrap()), allowed);
        assert_eq!(rig.device.end_capture(rig.stream).is_ok(), allowed);
    }
}

#[test]
fn launch_limits() {
    let grid = |grid| Shape { grid, ..block_of(1) };
    for (directive, fits, too_much) in [
        ("", block_of(1024), block_of(1025)),
        ("", block_of(1), block_of(0)),
        ("", Shape { block: [1, 1, 64], ..block_of(1) }, Shape { block: [1, 1, 65], ..block_of(1) }),
        ("", grid([65536, 65535, 1]), grid([1, 65536, 1])),
        (".maxntid 64, 1, 1", block_of(64), block_of(65)),
        (".reqntid 64", block_of(64), block_of(32)),
    ] {
        let mut rig = Rig::new();
        let function = rig.function(&ptx("").replace("output)", &format!("output) {directive}"))).unwrap();
        rig.launch_function(function, fits).unwrap();
        fails(rig.launch_function(function, too_much), InvalidValue, "launch limit");
    }
}

#[test]
fn shared_memory_limits() {
    // The kernel has 1 KB of its own.
    let dynamic = |dynamic_shared_bytes| Shape { dynamic_shared_bytes, ..block_of(1) };
    for (arch, most) in [(80, 162 << 10), (89, 98 << 10), (90, 226 << 10)] {
        let mut rig = Rig::with(Config { arch, ..Config::default() });
        let function = rig.function(&ptx("")).unwrap();
        rig.launch_function(function, dynamic(47 << 10)).unwrap();
        fails(rig.launch_function(function, dynamic((47 << 10) + 1)), InvalidValue, "dynamic shared memory");
        fails(rig.device.allow_dynamic_shared(function, most + 1), InvalidValue, "dynamic shared memory");
        rig.device.allow_dynamic_shared(function, most).unwrap();
        rig.launch_function(function, dynamic(most)).unwrap();
    }
}

#[test]
fn memory_runs_out_and_costs_nothing_untouched() {
    let mut device = Device::new(Config { memory_bytes: 80 << 30, ..Config::default() }).unwrap();
    let stream = device.create_stream(false);
    let address = device.allocate(79 << 30).unwrap();
    fails(device.allocate((1 << 30) + 1), OutOfMemory, "out of memory");
    device.fill(address, 79 << 30, 0, stream).unwrap();
    fails(device.fill(address + 1, 79 << 30, 0, stream), InvalidValue, "out-of-bounds");
    device.free(address).unwrap();
    assert_eq!(device.free_bytes(), 80 << 30);
    fails(device.free(address), InvalidValue, "not allocated");
}

#[test]
fn the_fault_file_plants_a_fault() {
    let file = scratch("fault").join("fault");
    let mut rig = Rig::with(Config { fault_file: Some(file.clone()), ..Config::default() });
    rig.run(1, "").unwrap();
    std::fs::write(file, "").unwrap();
    fails(rig.run(1, ""), IllegalAddress, "planted fault");
}

#[test]
fn occupancy_follows_the_tightest_limit() {
    // The kernel has 1 KB of shared memory, and the driver adds another.
    for (arch, directive, threads, dynamic_kb, blocks) in [
        (90, "", 128, 0, 4),
        (90, ".maxntid 128 .minnctapersm 8", 128, 0, 8),
        (90, ".maxntid 128 .minnctapersm 32", 128, 0, 16),
        (89, ".maxntid 128 .minnctapersm 32", 128, 0, 12),
        (89, ".maxntid 32 .minnctapersm 64", 32, 0, 24),
        (90, "", 32, 74, 3),
        (90, "", 32, 75, 2),
        (80, "", 32, 75, 2),
        (89, "", 32, 75, 1),
        (90, "", 32, 81, 0),
        (90, ".maxntid 64", 128, 0, 0),
    ] {
        let mut rig = Rig::with(Config { arch, ..Config::default() });
        let function = rig.function(&ptx("").replace("output)", &format!("output) {directive}"))).unwrap();
        rig.device.allow_dynamic_shared(function, 80 << 10).unwrap();
        let resident = rig.device.resident_blocks(function, threads, dynamic_kb << 10).unwrap();
        assert_eq!(resident, blocks, "sm_{arch} {directive}: {threads} threads, {dynamic_kb} KB");
    }
}

#[test]
fn a_driver_refuses_newer_ptx() {
    for (driver_version, newest, next) in
        [(12040, "8.4", "8.5"), (12080, "8.7", "8.8"), (12090, "8.8", "9.0"), (13000, "9.0", "9.1")]
    {
        let mut rig = Rig::with(Config { driver_version, ..Config::default() });
        rig.function(&ptx("").replace("8.8", newest)).unwrap();
        fails(rig.function(&ptx("").replace("8.8", next)), UnsupportedPtxVersion, "newer than the driver");
    }
}
