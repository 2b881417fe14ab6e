"""`paceline bench` against Paceline."""

import json

import pytest
from harness import SMOLLM2, TINY, serving
from measuring import bench

ONE_REQUEST = "--concurrency 1 --requests 1 --input-len 8 --output-len 2"


@pytest.mark.parametrize("flags", ["", f"--tokenizer {TINY}"])
def test_lengths_are_exact_and_the_result_is_stamped(tiny, flags):
    result, _ = bench(tiny.url, f"--concurrency 3 --requests 6 --input-len 150 --output-len 9 --gpus 2 {flags}")
    (run,) = result["runs"]
    assert [(each["input_tokens"], len(each["token_ms"])) for each in run["requests"]] == [(150, 9)] * 6
    assert run["counted_by"] == "continuous_usage" and run["queue_depth"]["count"] > 0
    assert run["tokens_per_second_per_gpu"] == run["tokens_per_second"] / 2
    assert run["cached_tokens"] == 0
    assert result["model"] == "m" and all(result[key] for key in ["date", "precision", "hardware", "scheduler"])


def test_conversations_share_their_past_and_a_request_log_replays(tmp_path):
    def lengths(result):
        requests = result["runs"][0]["requests"]
        return [(each["input_tokens"], each["output_tokens"]) for each in requests]

    log = tmp_path / "requests.jsonl"
    with serving(TINY, "--request-log", log) as server:
        flags = "--concurrency 1 --requests 3 --turns 3 --pause 10ms --input-len 60 --output-len 10"
        first, _ = bench(server.url, flags)
        assert lengths(first) == [(60, 10), (130, 10), (200, 10)]
        assert first["runs"][0]["requests"][2]["cached_tokens"] >= 96
        (tmp_path / "copy.jsonl").write_text(log.read_text())
        again, _ = bench(server.url, "--speed 4 --trace", tmp_path / "copy.jsonl")
    assert (130, 10) in lengths(again) and again["runs"][0]["errors"] == 0


@pytest.mark.slow
def test_with_no_flags_the_sweep_fits_a_short_context():
    with serving(TINY, "--max-model-len", 64) as server:
        result, _ = bench(server.url, "")
    assert [run["concurrency"] for run in result["runs"]][:3] == [1, 2, 4]
    assert not any(run["errors"] for run in result["runs"])


@pytest.mark.slow
def test_a_chat_template_counts_towards_the_length(server):
    result, _ = bench(server.url, "--endpoint chat --concurrency 2 --requests 4 --input-len 100 --output-len 2")
    assert [each["input_tokens"] for each in result["runs"][0]["requests"]] == [100] * 4


@pytest.mark.slow
def test_int4_passes_the_quality_check_and_random_weights_fail_it(server, tmp_path):
    (tmp_path / "base.json").write_text(json.dumps(bench(server.url, f"{ONE_REQUEST} --quality")[0]))
    for flags, broken in [("--quantization int4", False), ("--load-format dummy", True)]:
        with serving(SMOLLM2, *flags.split()) as other:
            result, _ = bench(other.url, ONE_REQUEST, "--baseline", tmp_path / "base.json")
        assert result["quality"]["comparison"]["broken"] == broken, result["quality"]
