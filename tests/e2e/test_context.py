"""KV blocks over HTTP: sliding windows, context that survives a pause, and offload to host memory."""

import random

import pytest
from harness import DATA, SIMULATED, TINY, answer, serving, together
from reference import TINY_DISTANCE, distance

MISTRAL, GEMMA = DATA / "tiny-mistral", DATA / "tiny-gemma3"
POOL = 1024
EXACT = {"max_tokens": 20, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}


def tokens(seed, count):
    return random.Random(seed).choices(range(10, 250), k=count)


def turn_pool_over(server, seed, pool=POOL, system=()):
    for index in range(2 * pool // 128):
        server.complete([*system, *tokens(f"{seed} {index}", 128)], max_tokens=1)


@pytest.mark.parametrize(
    ("model", "pool", "longest"), [(MISTRAL, 64, 1024), (GEMMA, 400, 768)], ids=["mistral", "gemma"]
)
def test_windows_let_a_context_be_longer_than_the_pool(model, pool, longest):
    prompts = [tokens(0, 700), tokens(0, 700) + tokens(1, 30), tokens(2, 300)]
    with serving(model, "--no-enable-prefix-caching") as roomy:
        expected = [answer(roomy.complete(prompt, **EXACT)) for prompt in prompts]
    with serving(model, "--kv-cache-tokens", pool) as server:
        assert server.json("/v1/models")["data"][0]["max_model_len"] == longest
        assert together(lambda prompt: answer(server.complete(prompt, **EXACT)), prompts) == expected
        first = server.complete(tokens(3, 600), **EXACT)
        again = server.complete(tokens(3, 600) + first["choices"][0]["token_ids"], **EXACT)
        assert again["timings"]["cache_n"] == 608
        assert server.metric("paceline_kv_cache_usage_ratio") == 0


@pytest.mark.parametrize(
    ("model", "flags", "kept"),
    [
        (TINY, [], True),
        (GEMMA, [], True),
        (TINY, ["--keep-context", "off"], False),
        (TINY, ["--keep-context", "1ms"], False),
    ],
    ids=["llama", "gemma", "off", "expired"],
)
def test_returning_agents_reuse_their_context_after_the_pool_has_turned_over_twice(model, flags, kept):
    system = tokens("system", 48)
    contexts = [system + tokens(agent, 200) for agent in range(2)]

    def turn(context):
        earlier = len(context)
        context += tokens(earlier, 30)
        reply = server.complete(context, **EXACT)
        context += reply["choices"][0]["token_ids"]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] / earlier

    with serving(model, "--kv-cache-tokens", POOL, *flags) as server:
        for context in contexts * 2:
            turn(context)
        for pause in range(2):
            turn_pool_over(server, pause, system=system)
            shares = [turn(context) for context in contexts]
            assert min(shares) >= 0.9 if kept else max(shares) < 0.2


def restore(server, length, pool):
    """Returns the replies to one prompt, cold and then from host memory."""
    cold = server.complete(tokens(0, length), **EXACT)
    turn_pool_over(server, 1, pool)
    warm = server.complete(tokens(0, length), **EXACT)
    assert (cold["timings"]["cache_n"], warm["timings"]["cache_n"]) == (0, (length - 1) // 16 * 16)
    assert server.metric("paceline_kv_offload_restored_blocks_total") >= (length - 1) // 16
    return cold, warm


@pytest.mark.parametrize("model", [TINY, GEMMA], ids=["llama", "gemma"])
def test_restored_blocks_count_as_cached_and_give_the_same_reply(model):
    with serving(model, "--kv-cache-tokens", POOL, "--kv-offload-gb", 0.01) as server:
        cold, warm = restore(server, 600, POOL)
        assert answer(warm) == answer(cold)
        offload = server.json("/stats")["kv_offload"]
        assert offload["tokens"] > 3 * POOL and 0 < offload["usage_ratio"] < 1
        for name in ("saved_blocks", "restored_blocks"):
            assert offload[name] == server.metric(f"paceline_kv_offload_{name}_total") > 0
        assert offload["usage_ratio"] == server.metric("paceline_kv_offload_usage_ratio")


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize("model", [TINY, GEMMA], ids=["llama", "gemma"])
def test_offload_on_the_simulator(model):
    flags = ["--kv-cache-tokens", 256, "--kv-offload-gb", 0.01, "--max-num-seqs", 4, "--max-num-batched-tokens", 64]
    with serving(model, *flags, binary=SIMULATED) as server:
        cold, warm = (reply["choices"][0] for reply in restore(server, 150, 256))
    # A GPU's sums depend on how a prompt is cut, so only the bits may differ.
    assert warm["token_ids"] == cold["token_ids"]
    assert distance(warm["logprobs"]["token_logprobs"], cold["logprobs"]["token_logprobs"]) < TINY_DISTANCE
