//! Programmatic dependent launch.

use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::{CaptureMode, Config, Float, Gemm, GemmOptions, Matrix, Result};

use crate::{Rig, block_of, fails, json_lines, ptx, scratch};

const WAIT: &str = "griddepcontrol.wait;";
const TRIGGER: &str = "griddepcontrol.launch_dependents;";
const WRITE: &str = "st.global.u32 [%in], 7;";
const READ: &str = "ld.global.u32 %r0, [%in];";

fn hopper() -> Rig {
    Rig::with(Config { arch: 90, ..Config::default() })
}

/// Launches 64 threads as a dependent. They leave the output alone.
fn launch(rig: &mut Rig, steps: &[&str]) -> Result {
    let function = rig.function(&ptx(&(steps.concat() + "ret;")).replace("sm_80", "sm_90"))?;
    rig.device.launch_dependent(function, block_of(64), &[rig.input, rig.output].map(u64::to_le_bytes), rig.stream)
}

/// Runs the kernels as dependents of each other, in a stream and in a graph.
fn chain(kernels: &[&[&str]]) -> [Result; 2] {
    [false, true].map(|in_graph| {
        let mut rig = hopper();
        if in_graph {
            rig.device.begin_capture(rig.stream, CaptureMode::ThreadLocal)?;
        }
        kernels.iter().try_for_each(|steps| launch(&mut rig, steps))?;
        if in_graph {
            let graph = rig.device.end_capture(rig.stream)?;
            let executable = rig.device.instantiate(graph)?;
            (0..2).try_for_each(|_| rig.device.launch_graph(executable, rig.stream))?;
        }
        rig.device.synchronize()
    })
}

#[track_caller]
fn is_sound(kernels: &[&[&str]]) {
    chain(kernels).into_iter().for_each(Result::unwrap);
}

#[track_caller]
fn races(kernels: &[&[&str]], words: &str) {
    for outcome in chain(kernels) {
        fails(outcome.clone(), LaunchFailed, "missing dependency wait");
        fails(outcome, LaunchFailed, words);
    }
}

#[test]
fn reading_the_predecessors_output_needs_the_wait() {
    let copy = "cp.async.ca.shared.global [%s], [%in], 4;";
    for read in [READ, "ld.u32 %r0, [%in];", "ld.global.u8 %r0, [%in+3];", copy] {
        is_sound(&[&[WRITE], &[WAIT, read]]);
        races(&[&[WRITE], &[read, WAIT]], "read of what test writes, before griddepcontrol.wait");
        races(&[&[WRITE], &[read]], "before griddepcontrol.wait");
    }
}

#[test]
fn overwriting_what_the_predecessor_uses_needs_the_wait() {
    for write in [WRITE, "red.global.add.u32 [%in], 1;"] {
        for (earlier, verb) in [(READ, "reads"), (WRITE, "writes")] {
            is_sound(&[&[earlier], &[WAIT, write]]);
            races(&[&[earlier], &[write, WAIT]], &format!("write of what test {verb}"));
        }
    }
}

#[test]
fn other_bytes_and_prefetches_need_no_wait() {
    is_sound(&[&[READ], &[READ, WAIT]]);
    is_sound(&[&["st.global.u16 [%in], 7;"], &["ld.global.u16 %h0, [%in+2];", WAIT]]);
    is_sound(&[&[WRITE], &["st.global.u32 [%in+256], 7;"]]);
    let bulk = "ld.param.u64 %rd0, [input]; cp.async.bulk.prefetch.L2.global [%rd0], 1024;";
    is_sound(&[&[WRITE], &["prefetch.global.L2 [%in]; prefetch.global.L2::evict_last [%in];", bulk, WAIT]]);
    for wild in ["prefetch.global.L2 [%in+1024];", &bulk.replace("1024", "1040")] {
        chain(&[&[wild]]).into_iter().for_each(|outcome| fails(outcome, IllegalAddress, "out-of-bounds"));
    }
}

