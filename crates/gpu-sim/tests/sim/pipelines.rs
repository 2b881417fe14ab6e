//! Warps that synchronise in groups, through mbarriers and named barriers.

use paceline_gpu_sim::Status::*;
use paceline_gpu_sim::{Config, Result};

use crate::{Rig, block_of, fails, ptx};

/// Three warps, with `%p0` to `%p2` true in one each, `%r1` at a lane's word of the tile, and an mbarrier in `flag`.
fn run(arrivals: u32, body: &str) -> Result<Vec<u32>> {
    let start = format!(
        ".shared .align 8 .b64 flag; .reg .pred %first, %done; shr.u32 %r2, %t, 5; and.b32 %r1, %s, 127;
        setp.eq.u32 %p0, %r2, 0; setp.eq.u32 %p1, %r2, 1; setp.eq.u32 %p2, %r2, 2; setp.eq.u32 %first, %t, 0;
        @%first mbarrier.init.shared::cta.b64 [flag], {arrivals}; st.shared.u32 [%s], 5; bar.sync 0;"
    );
    let mut rig = Rig::with(Config { arch: 90, ..Config::default() });
    let function = rig.function(&ptx(&format!("{start} {body}")).replace("sm_80", "sm_90a"))?;
    rig.launch_function(function, block_of(96))?;
    rig.read(96)
}

const ARRIVE: &str = "mbarrier.arrive.shared::cta.b64 _, [flag];";

fn wait_in(warp: u32) -> String {
    format!(
        "{{ @!%p{warp} bra END; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 %done, [flag], 0;
        @!%done bra AGAIN; END: }}"
    )
}

#[test]
fn an_mbarrier_orders_only_the_warps_that_use_it() {
    let body = |reader| {
        format!("@%p2 st.shared.u32 [%r1], 7; @%p2 {ARRIVE} {} @%p{reader} ld.shared.u32 %r0, [%r1];", wait_in(0))
    };
    assert_eq!(run(32, &body(0)).unwrap()[..32], [7; 32]);
    fails(run(32, &body(1)), LaunchFailed, "missing barrier");
    fails(run(33, &body(0)), LaunchTimeout, "an mbarrier's phase never ends");
}

#[test]
fn a_named_barrier_passes_on_what_was_before_an_arrival() {
    let write = "@%p0 st.shared.u32 [%r1], 7;";
    let meet = "@%p0 bar.arrive 1, 64; @%p1 bar.sync 1, 64;";
    let read = "@%p1 ld.shared.u32 %r0, [%r1];";
    assert_eq!(run(1, &[write, meet, read].concat()).unwrap()[32..64], [7; 32]);
    fails(run(1, &[meet, write, read].concat()), LaunchFailed, "missing barrier");
}

#[test]
fn a_copy_waits_for_every_reader_of_its_stage() {
    let body = |releasing: &str| {
        format!(
            ".shared .align 8 .b64 filled; @%first mbarrier.init.shared::cta.b64 [filled], 1;
            @!%p0 ld.shared.u32 %r0, [%r1]; @{releasing} {ARRIVE} {}
            @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [filled], 128;
            @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%in], 128, [filled];",
            wait_in(0)
        )
    };
    assert_eq!(run(64, &body("!%p0")).unwrap()[32..], [5; 64]);
    for only in ["%p1", "%p2"] {
        fails(run(32, &body(only)), LaunchFailed, "races with a read by another warp");
    }
}

#[test]
fn cp_async_lands_with_the_phase_that_it_arrives_at() {
    let body = |arrive: &str| {
        let copy = "@%p2 cp.async.ca.shared.global [%r1], [%in], 4;";
        format!("{copy} @%p2 {arrive} {} @%p0 ld.shared.u32 %r0, [%r1];", wait_in(0))
    };
    let words = run(32, &body("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [flag];")).unwrap();
    assert_eq!(words[..32], Vec::from_iter(64..96));
    fails(run(32, &body(ARRIVE)), LaunchFailed, "missing wait");
}

#[test]
fn wgmma_needs_the_target_that_has_it() {
    let mut rig = Rig::with(Config { arch: 90, ..Config::default() });
    let kernel = |target| ptx("wgmma.fence.sync.aligned;").replace("sm_80", target);
    rig.function(&kernel("sm_90a")).unwrap();
    fails(rig.function(&kernel("sm_90")), InvalidPtx, "needs sm_90a");
}
