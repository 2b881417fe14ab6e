"""A reply has the same bits whatever else the server is doing."""

import pytest
from harness import COUNTING, DATA, SMOLLM2, TINY, answer, serving, together

STORY = "The lighthouse keeper counted the ships as they came round the cape, and wrote each one down. "
REQUESTS = [
    {"prompt": COUNTING},
    {"prompt": STORY * 14},
    {"prompt": STORY * 14 + "Then", "temperature": 1, "seed": 7, "top_p": 0.9, "n": 2},
    {"prompt": STORY, "temperature": 1.3, "seed": -3, "top_k": 40, "frequency_penalty": 0.5},
    {"prompt": STORY * 2, "echo": True, "repetition_penalty": 1.2},
]


def ask(server, fields):
    return server.complete(**fields, max_tokens=20, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module")
def solo():
    with serving(
        SMOLLM2, "--no-enable-prefix-caching", "--max-num-batched-tokens", 2048, "--max-num-seqs", 1
    ) as server:
        replies = [ask(server, fields) for fields in REQUESTS]
    assert all(reply["timings"]["cache_n"] == 0 for reply in replies)
    return [answer(reply) for reply in replies]


@pytest.mark.parametrize("flags", [[], ["--max-num-batched-tokens", 13, "--threads", 1]], ids=str)
def test_in_a_batch_with_a_cold_and_a_warm_cache(solo, flags):
    with serving(SMOLLM2, *flags) as server:
        cold, warm = (together(lambda fields: ask(server, fields), REQUESTS) for _ in range(2))
    assert [answer(reply) for reply in cold] == [answer(reply) for reply in warm] == solo
    assert warm[1]["timings"]["prompt_n"] <= 16 < warm[1]["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "command",
    [
        "llama3-fp8-block",
        "llama3-gptq-act-order",
        "qwen3-moe",
        "qwen3-moe -q int4",
        "mistral --kv-cache-dtype fp8",
        "gemma3 -q fp8",
    ],
)
def test_with_quantised_weights_experts_windows_and_an_fp8_cache(command):
    model, *flags = command.split()
    prompts = [[(index // 2 + position**2) % 256 for position in range(1 + 45 * index)] for index in range(5)]
    requests = [{"prompt": prompt, "echo": len(prompt) < 50} for prompt in prompts]
    with serving(DATA / f"tiny-{model}", *flags, "--no-enable-prefix-caching", "--max-num-seqs", 1) as server:
        alone = [answer(ask(server, fields)) for fields in requests]
    with serving(DATA / f"tiny-{model}", *flags, "--max-num-batched-tokens", 37, "--threads", 1) as server:
        for _cache in ["cold", "warm"]:
            assert together(lambda fields: answer(ask(server, fields)), requests) == alone


def test_across_preemption(server):
    def ask_long(target, index):
        fields = {"temperature": index % 2, "seed": index, "logprobs": 1, "ignore_eos": True}
        return target.complete([1000 + index] * 10, max_tokens=50, **fields)

    with serving(SMOLLM2, "--kv-cache-tokens", 128) as cramped:
        replies = together(lambda index: ask_long(cramped, index), range(4))
        assert cramped.metric("paceline_preemptions_total") == sum(r["timings"]["preemptions"] for r in replies) > 0
    assert [answer(reply) for reply in replies] == [answer(ask_long(server, index)) for index in range(4)]


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", "--no-enable-prefix-caching"])
def test_a_small_pool_refuses_what_cannot_fit_and_finishes_all_that_can(tiny, caching):
    prompts = [[index] * 100 for index in range(6)]
    fields = {"max_tokens": 300, "ignore_eos": True, "logprobs": 1}
    with serving(TINY, "--kv-cache-tokens", 512, caching) as cramped:
        for prompt_len, max_tokens in [(600, 1), (500, 100)]:
            status, text = cramped.request("/v1/completions", {"prompt": [1] * prompt_len, "max_tokens": max_tokens})
            assert status == 400 and str(prompt_len) in text and "512" in text
        assert cramped.complete([1] * 500, max_tokens=12, ignore_eos=True)["usage"]["total_tokens"] == 512
        reply = cramped.complete(prompts, **fields)
    assert reply["timings"]["preemptions"] > 0
    assert answer(reply) == [answer(tiny.complete(prompt, **fields))[0] for prompt in prompts]
