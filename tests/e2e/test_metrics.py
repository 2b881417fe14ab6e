import time
from itertools import pairwise

import pytest
from harness import RIVERS, TINY, serving
from prometheus_client.utils import floatToGoString
from vllm_facts import vllm_rows

HISTOGRAMS = {
    "paceline_ttft_seconds": "vllm:time_to_first_token_seconds",
    "paceline_queue_seconds": "vllm:request_queue_time_seconds",
    "paceline_prefill_seconds": "vllm:request_prefill_time_seconds",
    "paceline_inter_token_seconds": "vllm:inter_token_latency_seconds",
    "paceline_request_seconds": "vllm:e2e_request_latency_seconds",
    "paceline_step_tokens": "vllm:iteration_tokens_total",
}
PLAIN = {
    "paceline_requests_running": "vllm:num_requests_running",
    "paceline_requests_waiting": "vllm:num_requests_waiting",
    "paceline_kv_cache_usage_ratio": "vllm:kv_cache_usage_perc",
    "paceline_prompt_tokens_total": "vllm:prompt_tokens_total",
    "paceline_cached_prompt_tokens_total": "vllm:prefix_cache_hits_total",
    "paceline_output_tokens_total": "vllm:generation_tokens_total",
    "paceline_preemptions_total": "vllm:num_preemptions_total",
}


def test_the_first_scrape_has_every_series_and_later_ones_agree_with_the_replies():
    with serving(TINY) as server:
        first = {(sample.name, *sample.labels.items()) for sample in server.samples()}
        assert server.request("/metrics", method="HEAD") == (200, "")
        timings = [server.complete([9] * 200, max_tokens=count, ignore_eos=True)["timings"] for count in (5, 8)]
        assert server.request("/v1/completions", b"{")[0] == 400
        assert {(sample.name, *sample.labels.items()) for sample in server.samples()} == first

        outcomes = {s.labels["outcome"]: s.value for s in server.samples() if s.name == "paceline_requests_total"}
        assert outcomes == {"stop": 0, "length": 2, "tool_calls": 0, "cancelled": 0, "rejected": 1, "error": 0}
        assert [server.metric(name) for name in PLAIN] == [0, 0, 0, 400, 192, 13, 0]
        assert [server.metric(name + "_count") for name in HISTOGRAMS] == [2, 2, 2, 11, 2, 14]
        for name, key in zip(HISTOGRAMS, ["ttft_ms", "queue_ms", "prompt_ms", "predicted_ms"], strict=False):
            assert server.metric(name + "_sum") * 1000 == pytest.approx(sum(timing[key] for timing in timings))
        assert server.metric("paceline_busy_seconds_total") == pytest.approx(server.metric("paceline_step_seconds_sum"))
        assert server.metric("paceline_user_tokens_per_second_sum") == pytest.approx(
            sum(timing["predicted_per_second"] for timing in timings), rel=1e-3
        )

        for own, vllm in [*PLAIN.items(), *((own + "_sum", vllm + "_sum") for own, vllm in HISTOGRAMS.items())]:
            assert server.metric(vllm, model_name="m", engine="0") == pytest.approx(server.metric(own))
        assert server.metric("vllm:request_success_total", finished_reason="length") == 2
        assert server.metric("vllm:cache_config_info", block_size="16") == 1
        assert server.metric("paceline_info", model="m", device="cpu", dtype="bfloat16", quantization="none") == 1


def test_no_token_reaches_the_client_before_the_time_that_the_server_gives_it(server):
    extra = {"token_timings": True, "ignore_eos": True}
    sent = time.perf_counter()
    stream = server.client.chat.completions.create(
        model="m", messages=RIVERS, max_tokens=10, stream=True, extra_body=extra
    )
    seen = [((time.perf_counter() - sent) * 1000, chunk) for chunk in stream]
    timings = seen[-1][1].timings
    times = [token["ms"] for token in timings["tokens"]]
    assert times[0] == timings["ttft_ms"] and {token["batch"] for token in timings["tokens"]} == {1}
    assert timings["itl_max_ms"] == pytest.approx(max(later - earlier for earlier, later in pairwise(times)))
    assert all(reported <= observed for reported, (observed, _) in zip(times, seen, strict=True))


def test_every_series_that_vllms_dashboards_query_has_data(tiny):
    tiny.complete([9] * 40, max_tokens=3, ignore_eos=True)
    samples = [sample for sample in tiny.samples() if sample.labels.get("model_name") == "m"]
    idle = {"vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"}
    found = {sample.name for sample in samples if sample.value > 0 or sample.name in idle}
    assert {name for (name,) in vllm_rows("dashboard-series.txt")} - found == set()


def test_vllms_histograms_have_its_bounds_as_it_spells_them_and_ours_too(tiny):
    samples = tiny.samples()

    def bounds(name):
        return [sample.labels["le"] for sample in samples if sample.name == f"{name}_bucket"]

    for name, *theirs in vllm_rows("buckets.txt"):
        assert set(map(floatToGoString, theirs)) <= set(bounds(name)), name
        numbers = list(map(float, bounds(name)))
        assert numbers == sorted(set(numbers)), name
        if name.endswith("_seconds") or "tokens" in name:
            own = "paceline_ttft_seconds" if name.endswith("_seconds") else "paceline_step_tokens"
            assert set(map(float, bounds(own))) <= set(numbers), name


def test_vllms_series_of_a_request_hold_its_figures(tiny):
    def added(name, **labels):
        pair = [
            sum(s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
            for samples in (before, after)
        ]
        return pair[1] - pair[0]

    prompt = [11, 12, 13] * 14
    tiny.complete(prompt, max_tokens=1)
    before = tiny.samples()
    tiny.complete(prompt, max_tokens=7, n=3, temperature=1, ignore_eos=True)
    after = tiny.samples()
    assert added("request_params_n_sum") == 3
    assert added("request_params_max_tokens_sum") == added("request_max_num_generation_tokens_sum") == 7
    assert added("request_generation_tokens_sum") == 21
    assert added("prompt_tokens_cached_total") == added("prompt_tokens_by_source_total", source="local_cache_hit") == 32
    assert added("request_prefill_kv_computed_tokens_sum") == 10
    assert added("prompt_tokens_by_source_total", source="local_compute") == 10
