"""`/stats` on the real binary: its figures against the replies, and each diagnosis under a load that causes it."""

import contextlib
import http.client
import json
import math
import time

import pytest
from harness import TINY, serving, together, variant

CONTEXT = 200_000
# Only a test that fails waits this long.
PATIENCE = 30


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """The tiny model with a context so long that a request lasts until its client leaves."""
    return variant(TINY, tmp_path_factory.mktemp("roomy"), config={"max_position_embeddings": CONTEXT})


@contextlib.contextmanager
def holding(server, prompts, max_tokens):
    with contextlib.ExitStack() as links:
        for token, length in enumerate(prompts):
            link = http.client.HTTPConnection(server.url.removeprefix("http://"))
            links.callback(link.close)
            body = {"prompt": [token] * length, "max_tokens": max_tokens, "ignore_eos": True}
            link.request("POST", "/v1/completions", json.dumps(body))
        yield


def await_diagnosis(server, cause, advice="", having=lambda stats: True):
    deadline = time.monotonic() + PATIENCE
    while True:
        stats = server.json("/stats?window=1s")
        if stats["diagnosis"]["cause"] == cause and advice in stats["diagnosis"]["advice"] and having(stats):
            return stats
        assert time.monotonic() < deadline, stats["diagnosis"]
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("cause", "advice", "flags", "prompts", "max_tokens"),
    [
        ("healthy", "each user gets", [], [8], 100_000),
        ("queueing", "4 requests behind 2 running", ["--max-num-seqs", 2], [8] * 6, 100_000),
        ("long_prompts", "190000 tokens", [], [190_000], 1),
        ("kv_cache_full", "of 65536 tokens", ["--kv-cache-tokens", 65536], [40_000] * 2, 20_000),
        ("batch_too_large", "one user alone", ["--tps-target", 1_000_000], [8], 100_000),
    ],
)
def test_a_diagnosis_appears_during_its_load_and_clears_afterwards(roomy, cause, advice, flags, prompts, max_tokens):
    with serving(roomy, "--hourly-cost", 2, *flags) as server:
        assert "costs $2.00 an hour" in await_diagnosis(server, "idle")["diagnosis"]["advice"]
        with holding(server, prompts, max_tokens):
            stats = await_diagnosis(server, cause, advice)
            assert stats["running"] > 0 and stats["requests"]["ended"] == 0
        await_diagnosis(server, "idle")


@pytest.mark.parametrize("on_overload", ["queue", "reject"])
def test_requests_that_the_per_user_target_keeps_out_are_not_blamed_on_the_queue(roomy, on_overload):
    flags = ["--tps-target", 1_000_000, "--on-overload", on_overload]
    with serving(roomy, *flags) as server, holding(server, [8] * 60, 100_000):
        await_diagnosis(
            server,
            "batch_too_large",
            having=lambda stats: stats["oldest_wait_ms"] > 300 or stats["requests"]["refused"],
        )


def test_the_figures_agree_with_the_replies_and_the_metrics():
    with serving(TINY, "--hourly-cost", 3.6, "--ttft-target", "100s", "--max-num-seqs", 4) as server:
        assert server.metric("paceline_requests_on_target_total") == 0
        assert server.metric("paceline_ttft_target_seconds") == 100
        replies = together(lambda n: server.complete([9] * 99 + [n], max_tokens=20 + n, ignore_eos=True), range(20))
        timings = [reply["timings"] for reply in replies]
        cost_before = server.metric("paceline_cost_dollars_total")
        stats = server.json("/stats?window=15m")
        assert cost_before < stats["uptime_s"] / 1000 < server.metric("paceline_cost_dollars_total")
        assert server.metric("paceline_requests_on_target_total") == stats["requests"]["on_target"] == 20
        assert (
            server.metric("paceline_step_prediction_error_ratio_count") == stats["step_prediction_error"]["count"] > 0
        )

    for field, key in [("ttft_ms", "ttft_ms"), ("user_tokens_per_second", "predicted_per_second")]:
        ranked = sorted(timing[key] for timing in timings)
        for percent in (50, 95, 99):
            assert stats[field][f"p{percent}"] == pytest.approx(ranked[math.ceil(percent / 5) - 1], rel=0.02)
    total = {key: sum(timing[key] for timing in timings) for key in ("prompt_n", "cache_n", "predicted_n", "cost_usd")}
    assert stats["tokens_per_second"] * stats["window_s"] == pytest.approx(total["predicted_n"])
    assert stats["kv_cache"]["prefix_hit_ratio"] == total["cache_n"] / 2000 > 0
    assert {request["id"] for request in stats["recent_requests"]} == {reply["id"] for reply in replies}

    parts, prices = stats["spend"]["parts"], stats["spend"]["per_million_tokens"]
    assert sum(parts.values()) == pytest.approx(stats["window_s"] / 1000)
    assert parts["input"] + parts["cached"] + parts["output"] == pytest.approx(total["cost_usd"], rel=0.01)
    for part, key in [("input", "prompt_n"), ("cached", "cache_n"), ("output", "predicted_n")]:
        assert prices[part] * total[key] / 1e6 == pytest.approx(parts[part], rel=0.01)
