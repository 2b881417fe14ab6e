"""The candidates on Hopper's wgmma and TMA: their answers, their faults when spoilt, and the GPUs that lack them."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness import DATA, SIMULATED, TINY, serving
from simulator import Log, assert_agrees_with_the_cpu, assert_reference_holds, tiny_model

pytestmark = [pytest.mark.usefixtures("cuda_build"), pytest.mark.slow]
# Prompts go in chunks that end inside a page, beside sequences that decode.
FLAGS = ["--max-num-seqs", 4, "--max-num-batched-tokens", 150, "--no-autotune", "--enforce-eager"]
ATTENTION = "attention_flash_wgmma"


def on_hopper(tmp_path, folder, *flags):
    gpu = {"GPU_SIM_ARCH": "90", "GPU_SIM_REPORT": str(tmp_path / "kernels")}
    return serving(folder, *FLAGS, *flags, binary=SIMULATED, **gpu)


def hopper_kernels(report):
    """The names, without their sizes, of the kernels that used both wgmma and TMA."""
    kernels = [kernel for kernel in report.new_lines() if kernel["warpgroup_mma"]]
    assert all(kernel["bulk_copies"] and kernel["mma"] == kernel["warpgroup_mma"] for kernel in kernels)
    return {re.sub(r"_\d+", "", kernel["kernel"]) for kernel in kernels}


@pytest.mark.parametrize(
    ("model", "matmuls"),
    [
        ("llama3-int4-zero-point", {"matmul_int4_wgmma"}),
        ("qwen3-moe-nvfp4", {"matmul_fp4_wgmma"}),
        ("gemma3", set()),
    ],
)
def test_a_tiny_model_gives_the_reference_s_answers(tmp_path, model, matmuls):
    report = Log(tmp_path / "kernels")
    with on_hopper(tmp_path, tiny_model(model)) as server:
        assert "WARN the candidate" not in server.start_log
        report.new_lines()
        assert_reference_holds(server, model)
    assert hopper_kernels(report) == {ATTENTION, *matmuls}


def test_fp8_experts_and_an_fp8_cache_agree_with_the_cpu(tmp_path):
    """The other matrices keep 16-bit inputs, so that only the experts' are rounded to FP8."""
    folder, flags = DATA / "tiny-qwen3-moe", ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    report = Log(tmp_path / "kernels")
    with on_hopper(tmp_path, folder, *flags, "--backend", "matmul_fp8=tiled") as server:
        assert "WARN the candidate" not in server.start_log
        report.new_lines()
        assert_agrees_with_the_cpu(server, folder, flags, list(range(30, 200)), 2)
    assert hopper_kernels(report) == {f"{ATTENTION}_fp8", "matmul_fp8_wgmma"}


def test_blocks_that_are_no_whole_pages_keep_flash(tmp_path):
    report = Log(tmp_path / "kernels")
    with on_hopper(tmp_path, TINY, "--block-size", 24) as server:
        assert_reference_holds(server, "llama3", 2)
    assert "wgmma" not in server.start_log and not hopper_kernels(report)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        (rb"(wgmma.wait_group.sync.aligned) 0;", rb"\1 3;", "missing wait"),
        (rb"fence.proxy.async.shared::cta;", b"", "missing proxy fence"),
        (rb"(mbarrier.arrive.expect_tx.shared::cta.b64 _, \[%r\d+\]), %r\d+;", rb"\1, 16;", "wrong byte count"),
    ],
    ids=["wait", "fence", "bytes"],
)
def test_a_flaw_in_their_pipelines_is_caught_and_costs_only_them(cuda_build, tmp_path, right, wrong, cause):
    broken = shutil.copy(cuda_build, tmp_path / "paceline")
    broken.write_bytes(re.sub(right, lambda found: found.expand(wrong).ljust(len(found[0])), cuda_build.read_bytes()))
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\nexec "{SIMULATED}" --run "{broken}" "$@"\n')
    launcher.chmod(0o755)
    flags = ["--max-num-seqs", 1, "--max-num-batched-tokens", 32, "--no-autotune", "--cache-dir", tmp_path]
    with serving(tiny_model("llama3-int4"), *flags, binary=launcher, GPU_SIM_ARCH="90") as server:
        dropped = re.findall(r"WARN the candidate (\w+=\w+) is dropped, since it faults", server.start_log)
        assert sorted(dropped) == ["attention=flash_wgmma", "matmul_int4=wgmma"]
        assert re.search(f"{cause}.*kernel attention_flash_wgmma", server.start_log)
        assert re.search(f"{cause}.*kernel matmul_int4_wgmma", server.start_log)
        assert_reference_holds(server, "llama3-int4", 2)


@pytest.mark.parametrize("architecture", ["80", "100"])
def test_no_other_gpu_runs_them_even_if_they_are_forced(tmp_path, architecture):
    forced = "attention=flash_wgmma,matmul_fp4=wgmma,experts=wgmma"
    gpu = {"GPU_SIM_ARCH": architecture, "GPU_SIM_REPORT": str(tmp_path / "kernels")}
    with serving(tiny_model("qwen3-moe-nvfp4"), *FLAGS, "--backend", forced, binary=SIMULATED, **gpu) as server:
        assert_reference_holds(server, "qwen3-moe-nvfp4")
    kernels = {kernel["kernel"] for kernel in Log(tmp_path / "kernels").new_lines()}
    assert {"attention_flash_64", "matmul_fp4_tiled_32"} <= kernels and "wgmma" not in str(kernels)


def test_sm_89_keeps_its_candidates_and_passes_the_whole_check(tmp_path):
    """On sm_90 the check's larger cases go to Hopper's kernels, so they reach the others only here."""
    command = [SIMULATED, "check", "--json", tmp_path / "check.json"]
    subprocess.run(command, env=os.environ | {"GPU_SIM_ARCH": "89"}, capture_output=True, check=True)
    offered = {}
    for entry in json.loads((tmp_path / "check.json").read_text())["backends"]:
        offered.setdefault(entry["operation"], set()).update(candidate["name"] for candidate in entry["candidates"])
    assert offered["attention"] == {"flash", "plain"} and offered["experts"] == {"fp8_cores", "tiled", "plain"}
    assert offered["matmul_int4"] == offered["matmul_fp4"] == {"tiled", "plain"}
