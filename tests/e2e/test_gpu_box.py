"""bench/gpu.py and its pack, on the simulator."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_box import oracle
from gpu_box.shapes import read_model
from harness import BINARY, DATA, ROOT, SIMULATED, TINY, eventually
from reference import TINY_DISTANCE

FIRST_FORMAT = {
    "check",
    "reference_distance",
    "shape",
    "quantization",
    "tokens_per_second",
    "h100_targets",
    "vllm_tokens_per_second",
}
# The CPU build takes vLLM's flags.
VLLM = f'exec "{BINARY}" $(echo "$@" | sed s/--skip-tokenizer-init//)'
SGLANG = f"""import os, sys
names = {{"--model-path": "--model", "--max-running-requests": "--max-num-seqs", "--context-length": "--max-model-len"}}
os.execv("{BINARY}", ["paceline", "serve", *(names.get(word, word) for word in sys.argv[1:])])"""
SANITIZER = """while [ "$1" != --log-file ]; do shift; done
log=$2; shift 2; "$@"; echo "========= ERROR SUMMARY: $ERRORS errors" > "$log" """


@pytest.fixture(scope="module")
def libraries(cuda_build):
    return subprocess.check_output([SIMULATED, "--run", "printenv", "LD_LIBRARY_PATH"], text=True).strip()


def stand_in(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def run_script(folder, binary, *flags, root=ROOT, **environment):
    """Return the results, whose stages must agree with the exit status."""
    command = [sys.executable, root / "bench" / "gpu.py", binary, "--json", "results.json", "--minutes", "60", *flags]
    search = {"PATH": f"{folder}:{os.environ['PATH']}"}
    status = subprocess.run(command, cwd=folder, env=os.environ | search | environment, check=False).returncode
    results = json.loads((folder / "results.json").read_text())
    assert status == (0 if set(statuses(results).values()) <= {"passed", "skipped"} else 1)
    return results


def show(file):
    command = [sys.executable, ROOT / "bench" / "gpu.py", "--show", file]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def statuses(results):
    return {name: stage["status"] for name, stage in results["stages"].items()}


def oracle_cases(results, folder, status):
    return {name for name, case in results["oracles"][folder].items() if case["status"] == status}


def test_the_oracle_passes_through_the_driver(tmp_path, cuda_build, libraries):
    results = run_script(tmp_path, cuda_build, "--stages", "oracles", LD_LIBRARY_PATH=libraries)
    assert statuses(results) == {"device": "passed", "oracles": "passed"}
    assert results["device"]["simulated"] and results["device"]["architecture"] == 89
    assert len(oracle_cases(results, "ptx-oracle", "passed")) == 10
    assert len(oracle_cases(results, "ptx-oracle-sm90", "skipped")) == 34
    assert results["format_version"] == 2 and FIRST_FORMAT < results.keys()


def test_the_hopper_oracle_passes_through_the_driver(tmp_path, cuda_build, libraries):
    results = run_script(tmp_path, cuda_build, "--stages", "oracles", LD_LIBRARY_PATH=libraries, GPU_SIM_ARCH="90")
    assert len(oracle_cases(results, "ptx-oracle-sm90", "passed")) == 34


def test_a_wrong_or_faulting_case_fails_alone(tmp_path, cuda_build, libraries):
    defects = {"GPU_SIM_BREAK": "softmax", "GPU_SIM_FAULT": "mma_alone", "LD_LIBRARY_PATH": libraries}
    results = run_script(tmp_path, cuda_build, "--stages", "oracles", **defects)
    cases = json.loads((DATA / "ptx-oracle" / "cases.json").read_text())["cases"]
    spoilt = {case["name"] for case in cases if case["entry"] in ("softmax", "mma_alone")}
    assert oracle_cases(results, "ptx-oracle", "failed") == spoilt and statuses(results)["oracles"] == "failed"
    assert len(oracle_cases(results, "ptx-oracle", "passed")) == 7


def test_a_failed_stage_stops_no_other_and_each_is_saved_before_the_next(tmp_path, cuda_build, libraries):
    script = f"""case $1 in
        check) echo no kernel works; exit 3;;
        serve) cp results.json earlier.json;;
    esac
    exec "{cuda_build}" "$@" """
    flags = ["--stages", "candidates,saturation", "--no-autotune", "--max-num-seqs", "3"]
    results = run_script(tmp_path, stand_in(tmp_path / "paceline", script), *flags, LD_LIBRARY_PATH=libraries)
    assert statuses(results) == {"device": "passed", "candidates": "failed", "saturation": "passed"}
    assert results["stages"]["candidates"]["errors"] == ["`paceline check` exited with 3: no kernel works"]
    assert [(run["load"], run["limited_by"]) for run in results["runs"]][-1] == ("5/5 at 3", "max-num-seqs")
    assert re.search("candidates +failed", show(tmp_path / "results.json").stdout)
    earlier = json.loads((tmp_path / "earlier.json").read_text())
    assert statuses(earlier) == {"device": "passed", "candidates": "failed", "saturation": "running"}


@pytest.mark.slow
def test_a_stage_that_hangs_is_killed_with_its_servers_and_leaves_time_for_the_next(tmp_path, libraries):
    script = """case $1 in
        serve) echo $$ > pid; echo loading; exec sleep 3600;;
        check) echo '{"comparisons": []}' > "$5";;
    esac"""
    flags = ["--stages", "references,check", "--minutes", "0.35"]
    results = run_script(tmp_path, stand_in(tmp_path / "paceline", script), *flags, LD_LIBRARY_PATH=libraries)
    assert statuses(results) == {"device": "passed", "references": "cut short", "check": "passed"}
    assert results["logs"]["references/tiny-llama3"] == "loading\n"
    # A process that has ended has no command line, even before it is reaped.
    command_line = Path("/proc") / (tmp_path / "pid").read_text().strip() / "cmdline"
    eventually(lambda: not command_line.exists() or not command_line.read_bytes())


@pytest.mark.slow
def test_a_check_that_is_cut_short_keeps_what_it_found(tmp_path, libraries):
    backends = [{"candidates": [{"passed": True}]}]
    script = f"""[ "$1" = check ] || exit 0
        echo '{json.dumps({"backends": backends})}' > "$5"; exec sleep 3600"""
    flags = ["--stages", "candidates", "--minutes", "0.27"]
    results = run_script(tmp_path, stand_in(tmp_path / "paceline", script), *flags, LD_LIBRARY_PATH=libraries)
    assert statuses(results)["candidates"] == "cut short" and results["backends"] == backends


def test_results_of_the_first_version_are_shown_and_an_unknown_version_is_named(tmp_path):
    results = dict.fromkeys(FIRST_FORMAT) | {"shape": "llama-8b", "quantization": "fp8"}
    results |= {"check": {"device": "a card", "simulated": False}, "tokens_per_second": {"prompt": 1234.5}}
    (tmp_path / "1.json").write_text(json.dumps(results | {"format_version": 1}))
    (tmp_path / "3.json").write_text(json.dumps(results | {"format_version": 3}))
    shown = show(tmp_path / "1.json").stdout
    assert "1,234.5 tokens/s" in shown and "on a card" in shown
    assert "its format_version is 3" in show(tmp_path / "3.json").stderr


class IdleDriver:
    """Takes every call and runs no kernel."""

    version = 13000

    def __init__(self):
        self.buffers, self.calls = [], []

    def call(self, name, *arguments):
        self.calls.append((name, len(arguments)))

    def get(self, name, result, *arguments):
        return result

    def upload(self, data):
        self.buffers.append(data)
        return ctypes.c_uint64(len(self.buffers) - 1)

    def download(self, address, size):
        return self.buffers[address.value]


def test_hopper_cases_reach_their_launch_and_fail_if_nothing_is_written():
    folder, driver = DATA / "ptx-oracle-sm90", IdleDriver()
    for case in oracle.cases_of(folder).values():
        assert "are wrong" in oracle.run_case(driver, folder, case)
        for param in (param for param in case["params"] if param.get("role") == "output"):
            answer = (folder / param["file"]).read_bytes()
            assert oracle.difference(param, answer, answer) is None
    # The counts of arguments in cuda.h.
    assert {("cuTensorMapEncodeTiled", 12), ("cuLaunchKernel", 11)} < set(driver.calls)


@pytest.mark.parametrize(
    ("shape", "weights", "gigabytes", "layers"),
    [("llama-8b", "none", 80, 32), ("llama-8b", "none", 16, 22), ("qwen3-30b-a3b", "fp8", 24, 27)],
)
def test_a_small_card_gets_the_layers_that_fit(tmp_path, shape, weights, gigabytes, layers):
    model = read_model(ROOT / "bench" / shape, weights).fitted(gigabytes * 10**9, tmp_path)
    assert json.loads((model.folder / "config.json").read_text())["num_hidden_layers"] == model.layers == layers


@pytest.mark.slow
def test_a_small_pool_limits_the_users_and_the_next_rival_follows_one_that_fails(tmp_path, cuda_build, libraries):
    stand_in(tmp_path / "compute-sanitizer", SANITIZER)
    stand_in(tmp_path / "vllm", "echo out of memory; exit 1")
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "launch_server.py").write_text(SGLANG)
    flags = ["--stages", "sanitizer,saturation,race", "--no-autotune", "--kv-cache-tokens", "320"]
    results = run_script(tmp_path, cuda_build, *flags, LD_LIBRARY_PATH=libraries, PYTHONPATH=str(tmp_path), ERRORS="2")
    assert statuses(results) == {"device": "passed", "sanitizer": "failed", "saturation": "passed", "race": "passed"}
    assert results["sanitizer_errors"] == {"tiny-llama3": 2}
    assert "out of memory" in results["stages"]["race"]["notes"][0]
    _, ours, _, theirs = results["runs"]
    assert (ours["users"], ours["limited_by"]) == (12, "memory")
    assert (theirs["server"], theirs["users"]) == ("SGLang", 12)
    assert theirs["paceline_speedup"] == ours["tokens_per_second"] / theirs["tokens_per_second"]


@pytest.mark.slow
def test_the_pack_runs_every_stage_elsewhere_with_the_libraries_that_pip_installed(tmp_path, libraries):
    subprocess.run([ROOT / "scripts" / "pack-gpu-box"], cwd=tmp_path, check=True)
    assert (tmp_path / "gpu-box.tar.gz").stat().st_size < 64 << 20
    subprocess.run(["tar", "xzf", "gpu-box.tar.gz"], cwd=tmp_path, check=True)
    installed = tmp_path / "packages" / "nvidia" / "cu13" / "lib"
    installed.mkdir(parents=True)
    for folder in libraries.split(":")[:2]:
        for library in Path(folder).glob("lib*.so*"):
            (installed / library.name).symlink_to(library)
    stand_in(tmp_path / "compute-sanitizer", SANITIZER)
    stand_in(tmp_path / "vllm", VLLM)
    results = run_script(
        tmp_path,
        "gpu-box/paceline",
        *["--shape", TINY, "--quantization", "fp8"],
        root=tmp_path / "gpu-box",
        PYTHONPATH=str(tmp_path / "packages"),
        LD_LIBRARY_PATH="",
        ERRORS="0",
        GPU_SIM_ARCH="90",
        # The check then covers the tilings of a real GPU.
        GPU_SIM_MULTIPROCESSORS="132",
    )

    assert list(statuses(results).values()) == ["passed"] * 12
    assert any(
        trial["passed"] and trial["seconds"] for backend in results["backends"] for trial in backend["candidates"]
    )
    assert results["check"]["passed"] and results["check"]["simulated"] and len(results["check"]["comparisons"]) > 500
    attention = results["check"]["causal_attention"]
    assert attention["flops_per_second"] > 0 and attention["h100_target"] == 550e12
    assert any(note.startswith("causal attention over 256 tokens") for note in results["stages"]["check"]["notes"])
    assert 0 < results["reference_distance"] < TINY_DISTANCE and len(results["references"]) == 2
    saturated = [(run["server"], run["shape"]) for run in results["runs"] if run["load"] == "5/5 at 20"]
    assert saturated == [("Paceline", "tiny-llama3"), ("Paceline", "tiny-qwen3-moe"), ("vLLM", "tiny-llama3")]
    assert [step["step"] for step in results["profile"]] == ["a prompt", "decode, 1 at once", "decode, 5 at once"]
    assert all(len(step["kernels"]) > 3 for step in results["profile"])

    sweep = [f"4/4 at {users}" for users in (1, 2, 4, 8)]
    assert list(results["tokens_per_second"]) == ["decode, 1 user", "prompt", "2 users", "8 users", *sweep]
    assert list(results["vllm_tokens_per_second"]) == sweep and min(results["tokens_per_second"].values()) > 0
    assert results["h100_targets"] == {"decode, 1 user": 300, "4/4 at 8": 15_220}


@pytest.mark.slow
def test_two_gpus_share_the_models_that_are_checked_and_timed(tmp_path, libraries):
    flags = ["-tp", "2", "--stages", "references,one-user", "--quantization", "fp8"]
    results = run_script(tmp_path, SIMULATED, *flags, GPU_SIM_DEVICES="2")
    assert set(statuses(results).values()) == {"passed"} and results["gpus"] == 2
    assert {run["tokens_per_second"] / run["tokens_per_second_per_gpu"] for run in results["runs"]} == {2}
    assert "cuda:1" in str(results["logs"])
