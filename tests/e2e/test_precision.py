"""`--quantization` and `--kv-cache-dtype`, and what the weights and the pool then take."""

import re

import client
import pytest
from harness import DATA, ROOT, SMOLLM2, TINY, refusal, scores, serving, variant
from quality import perplexity
from reference import distance
from tensor_files import random_llama, write

ALICE, WINDOWS = (ROOT / "bench" / "alice.txt").read_text(), 3
# What llama-perplexity gives there for SmolLM2-135M-Instruct in Q4_0 (llama-cpp-python 0.3.38).
Q4_0_PERPLEXITY = 21.35


def pool_tokens(server):
    return int(re.search(r"a KV pool of (\d+)", server.start_log)[1])


@pytest.mark.slow
def test_smollm2_loses_under_2_percent_in_fp8_and_less_than_q4_0_in_int4(server):
    def measure(server):
        return perplexity(client.Server(server.address[1], server.process.pid, 0), ALICE, WINDOWS)

    exact, in_16_bits = measure(server), 2 * 134_479_872
    for width, share, most in [("fp8", 0.58, 1.02 * exact), ("int4", 0.38, Q4_0_PERPLEXITY)]:
        with serving(SMOLLM2, "--quantization", width) as converted:
            assert converted.weight_bytes() < share * in_16_bits
            assert exact < measure(converted) < most


@pytest.mark.parametrize("model", ["qwen2", "qwen3-moe", "gemma3"])
def test_converted_weights_are_smaller_and_near_the_original(model):
    found = {}
    for width in ["none", "fp8", "int4"]:
        with serving(DATA / f"tiny-{model}", "-q", width) as server:
            assert server.metric("paceline_info", quantization=width) == 1
            found[width] = server.weight_bytes(), scores(server)
    (whole, exact), (fp8_bytes, fp8), (int4_bytes, int4) = found.values()
    assert int4_bytes < fp8_bytes < whole
    # Against a stranger's scores, such as these in reverse, the distance is above 1.
    assert 0 < distance(fp8, exact) < distance(int4, exact) < distance(exact[::-1], exact) / 3


def test_a_width_that_32_does_not_divide_stays_in_floats_with_one_warning(tmp_path):
    named, config = random_llama(layers=2, hidden=64, inner=72)
    with serving(write(tmp_path, named, **config), "-q", "int4") as server:
        (warning,) = [line for line in server.start_log.splitlines() if "multiple of 32" in line]
        assert "2 matrices" in warning and "layers.0.mlp.down_proj" in warning
        assert all(score < 0 for score in scores(server))


@pytest.mark.parametrize(
    ("model", "accepted", "refused"),
    [
        ("llama3", "None", ["awq", "compressed-tensors", "bitsandbytes"]),
        ("llama3-awq", "awq_marlin", ["gptq", "fp8", "none"]),
        ("llama3-gptq", "gptq_marlin", ["awq"]),
        ("llama3-int4", "compressed-tensors", ["fp8"]),
        ("llama3-fp8-block", "fp8", ["int4"]),
    ],
)
def test_the_flag_must_describe_a_quantised_checkpoint(model, accepted, refused):
    with serving(DATA / f"tiny-{model}", "--quantization", accepted) as server:
        assert len(scores(server)) > 0
    for value in refused:
        message = refusal(DATA / f"tiny-{model}", "--quantization", value)
        assert "--quantization" in message and value in message


def test_an_fp8_cache_doubles_the_default_pool_and_stays_near(tiny):
    with serving(TINY, "--kv-cache-dtype", "fp8_e4m3") as server:
        assert 0 < distance(scores(server), scores(tiny)) < 0.15
        # Half of the free memory is the limit on a small machine, and that changes from moment to moment.
        assert pool_tokens(server) == pytest.approx(2 * pool_tokens(tiny), rel=0.25)
    assert "fp8_e5m2" in refusal(TINY, "--kv-cache-dtype", "fp8_e5m2")


def test_the_pool_holds_the_tokens_that_were_asked_for_with_several_groups_of_layers():
    with serving(DATA / "tiny-gemma3", "--kv-cache-tokens", 640) as server:
        assert pool_tokens(server) == 640


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("gemma3", ["-q", "int4"]),
        ("qwen3-moe", ["-q", "fp8"]),
        ("qwen2", []),
        ("llama3-fp8-block", []),
        ("llama3-gptq", []),
    ],
)
def test_random_weights_take_the_memory_of_real_ones(tmp_path, model, flags):
    source = DATA / f"tiny-{model}"
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    with serving(tmp_path, "--load-format", "dummy", *flags) as dummy, serving(source, *flags) as real:
        assert dummy.weight_bytes() == pytest.approx(real.weight_bytes(), rel=0.05)
        assert all(score < 0 for score in scores(dummy))


def test_a_model_that_cannot_fit_is_refused_by_its_quantised_size(tmp_path):
    sizes = {"hidden_size": 2**17, "intermediate_size": 2**19, "num_hidden_layers": 100}
    folder = variant(TINY, tmp_path, config=sizes)
    messages = [refusal(folder, "--load-format", "dummy", "-q", width) for width in ["none", "fp8", "int4"]]
    whole, fp8, int4 = (float(re.search(r"weights take ([\d.]+) GB", message)[1]) for message in messages)
    assert (fp8 / whole, int4 / whole) == pytest.approx((0.5, 0.29), abs=0.01)
