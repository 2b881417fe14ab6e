//! What the oracle does not reach: nvcc's control flow, and the corners of single instructions.

use crate::{gives, run};

#[test]
fn single_instructions() {
    let cases: &[(&str, u32)] = &[
        ("mul.hi.s32 %r0, -3, 0x40000000", -1i32 as u32),
        ("mul.hi.u64 %rd0, -1, -1; cvt.u32.u64 %r0, %rd0", -2i32 as u32),
        ("mul.wide.s16 %r0, 0xffff, 5", -5i32 as u32),
        ("div.s32 %r0, -7, 2", -3i32 as u32),
        ("rem.s32 %r0, -7, 2", -1i32 as u32),
        ("min.u32 %r0, -1, 4", 4),
        ("abs.s32 %r0, -9", 9),
        ("shr.s32 %r0, 0x80000000, 40", u32::MAX),
        ("shl.b32 %r1, 3, 31; shr.u32 %r0, %r1, 30", 2),
        ("shf.l.wrap.b32 %r0, 0xa0000000, 1, 36", 0x1a),
        ("bfe.s32 %r0, 0xe0, 5, 3", u32::MAX),
        ("bfi.b32 %r0, 0xab, 0xffff, 4, 4", 0xffbf),
        ("prmt.b32 %r0, 0x00008011, 0x22000000, 0x9710", 0xff22_8011),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6a),
        ("clz.b32 %r0, 256", 23),
        ("bfind.u32 %r0, 256", 8),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 2, %p0", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 2, %p0", 2),
        ("mov.pred %p1, 0; setp.lt.and.s32 %p0, -1, 0, !%p1; selp.u32 %r0, 1, 2, %p0", 1),
        ("set.gt.f32.f32 %r0, 2.0, 1.0", 0x3f80_0000),
        ("max.f32 %r0, 0f7FC00000, 0fBF800000", 0xbf80_0000),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("add.ftz.f32 %r0, 0f00000001, 0f00000001", 0),
        ("add.f32 %r0, 0f00000001, 0f00000001", 2),
        // 1 - 2^-100 is just below 1, which even an f64 cannot tell.
        ("fma.rm.f32 %r0, 0f8D800000, 1.0, 1.0", 0x3f7f_ffff),
        ("fma.rn.f32 %r0, 0f8D800000, 1.0, 1.0", 0x3f80_0000),
        ("cvt.sat.f32.f32 %r0, 3.0", 0x3f80_0000),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rzi.u32.f32 %r0, -2.5", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F000000", i32::MAX as u32),
        ("cvt.rn.f32.u32 %r0, 16777217", 0x4b80_0000),
        ("cvt.s32.s8 %r0, 0x80", -128i32 as u32),
        ("cvt.rn.f16x2.f32 %r0, 65520.0, 0f33000001", 0x7c00_0001),
        ("cvt.rz.f16x2.f32 %r0, 70000.0, -1.0", 0x7bff_bc00),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3f80_3f82),
        ("fma.rn.bf16x2 %r0, 0x40003f80, 0x40404040, 0x3f803f80", 0x40e0_4080),
        ("mov.b32 {%h0, %h1}, 0x12345678; mov.b32 %r0, {%h1, %h0}", 0x5678_1234),
        ("mov.u32 %r0, 1; { .reg .b32 %r<1>; mov.u32 %r0, 2; }", 1),
        ("st.shared.u8 [tile], 0xfe; ld.shared.s8 %r0, [tile]", -2i32 as u32),
        ("st.shared.u32 [tile+8], 6; cvta.shared.u64 %rd0, tile; ld.u32 %r0, [%rd0+8]", 6),
        ("cp.async.cg.shared.global [tile], [%rd0], 16, 0; cp.async.wait_all; ld.shared.u32 %r0, [tile+12]", 0),
        (
            "cp.async.ca.shared.global [tile], [%in+8], 8, 4; cp.async.wait_all; ld.shared.u64 %rd0, [tile];
          mov.b64 {%r1, %r2}, %rd0; add.u32 %r0, %r1, %r2",
            2,
        ),
    ];
    for (body, want) in cases {
        assert_eq!(run(1, &format!("{body};")).unwrap(), [*want], "{body}");
    }
}

#[test]
fn shuffles_and_votes() {
    gives(32, "shfl.sync.up.b32 %r0, %t, 3, 0, -1;", |t| t.checked_sub(3).unwrap_or(t));
    gives(32, "shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1;", |t| if t % 8 < 6 { t + 2 } else { t });
    gives(32, "shfl.sync.down.b32 %r1|%p0, %t, 2, 31, -1; selp.u32 %r0, 1, 0, %p0;", |t| (t < 30).into());
    gives(64, "shfl.sync.idx.b32 %r0, %t, 5, 0x1c1f, -1;", |t| t / 4 * 4 + 1);
    gives(32, "setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r0, !%p0, -1;", |_| !31);
    gives(64, "setp.lt.u32 %p0, %t, 40; vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;", |t| {
        (t < 32).into()
    });
    gives(32, "redux.sync.add.u32 %r0, %t, -1;", |_| 496);
}

#[test]
fn lanes_meet_again_after_a_loop() {
    let body = "mov.u32 %r1, 0; mov.u32 %r2, 0;
        LOOP: add.u32 %r3, %r2, %r1; mov.u32 %r2, %r3; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra LOOP;
        shfl.sync.bfly.b32 %r0, %r2, 31, 31, -1;";
    gives(64, body, |t| (0..=t ^ 31).sum());
}

#[test]
fn lanes_wait_for_a_branch_that_is_laid_out_later() {
    let body = "mov.u32 %r1, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra RARE;
        JOIN: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra END;
        RARE: add.u32 %r1, %r1, 100; bra JOIN; END:";
    gives(32, body, |t| if t < 16 { t + 16 } else { t + 84 });
}

#[test]
fn nobody_waits_for_threads_that_have_exited() {
    let body = "setp.ge.u32 %p0, %t, 40; @%p0 bra GONE; bar.sync 0; vote.sync.ballot.b32 %r0, !%p0, -1; bra END;
        GONE: st.global.u32 [%out], 7; ret; END:";
    gives(96, body, |t| {
        if t < 32 {
            u32::MAX
        } else if t < 40 {
            0xff
        } else {
            7
        }
    });
}

#[test]
fn atomics() {
    let body =
        "st.shared.u32 [%s], 0; bar.sync 0; red.shared.add.u32 [tile], %t; bar.sync 0; ld.shared.u32 %r0, [tile];";
    gives(64, body, |_| 2016);
    gives(2, "atom.global.max.s32 %r1, [%in+8], 3; ld.global.u32 %r2, [%in+8]; mad.lo.u32 %r0, %r1, 10, %r2;", |t| {
        23 + 10 * t
    });
}

#[test]
fn a_bf16_fma_rounds_once() {
    // (1 + 2^-4)^2 is a tie. Adding 2^-40 breaks it, though `f32` has no room for that.
    let square = "mov.b32 %r1, 0x3f883f88; mov.b32 %r2, 0x2b800000; fma.rn.bf16x2 %r0, %r1, %r1, %r2;";
    gives(32, square, |_| 0x3f91_3f90);
    gives(32, "mov.b32 %r1, 0xc0003fc0; fma.rn.bf16x2 %r0, %r1, %r1, %r1;", |_| 0x4000_4070);
}