#[test]
fn a_wait_covers_other_threads_only_through_a_barrier() {
    let first_waits = "setp.eq.u32 %p0, %t, 0; @%p0 griddepcontrol.wait;";
    races(&[&[WRITE], &[first_waits, READ]], "warp 0");
    races(&[&[WRITE], &[first_waits, "bar.warp.sync -1;", READ]], "warp 1");
    is_sound(&[&[WRITE], &[first_waits, "bar.sync 0;", READ]]);
}

#[test]
fn an_earlier_kernel_runs_on_if_the_one_between_triggers_before_its_wait() {
    is_sound(&[&[WRITE], &[WAIT, TRIGGER], &[READ, WAIT]]);
    is_sound(&[&[WRITE], &[WAIT], &[READ, WAIT]]);
    races(&[&[WRITE], &[TRIGGER, WAIT], &[READ, WAIT]], "before griddepcontrol.wait");
    races(&[&[WRITE], &[TRIGGER, WAIT], &[TRIGGER, WAIT], &[READ, WAIT]], "before griddepcontrol.wait");
    is_sound(&[&[WRITE], &[TRIGGER, WAIT], &[WAIT, READ]]);
    is_sound(&[&[WRITE], &[TRIGGER, WAIT], &[WAIT, TRIGGER], &[READ]]);
}

#[test]
fn a_kernel_that_never_waits_breaks_the_chain() {
    races(&[&[WRITE], &[], &[WAIT, READ]], "never waits");
    races(&[&[WRITE], &[], &[WAIT], &[WAIT, READ]], "never waits");
}

#[test]
fn the_read_only_cache_is_not_for_a_predecessors_output() {
    let constant_read = "ld.global.nc.u32 %r0, [%in];";
    is_sound(&[&[READ], &[WAIT, constant_read]]);
    races(&[&[WRITE], &[WAIT, constant_read]], "ld.global.nc");
}

#[test]
fn a_plain_launch_a_copy_or_the_hosts_wait_ends_the_overlap() {
    let fences: [fn(&mut Rig) -> Result; 3] =
        [|rig| rig.launch(1, ""), |rig| rig.device.fill(rig.output, 4, 0, rig.stream), |rig| rig.device.synchronize()];
    for fence in fences {
        let mut rig = hopper();
        launch(&mut rig, &[WRITE]).unwrap();
        fence(&mut rig).unwrap();
        launch(&mut rig, &[READ]).unwrap();
        rig.device.synchronize().unwrap();
    }
}

#[test]
fn a_library_call_is_a_predecessor_too() {
    let after_matmul = |steps: &[&str]| {
        let mut rig = hopper();
        let a = Matrix { address: rig.input, float: Float::F32, transposed: false, leading: 2, stride: 0 };
        let c = Matrix { address: rig.output, ..a };
        let options = GemmOptions::default();
        let gemm = Gemm { name: "gemm", m: 2, n: 32, k: 2, batch: 1, alpha: 1.0, beta: 0.0, a, b: a, c, options };
        rig.device.gemm(gemm, rig.stream)?;
        launch(&mut rig, steps)?;
        rig.device.synchronize()
    };
    let read_output = "ld.global.u32 %r0, [%out];";
    after_matmul(&[READ, WAIT, read_output, WRITE]).unwrap();
    fails(after_matmul(&[read_output, WAIT]), LaunchFailed, "read of what gemm writes");
    fails(after_matmul(&[WRITE, WAIT]), LaunchFailed, "write of what gemm reads");
}

#[test]
fn it_needs_sm_90() {
    let mut rig = Rig::new();
    fails(launch(&mut rig, &[]), InvalidPtx, "the device is sm_89");
    fails(rig.function(&ptx(WAIT)), InvalidPtx, "needs sm_90");
    let function = rig.function(&ptx("")).unwrap();
    fails(rig.device.launch_dependent(function, block_of(1), &[[0; 8]; 2], rig.stream), NotSupported, "needs sm_90");
}

#[test]
fn the_report_says_which_launches_were_dependent() {
    let report = scratch("dependent").join("report");
    let mut rig = Rig::with(Config { arch: 90, report: Some(report.clone()), ..Config::default() });
    launch(&mut rig, &[WAIT]).unwrap();
    rig.run(1, "").unwrap();
    assert_eq!(json_lines(&report).iter().map(|line| line["dependent"] == true).collect::<Vec<_>>(), [true, false]);
}
