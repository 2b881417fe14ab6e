use std::fs;
use std::path::Path;
use std::process::Command;

use crate::scratch;

const ORACLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/ptx-oracle");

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
fn no_cases_is_a_failure() {
    assert!(check_edited("no-cases", "cases.json", |_| br#"{"cases": []}"#.into()).is_empty());
}
