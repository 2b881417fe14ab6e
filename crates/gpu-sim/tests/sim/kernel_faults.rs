use paceline_gpu_sim::Status::*;

use crate::{Rig, block_of, fails, gives, ptx, run};

#[test]
fn out_of_bounds() {
    gives(32, "ld.global.u32 %r0, [%in+896];", |t| t + 224);
    let past =
        "out-of-bounds global read of 4 bytes at offset 1024 of an allocation of 1024 bytes; kernel test, PTX line 10";
    fails(run(32, "ld.global.u32 %r0, [%in+900];"), IllegalAddress, past);
    fails(run(32, "st.global.u32 [%in+-4], %t;"), IllegalAddress, "write of 4 bytes at offset -4");

    gives(32, "st.shared.u32 [%s+896], %t; ld.shared.u32 %r0, [%s+896];", |t| t);
    fails(run(32, "st.shared.u32 [%s+900], %t;"), IllegalAddress, "out-of-bounds shared write");

    gives(32, ".local .align 4 .b8 own[8]; st.local.u32 [own+4], %t; ld.local.u32 %r0, [own+4];", |t| t);
    fails(run(32, ".local .align 4 .b8 own[8]; st.local.u32 [own+8], %t;"), IllegalAddress, "out-of-bounds local");
}

#[test]
fn use_after_free() {
    let mut rig = Rig::new();
    let body = "ld.global.u32 %r0, [%in];";
    rig.launch(2, body).unwrap();
    rig.device.free_async(rig.input, rig.stream).unwrap();
    assert_eq!(rig.read(2).unwrap(), [0, 1]);
    fails(rig.run(2, body), IllegalAddress, "use after free");
}

#[test]
fn misaligned() {
    gives(1, "ld.global.v2.u32 {%r1, %r0}, [%in+8];", |_| 3);
    fails(run(1, "ld.global.v2.u32 {%r1, %r0}, [%in+4];"), MisalignedAddress, "misaligned access of 8 bytes");
    fails(run(1, "st.shared.u32 [%s+2], %t;"), MisalignedAddress, "misaligned");
    fails(run(1, "cp.async.cg.shared.global [%s], [%in+8], 16;"), MisalignedAddress, "misaligned");
}

#[test]
fn unwritten() {
    for (space, address) in [("global", "%out"), ("shared", "%s")] {
        let body = |written| format!("st.{space}.{written} [{address}], %t; ld.{space}.u32 %r0, [{address}];");
        gives(32, &body("u32"), |t| t);
        fails(run(32, &body("u16")), LaunchFailed, &format!("unwritten {space} memory"));
    }
}

#[test]
fn a_block_does_not_inherit_shared_memory() {
    let body = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; @%p0 st.shared.u32 [%s], %t; ld.shared.u32 %r0, [%s];";
    gives(32, body, |t| t);
    let mut rig = Rig::new();
    let mut shape = block_of(32);
    shape.grid[0] = 2;
    let function = rig.function(&ptx(body)).unwrap();
    rig.launch_function(function, shape).unwrap();
    fails(rig.read(1), LaunchFailed, "unwritten shared memory");
}

#[test]
fn a_copy_keeps_bytes_unwritten() {
    let mut rig = Rig::new();
    rig.device.copy_on_device(rig.input + 4, rig.output, 4, rig.stream).unwrap();
    assert_eq!(rig.run(1, "ld.global.u32 %r0, [%in+8];").unwrap(), [2]);
    fails(rig.run(1, "ld.global.u32 %r0, [%in+4];"), LaunchFailed, "unwritten global memory");
}

/// Only the threads of one warp do the first access, and those of the other the second.
#[test]
fn missing_barrier_between_warps_in_either_order() {
    let write = "st.shared.u32 [%r1], 7;";
    let other_write = "st.shared.u32 [%r1], 8;";
    let read = "ld.shared.u32 %r0, [%r1];";
    for (first, second, last_read) in [(write, read, 7), (read, write, 5), (write, other_write, 0)] {
        for order in ["lt", "ge"] {
            let body = |barrier| {
                format!(
                    "st.shared.u32 [%s], 5; bar.sync 0; and.b32 %r1, %s, 127; setp.{order}.u32 %p0, %t, 32;
                    @%p0 {first} {barrier} @!%p0 {second}"
                )
            };
            assert_eq!(run(64, &body("bar.sync 0;")).unwrap().into_iter().max(), Some(last_read));
            fails(run(64, &body("")), LaunchFailed, "missing barrier");
        }
    }
}

