"""An FP8 cache with the scales that a checkpoint has for its keys and values."""

import numpy as np
import pytest
from harness import SIMULATED, TINY, refusal, scores, serving
from reference import distance
from simulator import FP8, assert_agrees_with_the_cpu
from tensor_files import numbers, read, tensor, write

FP8_CACHE = ["--kv-cache-dtype", "fp8"]
# For each layer, the factors of its keys and values. They lie far outside E4M3's range, and round nothing.
APART, ALIKE = [(2.0**12, 2.0**-14), (2.0**-13, 2.0**11)], [(2.0**12, 2.0**12), (2.0**-13, 2.0**-13)]


def stretched(folder, factors, names=(), store=tensor):
    """The tiny Llama with keys and values of other sizes, which the queries and the output projection undo."""
    named = read(TINY)
    for layer, (key, value) in enumerate(factors):
        attention = f"model.layers.{layer}.self_attn"
        for part, factor in [("q", 1 / key), ("k", key), ("v", value), ("o", 1 / value)]:
            weight = f"{attention}.{part}_proj.weight"
            named[weight] = tensor(numbers(named[weight]) * factor, "BF16")
        named |= {f"{attention}.{name}": store(scale) for name, scale in zip(names, (key, value), strict=False)}
    return write(folder, named)


@pytest.fixture(scope="module")
def unstretched():
    with serving(TINY, *FP8_CACHE) as server:
        assert "the FP8 cache is unscaled" in server.start_log
        return scores(server)


@pytest.mark.parametrize(
    ("factors", "names", "store"),
    [
        (APART, ["k_scale", "v_scale"], lambda scale: tensor([scale], "BF16")),
        (APART, ["k_scale", "v_scale"], lambda scale: tensor([[[scale / 4]], [[scale]]])),
        (APART, ["attn.k_scale", "attn.v_scale"], tensor),
        (APART, ["k_proj.k_scale", "v_proj.v_scale"], tensor),
        (APART, ["k_proj.output_scale", "v_proj.output_scale"], tensor),
        (ALIKE, ["kv_scale"], tensor),
    ],
    ids=["compressed-tensors", "for each head", "vllm", "modelopt", "outputs", "one for both"],
)
def test_scales_bring_keys_and_values_back_into_range(tmp_path, unstretched, factors, names, store):
    with serving(stretched(tmp_path, factors, names, store), *FP8_CACHE) as server:
        assert "scales in 2 of 2 layers" in server.start_log
        assert scores(server) == unstretched


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize(
    ("architecture", "attention"),
    [("90", "flash"), *[pytest.param(*pair, marks=pytest.mark.slow) for pair in [("80", "flash"), ("89", "plain")]]],
)
def test_a_gpu_uses_the_scales_too(tmp_path, unstretched, architecture, attention):
    folder = stretched(tmp_path, APART, ["k_scale", "v_scale"])
    flags = ["--max-num-batched-tokens", 8, "--no-autotune", "--backend", f"attention={attention}"]
    with serving(folder, *FP8_CACHE, *flags, binary=SIMULATED, GPU_SIM_ARCH=architecture) as server:
        assert "scales in 2 of 2 layers" in server.start_log
        assert distance(scores(server), unstretched) < FP8[1]
        # In decoding, the attention kernel writes the cache itself.
        assert_agrees_with_the_cpu(server, folder, FP8_CACHE, [5], 12)


def test_without_its_scales_that_model_is_ruined(tmp_path, unstretched):
    with serving(stretched(tmp_path, APART), *FP8_CACHE) as server:
        assert distance(scores(server), unstretched) > 0.5


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_a_useless_scale_stops_only_an_fp8_cache(tmp_path, tiny, scale):
    name = "model.layers.1.self_attn.v_scale"
    folder = write(tmp_path, read(TINY) | {name: tensor(scale)})
    assert name in refusal(folder, *FP8_CACHE)
    with serving(folder) as server:
        assert scores(server) == scores(tiny)
