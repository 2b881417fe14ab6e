"""Each candidate of each GPU operation, forced in turn on each architecture, against transformers' answers."""

import re

import pytest
from harness import DATA, SIMULATED, serving
from reference import tiny_request
from simulator import FP8, USUAL, Log, assert_agrees_with_the_cpu, assert_matches, cases_of

pytestmark = pytest.mark.usefixtures("cuda_build")
# A prompt of 29 tokens takes a step of many rows, and each token of the reply a step of one.
FLAGS = ["--max-num-seqs", 1, "--max-num-batched-tokens", 32, "--no-autotune"]
PROMPT_TOKENS = 29
FAST, PLAIN = {"attention": "flash", "sampling": "bisect"}, {"attention": "plain", "sampling": "plain"}
# The simulator's heuristics offer two algorithms that sum in float32.
LIBRARY = ["cublasLtMatmul", "cublasLtMatmul_2"]
# A rounding to FP4 is four times as coarse as one to FP8.
FP4 = (1.0, 0.4)
KERNEL_PREFIXES = {"sampling": "choose_", "attention": "attention_"}


def combinations(architecture):
    """A start forces a candidate for each operation of its model. The quantised ones keep some matrices in 16 bits."""
    library = [] if architecture == "80" else LIBRARY
    cores = ["fp8_cores"] if architecture == "89" else []
    yield "llama3", {"matmul": "stream", **FAST}
    yield "llama3", {"matmul": LIBRARY[1], **PLAIN}
    yield "llama3-int4", {"matmul_int4": "tiled", "matmul": LIBRARY[0]}
    yield "llama3-int4-zero-point", {"matmul_int4": "plain", "matmul": "tiled"}
    for name in ["tiled", "plain"]:
        yield "qwen3-moe-nvfp4", {"matmul_fp4": name, "experts": name}
        yield "llama3-w8a16", {"matmul_int8": name}
    yield "llama3-mxfp4", {"matmul_fp4": "tiled"}
    yield "qwen3-moe", {"experts": "tiled", "matmul": "tiled", **FAST}
    yield "qwen3-moe", {"experts": "plain", "matmul": "plain", **PLAIN}
    for name in ["stream", "plain", *library, *cores]:
        yield "llama3-fp8-channel", {"matmul_fp8": name}
    if architecture == "90":
        yield "llama3-int4", {"matmul_int4": "wgmma", "attention": "flash_wgmma"}
        yield "llama3-mxfp4", {"matmul_fp4": "wgmma"}
        yield "qwen3-moe-nvfp4", {"matmul_fp4": "tiled", "experts": "wgmma"}
    # Only sm_90 has cuBLASLt's scales for blocks.
    for name in ["tiled", *cores, *(LIBRARY if architecture == "90" else [])]:
        yield "llama3-fp8-block", {"matmul_fp8": name}


def cases():
    for architecture in ["90", "89", "80"]:
        for model, forced in combinations(architecture):
            is_everyday = (architecture, model, forced.get("matmul_fp8")) == ("90", "llama3-fp8-block", LIBRARY[0])
            label = "-".join([architecture, model, *forced.values()])
            yield pytest.param(architecture, model, forced, id=label, marks=[] if is_everyday else [pytest.mark.slow])


def kernel_of(operation, candidate):
    """How the name of a kernel starts that shows the candidate at work."""
    if candidate in LIBRARY:
        return "cublasLtMatmul"
    if operation == "experts":
        return {"plain": "experts_plain", "wgmma": "matmul_fp4_wgmma"}.get(candidate, "route_and_group")
    if operation.startswith("matmul") and candidate in ("plain", "fp8_cores"):
        return f"matmul_{candidate}"
    return KERNEL_PREFIXES.get(operation, f"{operation}_") + candidate


def forcing(tmp_path, architecture, folder, forced, *flags):
    backends = [part for pair in forced.items() for part in ("--backend", "=".join(pair))]
    environment = {"GPU_SIM_ARCH": architecture, "GPU_SIM_REPORT": str(tmp_path / "kernels")}
    return serving(folder, *FLAGS, *backends, *flags, binary=SIMULATED, **environment)


def assert_ran(server, forced, kernels):
    assert "WARN the candidate" not in server.start_log
    for operation, candidate in forced.items():
        assert re.search(rf" {operation}, .*\b{candidate} for [^(]*\(forced by --backend", server.start_log)
        assert any(kernel["kernel"].startswith(kernel_of(operation, candidate)) for kernel in kernels), operation


@pytest.mark.parametrize(("architecture", "model", "forced"), list(cases()))
def test_a_forced_candidate_matches_the_reference(tmp_path, architecture, model, forced):
    (case,) = [case for case in cases_of(model) if len(case["prompt_ids"]) == PROMPT_TOKENS]
    report = Log(tmp_path / "kernels")
    with forcing(tmp_path, architecture, DATA / f"tiny-{model}", forced) as server:
        report.new_lines()
        assert_matches(case, server.complete(**tiny_request(case)), FP8 if "fp8" in model else USUAL)
    assert_ran(server, forced, report.new_lines())


@pytest.mark.slow
def test_experts_on_fp8_tensor_cores_agree_with_the_cpu(tmp_path):
    """No reference has experts in FP8. The other matrices are kept off those cores, so that any use is the experts'."""
    folder, flags, report = DATA / "tiny-qwen3-moe", ["--quantization", "fp8"], Log(tmp_path / "kernels")
    forced = {"experts": "fp8_cores", "matmul_fp8": "tiled"}
    with forcing(tmp_path, "89", folder, forced, *flags) as server:
        report.new_lines()
        assert_agrees_with_the_cpu(server, folder, flags, list(range(30, 30 + PROMPT_TOKENS)), 4)
    kernels = report.new_lines()
    assert_ran(server, forced, kernels)
    assert any(kernel["kernel"].startswith("matmul_fp8_cores") for kernel in kernels)


@pytest.mark.slow
def test_cublaslt_multiplies_fp4_on_sm_100_only_where_the_checkpoint_was_made_for_it(tmp_path):
    """The start holds it to the CPU, on inputs that are exact in FP4. A real model's are not: each is about 10% off."""
    folder, report = DATA / "tiny-llama3-modelopt-nvfp4", Log(tmp_path / "kernels")
    (case,) = [case for case in cases_of("llama3-modelopt-nvfp4") if len(case["prompt_ids"]) == PROMPT_TOKENS]
    with forcing(tmp_path, "100", folder, {"matmul_fp4": LIBRARY[0]}) as server:
        report.new_lines()
        assert_matches(case, server.complete(**tiny_request(case)), FP4)
    kernels = report.new_lines()
    assert_ran(server, {"matmul_fp4": LIBRARY[0]}, kernels)
    assert sum(kernel["kernel"] == "fp4_inputs" for kernel in kernels) == 4
    with forcing(tmp_path, "100", DATA / "tiny-llama3-mxfp4", {"matmul_fp4": LIBRARY[0]}) as server:
        report = Log(tmp_path / "kernels")
        report.new_lines()
        server.complete(**tiny_request(case))
    assert {"fp4_inputs", "matmul_fp4_tiled_32"} & {kernel["kernel"] for kernel in report.new_lines()} == {
        "matmul_fp4_tiled_32"
    }