#[test]
fn missing_barrier_between_lanes() {
    let body = |after_write, after_read| {
        format!(
            "st.shared.u32 [%s], %t; {after_write} xor.b32 %r1, %s, 4; ld.shared.u32 %r0, [%r1];
            {after_read} st.shared.u32 [%s], 99;"
        )
    };
    let sync = "bar.warp.sync -1;";
    gives(32, &body(sync, sync), |t| t ^ 1);
    fails(run(32, &body("", sync)), LaunchFailed, "races with a write by another lane");
    fails(run(32, &body(sync, "")), LaunchFailed, "races with a read by another lane");
}

#[test]
fn threads_may_share_a_word_but_not_a_byte() {
    gives(4, "st.shared.u8 [%t], %t; bar.sync 0; ld.shared.u32 %r0, [tile];", |_| 0x0302_0100);
    gives(64, "st.shared.u32 [tile], 9; ld.shared.u32 %r0, [tile];", |_| 9);
    fails(run(4, "st.shared.u8 [tile], %t;"), LaunchFailed, "missing barrier");
}

#[test]
fn async_copy_read_before_its_wait() {
    let body = |wait, offset| {
        format!(
            "cp.async.ca.shared.global [%s], [%in], 4; cp.async.commit_group;
            cp.async.ca.shared.global [%s+128], [%in+128], 4; cp.async.commit_group;
            cp.async.ca.shared.global [%s+256], [%in+256], 4;
            {wait} bar.sync 0; ld.shared.u32 %r0, [%s+{offset}];"
        )
    };
    let waits = ["", "cp.async.wait_group 1;", "cp.async.wait_group 0;", "cp.async.wait_all;"];
    for copy in 0..3 {
        gives(32, &body(waits[copy as usize + 1], 128 * copy), |t| t + 32 * copy);
        fails(run(32, &body(waits[copy as usize], 128 * copy)), LaunchFailed, "missing wait");
    }
}

#[test]
fn a_wait_does_not_publish_a_copy_to_other_threads() {
    let body = |barrier| {
        format!("cp.async.ca.shared.global [%s], [%in], 4; cp.async.wait_all; {barrier} ld.shared.u32 %r0, [tile+4];")
    };
    gives(64, &body("bar.sync 0;"), |_| 1);
    fails(run(64, &body("")), LaunchFailed, "missing barrier");
}

#[test]
fn deadlocks() {
    let body =
        |low, high| format!("setp.lt.u32 %p0, %t, 16; @%p0 bra LOW; {high} bra END; LOW: {low} END: mov.u32 %r0, 1;");
    gives(64, &body("bar.sync 0;", "bar.sync 0;"), |_| 1);
    fails(run(64, &body("bar.sync 0;", "bar.sync 1;")), LaunchTimeout, "different barriers");
    fails(run(32, &body("bar.warp.sync -1;", "bar.sync 0;")), LaunchTimeout, "wait for others of their warp");
    gives(64, "bar.sync 0, 64;", |_| 0);
    fails(run(64, "bar.sync 0, 96;"), LaunchTimeout, "expects 96 threads");
    fails(run(1, "SPIN: bra SPIN;"), LaunchTimeout, "endless loop");
}

#[test]
fn a_matrix_instruction_needs_the_whole_warp() {
    let body = "st.shared.u32 [%s], %t; bar.sync 0; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];";
    gives(32, body, |t| t % 4);
    fails(run(31, body), IllegalInstruction, "partial warp");
}

#[test]
fn unknown_instructions() {
    gives(1, "add.s32 %r0, %t, 2;", |_| 2);
    for opcode in ["frob.s32", "add.frob.s32", "add.s32.s32", "add", "add.rn.bf16"] {
        let words = format!("unknown instruction `{opcode}`; kernel test, PTX line 10");
        fails(run(1, &format!("{opcode} %r0, %t, 2;")), InvalidPtx, &words);
    }
    fails(run(1, "add.s32 %r0, %r10, 2;"), InvalidPtx, "unknown name `%r10`");
    fails(run(1, "cvt.rn.f16x2.e4m3x2 %r0, %h0;"), InvalidPtx, "needs sm_89");
}

#[test]
fn a_trap_ends_the_context() {
    let mut rig = Rig::new();
    let body = "setp.eq.u32 %p0, %t, 40; @%p0 trap;";
    rig.run(40, body).unwrap();
    fails(rig.run(41, body), LaunchFailed, "trap");
    fails(rig.launch(1, ""), LaunchFailed, "trap");
    fails(rig.device.synchronize(), LaunchFailed, "trap");
}
