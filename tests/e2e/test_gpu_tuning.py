"""How the CUDA build chooses its kernels: broken candidates, the cache of choices, and `paceline check`."""

import json
import os
import re
import subprocess

import pytest
import seeded
from harness import DATA, SIMULATED, SMOLLM2, TINY, refusal, serving, together
from reference import distance
from simulator import FP8, USUAL

pytestmark = pytest.mark.usefixtures("cuda_build")
# Three buckets of rows, of which the last is the first for cuBLASLt.
SMALL = ["--max-num-seqs", 2, "--max-num-batched-tokens", 32]
QUICK = ["--max-num-seqs", 2, "--max-num-batched-tokens", 8, "--no-autotune"]
ONLY_ON_SM_89 = "fp8_cores"
MATMULS = ["matmul", "matmul_fp8"]
# A candidate, a model and its flags, and the operations of that model that have the candidate.
BREAKS = [
    ("stream", "llama3-fp8-channel", [], MATMULS),
    ("cublasLtMatmul", "llama3-fp8-channel", [], MATMULS),
    ("cublasLtMatmul_2", "llama3-fp8-channel", [], MATMULS),
    ("fp8_cores", "llama3-fp8-block", [], ["matmul_fp8"]),
    ("fp8_cores", "qwen3-moe", ["--quantization", "fp8"], ["matmul_fp8", "experts"]),
    ("tiled", "llama3-fp8-block", [], MATMULS),
    ("tiled", "llama3-int4", [], ["matmul", "matmul_int4"]),
    ("tiled", "llama3-mxfp4", [], ["matmul", "matmul_fp4"]),
    ("tiled", "qwen3-moe", [], ["matmul", "experts"]),
    ("wgmma", "llama3-int4", [], ["matmul_int4"]),
    ("wgmma", "qwen3-moe-nvfp4", [], ["matmul_fp4", "experts"]),
    ("flash_wgmma", "llama3", [], ["attention"]),
    ("flash", "llama3", [], ["attention"]),
    ("flash", "deepseek-v3.2", [], ["latent_attention"]),
    ("tiled", "deepseek-v3.2", [], ["matmul", "experts", "indexer"]),
    ("tiled", "llama3-w8a16", [], ["matmul", "matmul_int8"]),
    ("chunked", "qwen3.5", [], ["recurrent"]),
    ("bisect", "llama3", [], ["sampling"]),
]


def on_sm_90(model, *flags, **environment):
    return serving(model, *flags, binary=SIMULATED, GPU_SIM_ARCH="90", **environment)


def dropped(server):
    """Each warning's operation and candidate, with the reason."""
    warnings = re.findall(r"WARN the candidate (\w+)=(\w+) is dropped.*, since it (.*)", server.start_log)
    return {(operation, name): reason for operation, name, reason in warnings}


def choices(server):
    return re.findall(r"INFO (.* rows \(.*)", server.start_log)


def ran_trials(server):
    assert choices(server)
    return "took the choice of kernels from" not in server.start_log


