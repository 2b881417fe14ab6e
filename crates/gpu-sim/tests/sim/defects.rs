//! Defects that are planted by name.

use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::{Config, Defect};

use crate::{Rig, fails};

const LOAD: &str = "ld.global.u32 %r0, [%in];";

fn with(defect: Defect, text: &str) -> Rig {
    Rig::with(Config { defects: vec![(defect, text.into())], ..Config::default() })
}

#[test]
fn other_names_are_left_alone() {
    for defect in Defect::ALL {
        assert_eq!(with(defect, "tests").run(4, LOAD).unwrap(), [0, 1, 2, 3]);
    }
}

#[test]
fn a_break_spoils_just_what_the_kernel_wrote() {
    let mut rig = with(Defect::Break, "es");
    rig.device.fill(rig.output, 20, 8, rig.stream).unwrap();
    for _ in 0..2 {
        rig.launch(4, &format!("{LOAD} mul.lo.u32 %r0, %r0, 0x02000004;")).unwrap();
        assert_eq!(rig.read(5).unwrap(), [0, 0x0100_0002, 0x0200_0004, 0x0300_0006, 0x0808_0808]);
    }
}

#[test]
fn a_fault_is_sticky() {
    let mut rig = with(Defect::Fault, "test");
    rig.launch(1, "").unwrap();
    fails(rig.device.synchronize(), IllegalAddress, "planted fault");
    fails(rig.device.fill(rig.output, 4, 0, rig.stream), IllegalAddress, "planted fault");
    fails(rig.device.synchronize(), IllegalAddress, "planted fault");
}

#[test]
fn a_hang_holds_up_only_what_comes_after_it() {
    let mut rig = with(Defect::Hang, "test");
    let [before, after] = [(); 2].map(|()| rig.device.create_event(false));
    rig.device.record_event(before, rig.stream).unwrap();
    rig.launch(1, "").unwrap();
    rig.device.record_event(after, rig.stream).unwrap();
    for _ in 0..3 {
        fails(rig.device.query_event(after), NotReady, "");
        fails(rig.device.query_stream(rig.stream), NotReady, "");
        fails(rig.device.synchronize(), NotReady, "planted hang");
    }
    rig.device.synchronize_event(before).unwrap();
}

#[test]
fn a_refusal_does_no_harm() {
    let mut rig = with(Defect::Refuse, "test");
    fails(rig.launch(1, ""), LaunchOutOfResources, "planted refusal");
    rig.device.fill(rig.output, 4, 0, rig.stream).unwrap();
    assert_eq!(rig.read(1).unwrap(), [0]);
}
