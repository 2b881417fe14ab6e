use paceline_gpu_sim::Config;
use serde_json::{Value, json};

use crate::{Rig, json_lines, scratch};

/// The report of one warp. `%rd0` is the input plus `%t * stride`, and `%r1` is that offset into `big`.
fn report(test: &str, stride: u32, body: &str) -> Value {
    let path = scratch(test).join("report");
    let start = format!(
        ".shared .align 128 .b8 big[4096]; mov.u32 %r1, big; mad.lo.u32 %r1, %t, {stride}, %r1;
        ld.param.u64 %rd0, [input]; mad.wide.u32 %rd0, %t, {stride}, %rd0;"
    );
    Rig::with(Config { report: Some(path.clone()), ..Config::default() }).run(32, &(start + body)).unwrap();
    json_lines(&path).remove(0)
}

#[test]
fn every_field() {
    let mma = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r2,%r3,%r4,%r5}, {0,0,0,0}, {0,0}, {0,0,0,0};";
    let want = json!({
        "kernel": "test", "device": 0, "in_graph": false, "dependent": false,
        "mma": 2, "warpgroup_mma": 0, "bulk_copies": 0, "global_bytes_read": 128, "global_sector_bytes_read": 256,
        "global_bytes_written": 128, "shared_accesses": 1, "bank_conflicts": 1, "grid": [1, 1, 1], "block": [32, 1, 1],
    });
    assert_eq!(report("fields", 8, &format!("ld.global.u32 %r0, [%rd0]; st.shared.u32 [%r1], %t; {mma} {mma}")), want);
}

#[test]
fn bytes_and_sectors() {
    for (stride, body, bytes, sectors) in [
        (4, "ld.global.u32 %r0, [%rd0];", 128, 4),
        (4, "ld.global.u32 %r0, [%rd0+4];", 128, 5),
        (0, "ld.global.u32 %r0, [%rd0];", 4, 1),
        (32, "ld.global.nc.L1::no_allocate.u16 %h0, [%rd0];", 64, 32),
        (16, "setp.lt.u32 %p0, %t, 3; @%p0 ld.global.v4.u32 {%r2, %r3, %r4, %r5}, [%rd0];", 48, 2),
        (16, "cp.async.cg.shared.global [%r1], [%rd0], 16;", 512, 16),
        (16, "cp.async.cg.shared.global [%r1], [%rd0], 16, 0;", 0, 0),
    ] {
        let report = report("sectors", stride, body);
        assert_eq!(
            [&report["global_bytes_read"], &report["global_sector_bytes_read"]],
            [bytes, 32 * sectors],
            "{body}"
        );
    }
}

#[test]
fn bank_conflicts() {
    let word = "st.shared.u32 [%r1], 0;";
    let wide = "st.shared.v4.u32 [%r1], {0, 0, 0, 0};";
    let matrix = &format!("{wide} bar.sync 0; ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%r2, %r3}}, [%r1];");
    for (stride, body, conflicts) in [
        (4, word, 0),
        (0, word, 0),
        (2, "st.shared.u16 [%r1], 0;", 0),
        (128, word, 31),
        (124, word, 0),
        (8, "st.shared.u64 [%r1], 0;", 0),
        (16, "st.shared.u64 [%r1], 0;", 2), // two phases of two wavefronts
        (16, wide, 0),
        (128, wide, 4 * 7),
        (80, matrix, 0),
        (64, matrix, 4 * 3 + 2 * 3),
        (32, "cp.async.cg.shared.global [%r1], [%rd0], 16;", 4),
    ] {
        assert_eq!(report("banks", stride, body)["bank_conflicts"], conflicts, "stride {stride}: {body}");
    }
}