def assert_matches(server, folder, tolerances=USUAL):
    """With a prompt that takes several steps, so that both many rows and one are computed."""
    cases = json.loads((folder / "reference.json").read_text())["cases"]
    case = min(cases, key=lambda case: abs(len(case["prompt_ids"]) - 40))
    tie, allowed = tolerances
    fields = {"max_tokens": 4, "echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    (choice,) = server.complete(case["prompt_ids"], **fields)["choices"]
    same = [ours == theirs for ours, theirs in zip(choice["token_ids"], case["output_ids"], strict=False)]
    agreed = [*same, False].index(False)
    assert agreed == 4 or case["lead_over_second"][agreed] < tie
    expected = case["prompt_logprobs"] + case["logprobs"][:agreed]
    assert distance(choice["logprobs"]["token_logprobs"][1:][: len(expected)], expected) < allowed


def assert_the_cpu_agrees(server, folder, flags):
    """For weights that are converted at load, which transformers has no answers for."""
    fields = {"max_tokens": 0, "echo": True, "logprobs": 0}
    with serving(folder, *flags) as cpu:
        replies = [each.complete(list(range(30, 70)), **fields) for each in (server, cpu)]
    assert distance(*(reply["choices"][0]["logprobs"]["token_logprobs"][1:] for reply in replies)) < FP8[1]


def check(tmp_path, **environment):
    command = [SIMULATED, "check", "--backends-only", "--json", tmp_path / "check.json"]
    environment = os.environ | {"GPU_SIM_ARCH": "90"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result, json.loads((tmp_path / "check.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model", "flags", "operations"), BREAKS, ids=[f"{b[0]}-{b[1]}" for b in BREAKS])
def test_a_wrong_candidate_is_dropped_with_a_warning_and_replies_stay_right(tmp_path, name, model, flags, operations):
    folder = seeded.folder(model) if (seeded.SEEDED / model).is_dir() else DATA / f"tiny-{model}"
    report = tmp_path / "kernels"
    gpu = {"GPU_SIM_ARCH": "89" if name == ONLY_ON_SM_89 else "90", "GPU_SIM_REPORT": str(report)}
    # One kernel of `chunked` writes indices, and spoiling those would be a fault, not a wrong result.
    broken = "prompt_chunked" if name == "chunked" else name
    with serving(folder, *SMALL, *flags, binary=SIMULATED, GPU_SIM_BREAK=broken, **gpu) as server:
        reasons = dropped(server)
        assert {operation for operation, candidate in reasons if candidate == name} == set(operations)
        assert all(name in candidate and "differs from the CPU's" in why for (_, candidate), why in reasons.items())
        at_start = len(report.read_text())
        if flags:
            assert_the_cpu_agrees(server, folder, flags)
        else:
            assert_matches(server, folder, FP8 if "fp8" in model else USUAL)
    served = report.read_text()[at_start:]
    assert served and name not in served


@pytest.mark.slow
def test_a_hang_a_fault_and_a_refusal_cost_only_their_candidates_and_are_remembered():
    planted = {"GPU_SIM_HANG": "flash", "GPU_SIM_FAULT": "stream", "GPU_SIM_REFUSE": "bisect"}
    for is_first in (True, False):
        with on_sm_90(TINY, *QUICK, **planted) as server:
            assert {candidate: why.split(":")[0].split(" (")[0] for candidate, why in dropped(server).items()} == {
                ("attention", "flash"): "hangs",
                ("matmul", "stream"): "faults",
                ("sampling", "bisect"): "is refused",
            }
            assert ran_trials(server) == is_first
            assert_matches(server, TINY)


def test_a_forced_candidate_that_is_wrong_is_replaced():
    with on_sm_90(TINY, *QUICK, "--backend", "matmul=tiled,sampling=plain", GPU_SIM_BREAK="tiled") as server:
        assert "matmul=tiled is dropped despite --backend" in server.start_log
        assert re.search(r"sampling, .*: plain .*forced by --backend", server.start_log)
        assert_matches(server, TINY)


def test_only_an_operation_with_no_working_candidate_stops_the_start():
    message = refusal(TINY, *QUICK, binary=SIMULATED, GPU_SIM_BREAK="attention_flash,attention_plain")
    assert re.search("no candidate for attention works.*flash is wrong.*plain is wrong", message), message


def test_what_cannot_work_is_refused_with_what_would():
    assert "the names are flash_wgmma, flash, plain" in refusal(TINY, "--backend", "attention=fast")
    assert "the operations are matmul, " in refusal(TINY, "--backend", "norm=plain")
    assert "--device cuda" in refusal(TINY, "--backend", "attention=plain")
    assert re.search("CUDA 12.8.*needs driver 580", refusal(TINY, binary=SIMULATED, GPU_SIM_DRIVER="12080"))


def test_the_fastest_candidates_are_chosen_once_even_by_two_servers_at_once(tmp_path):
    def start(*flags):
        with on_sm_90(TINY, "--max-num-batched-tokens", 8, *flags, PACELINE_CACHE_DIR=str(tmp_path)) as server:
            assert not dropped(server)
            return server

    first = together(lambda _: start(), range(2))
    assert any("at most 60 s" in server.start_log for server in first)
    later = start()
    assert not ran_trials(later) and choices(later) in map(choices, first)
    assert all("the fastest of" in line for line in choices(later))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_a_cache_that_cannot_be_used_costs_only_the_trials(tmp_path):
    def tries(*flags, folder=tmp_path, model=TINY, **environment):
        with on_sm_90(model, *QUICK, "--cache-dir", folder, *flags, **environment) as server:
            assert not dropped(server) and ("cannot write" in server.start_log) == (folder != tmp_path)
            return ran_trials(server)

    assert tries()
    (file,) = tmp_path.iterdir()
    whole = file.read_text()
    for damaged in (whole[: len(whole) // 2], json.dumps(json.loads(whole) | {"build": "0.0.1"})):
        file.write_text(damaged)
        assert tries()
    assert not tries()
    assert tries("--retune")
    assert tries(model=DATA / "tiny-llama3-int4")
    assert tries(GPU_SIM_DRIVER="13010")
    assert tries(GPU_SIM_MULTIPROCESSORS="4")
    # No user can make a folder inside a file.
    assert tries(folder=file / "cache")


@pytest.mark.parametrize(("flags", "sequences"), [([], 512), (["--kv-cache-tokens", "64K"], 256)], ids=str)
def test_512_sequences_run_where_the_pool_allows(flags, sequences):
    with on_sm_90(TINY, "--max-num-batched-tokens", 512, "--no-autotune", "--enforce-eager", *flags) as server:
        assert f"up to {sequences} sequences run at once" in server.start_log


@pytest.mark.slow
def test_the_check_reports_every_candidate_and_fails_for_a_wrong_one(tmp_path):
    result, report = check(tmp_path, GPU_SIM_BREAK="flash")
    assert result.returncode == 1 and "attention=flash" in result.stderr and not report["passed"]
    assert "plain, the only one to pass its check" in result.stdout and "the fastest of" in result.stdout
    tried = set()
    for entry in report["backends"]:
        candidates = entry["candidates"]
        assert candidates[-1]["name"] == "plain" and entry["shape"]
        # `flash_wgmma` leaves the rotary embedding and decoding to the kernels of `flash`.
        assert all(candidate["passed"] is ("flash" not in candidate["name"]) for candidate in candidates)
        sound = [candidate for candidate in candidates if candidate["passed"]]
        assert entry["chosen"] == min(sound, key=lambda candidate: candidate["seconds"])["name"]
        tried |= {(entry["operation"], candidate["name"]) for candidate in candidates[:-1]}
    # So a new candidate needs a line in BREAKS.
    broken = {(operation, name) for name, _, _, operations in BREAKS for operation in operations}
    assert tried == {(operation, name) for operation, name in broken if name != ONLY_ON_SM_89}


@pytest.mark.slow
def test_smollm2_in_fp8_answers_a_chat_on_sm_90_as_on_the_cpu():
    flags = ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    # An empty system message keeps the template from adding its own.
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "What is the capital of France?"}]
    # Small blocks shorten the warm-up.
    with on_sm_90(SMOLLM2, *SMALL, *flags, "--block-size", 2) as server:
        assert not dropped(server) and all("the fastest of" in line for line in choices(server))
        assert any(line.startswith("matmul_fp8") for line in choices(server))
        chunks = server.client.chat.completions.create(
            model="m", messages=messages, max_tokens=3, temperature=0, logprobs=True, stream=True, timeout=900
        )
        ours = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    with serving(SMOLLM2, *flags) as cpu:
        theirs = cpu.chat(messages, max_tokens=3, logprobs=True)["choices"][0]["logprobs"]["content"]
    assert [entry.token for entry in ours] == [entry["token"] for entry in theirs] == ["The", " capital", " of"]
    assert distance([entry.logprob for entry in ours], [entry["logprob"] for entry in theirs]) < FP8[1]
