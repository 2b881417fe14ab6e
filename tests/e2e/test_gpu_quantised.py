"""Every family and format on the simulator, against transformers' answers and against the CPU."""

import json

import pytest
from harness import DATA, SIMULATED, TINY, answer, serving
from reference import distance, tiny_batch, tiny_request
from simulator import FP8, SCORED, USUAL, assert_agrees_with_the_cpu, assert_matches, cases_of

pytestmark = pytest.mark.usefixtures("cuda_build")
SMALL = ["--max-num-seqs", 4, "--max-num-batched-tokens", 96, "--no-autotune"]
# On a GPU's number of multiprocessors, matmuls and contexts are cut differently.
SM_80, SM_89, SM_90 = ({"GPU_SIM_ARCH": architecture} for architecture in ("80", "89", "90"))
LARGE = {"GPU_SIM_MULTIPROCESSORS": "132"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        *[slow(name, SM_89) for name in ["mistral", "qwen3", "llama3-int4", "llama3-fp8-block"]],
        *[
            slow(name, SM_90)
            for name in ["gemma3", "qwen2", "mistral3", "qwen3-moe", "llama3-fp8-block", "llama3-fp8-channel"]
        ],
        slow("llama3-fp8-channel", SM_80),
        slow("llama3-int4-zero-point", SM_80 | LARGE),
    ],
    ids=str,
)
def test_the_reference_in_chunks_and_from_the_prefix_cache(tmp_path, name, gpu):
    report, cases = tmp_path / "kernels", cases_of(name)
    # At one token of the 90-token case, two experts' scores lie 0.024 apart, and bfloat16's rounding can swap them.
    # test_gpu_candidates.py has this model in bfloat16.
    flags = [*SMALL, "--dtype", "float16"] if "moe" in name else SMALL
    with serving(DATA / f"tiny-{name}", *flags, binary=SIMULATED, GPU_SIM_REPORT=str(report), **gpu) as server:
        at_start = len(report.read_text())
        for score_prompt in (True, False):
            for case, reply in zip(cases, tiny_batch(server.json, cases, score_prompt), strict=True):
                assert_matches(case, reply, FP8 if "fp8" in name else USUAL)
    kernels = [json.loads(line) for line in report.read_text()[at_start:].splitlines()]
    replayed = " ".join(kernel["kernel"] for kernel in kernels if kernel["in_graph"] and kernel["mma"])
    assert ("matmul_int4_tiled" in replayed) == ("int4" in name) and ("route_and_group" in replayed) == ("moe" in name)
    assert ("matmul_fp8_tiled" in replayed) == ("fp8" in name)


@pytest.mark.slow
def test_a_batch_of_cases_gives_the_same_bits_in_every_run():
    def run():
        with serving(DATA / "tiny-llama3-fp8-channel", *SMALL, binary=SIMULATED, **SM_90, **LARGE) as server:
            return [tiny_batch(server.json, cases_of("llama3-fp8-channel"), scores) for scores in (True, False)]

    assert run() == run()


def test_a_short_reference_in_int4():
    case = min(cases_of("llama3-int4-zero-point"), key=lambda case: abs(len(case["prompt_ids"]) - 40))
    with serving(DATA / "tiny-llama3-int4-zero-point", *SMALL, binary=SIMULATED) as server:
        assert_matches(case, server.complete(**tiny_request(case)), USUAL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "gpu"),
    [
        ("qwen3-moe", ["--quantization", "int4"], SM_89),
        ("qwen3-moe", ["--quantization", "fp8", "--dtype", "float16"], LARGE),
        ("qwen2", ["--quantization", "fp8", "--kv-cache-dtype", "fp8"], SM_90 | LARGE),
        ("gemma3", ["--quantization", "int4", "--kv-cache-dtype", "fp8"], SM_80),
        ("llama3", ["--kv-cache-dtype", "fp8"], SM_89),
    ],
    ids=str,
)
def test_a_precision_chosen_at_load_agrees_with_the_cpu(name, flags, gpu):
    folder = DATA / f"tiny-{name}"
    with serving(folder, *SMALL, *flags, binary=SIMULATED, **gpu) as server:
        assert_agrees_with_the_cpu(server, folder, flags, list(range(30, 130)), 24)


@pytest.mark.slow
def test_an_fp8_cache_holds_twice_the_tokens():
    def blocks(*flags):
        with serving(TINY, *SMALL, *flags, binary=SIMULATED) as server:
            (info,) = [sample for sample in server.samples() if sample.name == "vllm:cache_config_info"]
        return int(info.labels["num_gpu_blocks"])

    # Free memory is measured while the pool has one block, which is half as large in FP8.
    assert blocks("--kv-cache-dtype", "fp8") // 2 - blocks() in (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("llama3", []), ("gemma3", ["--kv-cache-dtype", "fp8"])], ids=str)
def test_blocks_that_come_back_from_the_host_give_the_same_reply(tmp_path, name, flags):
    report, calls, prompt = tmp_path / "kernels", tmp_path / "calls", list(range(1, 162))
    flags = [*SMALL, *flags, "--kv-cache-tokens", 256, "--kv-offload-gb", 0.05]
    logs = {"GPU_SIM_REPORT": str(report), "GPU_SIM_CALLS": str(calls)}
    with serving(DATA / f"tiny-{name}", *flags, binary=SIMULATED, **logs) as server:
        _, from_the_pool = (server.complete(prompt, max_tokens=8, **SCORED) for _ in range(2))
        moves, earlier_calls = report.read_text().count("move_blocks"), len(calls.read_text())
        for token in (200, 201, 202):
            server.complete([token] * 200, max_tokens=1)
        from_the_host = server.complete(prompt, max_tokens=8, **SCORED)
    assert from_the_host["timings"]["cache_n"] == from_the_pool["timings"]["cache_n"] == 160
    assert answer(from_the_host) == answer(from_the_pool) and report.read_text().count("move_blocks") > moves
    later_calls = [json.loads(line) for line in calls.read_text()[earlier_calls:].splitlines()]
    assert {call["call"] for call in later_calls if call.get("waits")} == {"cuEventSynchronize"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "llama3-int4"])
def test_speculation_leaves_a_reply_as_the_cpu_scores_it(name):
    lookup = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    folder, prompt = DATA / f"tiny-{name}", [7, 8, 9] * 10
    # The bias keeps the reply to a few tokens, so that it repeats itself and guesses are made.
    fields = {"max_tokens": 40, "logit_bias": {"7": 30, "8": 30}, "token_timings": True, **SCORED}
    with serving(folder, *SMALL, "--speculative-config", lookup, binary=SIMULATED) as server:
        reply = server.complete(prompt, **fields)
    (ours,) = reply["choices"]
    with serving(folder) as cpu:
        (theirs,) = cpu.complete(prompt + ours["token_ids"], max_tokens=0, echo=True, logprobs=0)["choices"]
    assert len({token["ms"] for token in reply["timings"]["tokens"]}) < 40
    assert distance(ours["logprobs"]["token_logprobs"], theirs["logprobs"]["token_logprobs"][len(prompt) :]) < USUAL[1]
