use std::fs;
use std::path::Path;
use std::process::Command;

use paceline_gpu_sim::{Config, oracle};

use crate::scratch;

const ORACLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/ptx-oracle");
const HOPPER_ORACLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/ptx-oracle-sm90");

/// Whether the command succeeds, and its lines that are not passes.
fn check(folder: &Path, arch: &str) -> (bool, Vec<String>) {
    let command = Command::new(env!("CARGO_BIN_EXE_paceline-gpu-sim")).arg(folder).env("GPU_SIM_ARCH", arch).output();
    let output = command.unwrap();
    let lines = String::from_utf8(output.stdout).unwrap();
    (output.status.success(), lines.lines().filter(|line| !line.starts_with("pass ")).map(Into::into).collect())
}

fn check_edited(name: &str, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Vec<String> {
    let folder = scratch(name);
    for entry in fs::read_dir(ORACLE).unwrap().map(Result::unwrap) {
        fs::write(folder.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    fs::write(folder.join(file), edit(fs::read(folder.join(file)).unwrap())).unwrap();
    let (success, failures) = check(&folder, "89");
    assert!(!success);
    failures
}

#[test]
fn every_case_passes() {
    assert_eq!(check(Path::new(ORACLE), "89"), (true, vec![]));
}

#[test]
fn an_older_device_refuses_every_case() {
    let (success, failures) = check(Path::new(ORACLE), "80");
    assert!(!success && failures.len() == 10 && failures.iter().all(|line| line.contains("is for sm_89")));
}

#[test]
fn a_wrong_answer_fails() {
    // The sign where there is a tolerance, and the last bit where there is none.
    for (file, byte, bit) in [("softmax.y.bin", 15, 0x80), ("mma_alone_bf16.c.bin", 12, 1)] {
        let failures = check_edited("wrong-answer", file, |mut bytes| {
            bytes[byte] ^= bit;
            bytes
        });
        assert!(failures.len() == 1 && failures[0].contains("wrong result: element 3"), "{failures:?}");
    }
}

#[test]
fn tritons_kernels_fail_without_their_barriers_and_waits() {
    for (instruction, kind) in [("bar.sync", "missing barrier"), ("cp.async.wait_group", "missing wait")] {
        let failures = check_edited("no-sync", "matmul_bf16.ptx", |bytes| {
            String::from_utf8(bytes).unwrap().replace(instruction, "//").into()
        });
        assert!(failures[0].contains(kind) && failures[0].contains("kernel matmul, PTX line"), "{failures:?}");
    }
}

#[test]
fn every_hopper_case_passes_on_the_architecture_that_it_names() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_paceline-gpu-sim"));
    let output = command.arg(HOPPER_ORACLE).env_remove("GPU_SIM_ARCH").output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && printed.matches("pass ").count() == 34, "{printed}");
}

#[test]
fn no_other_device_runs_a_hopper_case() {
    for arch in ["89", "100"] {
        let (success, failures) = check(Path::new(HOPPER_ORACLE), arch);
        assert!(!success && failures.len() == 34 && failures.iter().all(|line| line.contains("is for sm_90")));
    }
}

/// Runs one case with a text replaced throughout its PTX, and expects it to fail with these words.
#[track_caller]
fn hopper_case_fails(case: &str, [right, wrong]: [&str; 2], words: &str) {
    let folder = scratch(&format!("hopper-{case}-{}", right.replace(|c: char| !c.is_alphanumeric(), "")));
    for entry in fs::read_dir(HOPPER_ORACLE).unwrap().map(Result::unwrap) {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(case) || name == "cases.json") {
            fs::write(folder.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
    }
    let file = folder.join(format!("{case}.ptx"));
    fs::write(&file, fs::read_to_string(&file).unwrap().replace(right, wrong)).unwrap();
    let edited = oracle::cases(&folder).unwrap().into_iter().find(|known| known.name() == case).unwrap();
    let error = edited.run(Config { arch: 90, ..Config::default() }).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn an_accumulator_is_not_read_before_its_wait() {
    let early = "an accumulator is used before";
    hopper_case_fails("wgmma_bf16_k128_k128", ["wgmma.wait_group", "//"], early);
    hopper_case_fails("wgmma_bf16_r_k32", ["wgmma.commit_group", "//"], early);
    hopper_case_fails("attention", ["wait_group.sync.aligned 0", "wait_group.sync.aligned 1"], early);
}

#[test]
fn a_stage_is_not_refilled_while_a_product_reads_it() {
    let one_more = ["wait_group.sync.aligned 1", "wait_group.sync.aligned 2"];
    for case in ["matmul_tma_bf16", "matmul_cp_async_f16"] {
        hopper_case_fails(case, one_more, "before the wait for the wgmma");
    }
}

#[test]
fn the_async_proxy_needs_a_fence_after_stores() {
    for case in ["wgmma_f16_k64_k32", "matmul_cp_async_f16", "tma_store_128", "matmul_specialised_e4m3"] {
        hopper_case_fails(case, ["fence.proxy.async", "//"], "missing proxy fence");
    }
}

#[test]
fn a_barrier_expects_exactly_the_bytes_that_come() {
    for case in ["matmul_tma_bf16", "matmul_specialised_e4m3"] {
        // The second is what the first of a stage's two copies brings.
        for bytes in ["], 16368;", "], 8192;", "], 16400;"] {
            hopper_case_fails(case, ["], 16384;", bytes], "wrong byte count");
        }
    }
}

#[test]
fn a_producer_and_its_consumers_need_each_of_their_barriers() {
    let case = "matmul_specialised_e4m3";
    hopper_case_fails(case, ["bar.sync \t0, 128", "bar.warp.sync -1"], "shared write at");
    hopper_case_fails(case, ["mbarrier.arrive.shared::cta.b64 _,", "bar.warp.sync -1; //"], "deadlock");
    let never_waits = ["mbarrier.try_wait.parity.shared::cta.b64 complete,", "mov.pred complete, 1; //"];
    hopper_case_fails("tma_load_64", never_waits, "missing wait");
}

#[test]
fn no_cases_is_a_failure() {
    assert!(check_edited("no-cases", "cases.json", |_| br#"{"cases": []}"#.into()).is_empty());
}
