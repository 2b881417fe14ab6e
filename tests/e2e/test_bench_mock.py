"""`paceline bench` against servers whose timings and faults are known."""

import itertools
import json
import signal
import socket
import subprocess
import time
from statistics import median

import pytest
from harness import BINARY
from measuring import bench, warnings
from mock_server import TEMPLATE_TOKENS, mocking

ONE_RUN = "--concurrency 2 --requests 4 --input-len 20 --output-len 12"


def agrees(run, exchanges):
    """With the times at which the mock really wrote: within 3% or 2 ms."""
    writes = [exchange.writes for exchange in exchanges]
    ttft = median(exchange.writes[0][0] - exchange.arrived for exchange in exchanges)
    gap = median((b[0] - a[0]) / b[1] for each in writes for a, b in itertools.pairwise(each))
    rate = median(sum(tokens for _, tokens in each[1:]) / (each[-1][0] - each[0][0]) for each in writes)
    span = max(each[-1][0] for each in writes) - min(exchange.arrived for exchange in exchanges)
    return (
        run["ttft_ms"]["p50"] == pytest.approx(1000 * ttft, rel=0.03, abs=2)
        and run["itl_ms"]["p50"] == pytest.approx(1000 * gap, rel=0.03, abs=2)
        and run["user_tokens_per_second"]["p50"] == pytest.approx(rate, rel=0.03)
        and run["tokens_per_second"] == pytest.approx(12 * len(exchanges) / span, rel=0.03)
    )


@pytest.mark.parametrize(
    "quirks",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"empty_first_chunk": True, "newline": "\r\n"}, marks=pytest.mark.slow),
        {"empty_first_chunk": True, "tokens_per_chunk": 4, "routes": ("/v1/models", "/v1/chat/completions")},
    ],
)
def test_figures_are_those_of_the_server(quirks):
    # A busy machine can delay the client between a write and its read. A fault of arithmetic shows in every try.
    for _ in range(8):
        with mocking(ttft=0.15, gap=0.015, **quirks) as mock:
            result, _ = bench(mock.url, f"{ONE_RUN} --warmup 0")
        (run,) = result["runs"]
        assert (run["concurrency"], run["completed"], run["errors"], run["counted_by"]) == (2, 4, 0, "usage")
        assert [(each["input_tokens"], len(each["token_ms"])) for each in run["requests"]] == [(20, 12)] * 4
        assert result["warmup"]["requests"] >= len(mock.exchanges) - 4 > 0
        if agrees(run, mock.measured(12)):
            return
    pytest.fail(f"{run} is not {mock.measured(12)}")


def test_each_way_of_failing_midway_is_an_error():
    faults = {1: "error", 2: "cut", 3: "drop", 4: "hang"}
    with mocking(fault=faults.get) as mock:
        result, text = bench(mock.url, "--concurrency 6 --requests 6 --output-len 6 --warmup 0 --timeout 700ms")
    (run,) = result["runs"]
    assert (run["completed"], run["errors"], run["output_tokens"]) == (2, 4, 12)
    messages = " ".join(run["error_messages"])
    assert all(cause in messages for cause in ["it broke", "without a finish reason", "connection broke", "timed out"])
    assert "Error: 6 users: 1 × " in text


def test_nothing_completed_is_a_failure_that_shows_no_secret():
    with mocking(fault=lambda _: "error") as mock:
        url, extra = f"{mock.url}/v1/?key=query-secret", '{"auth": {"token": "body-secret"}, "top_k": 3}'
        result, text = bench(url, ONE_RUN, "--extra-body", extra, status=1, OPENAI_API_KEY="sk-secret")
    assert (result["runs"][0]["errors"], result["settings"]["extra_body"]["top_k"]) == (4, 3)
    assert {exchange.key for exchange in mock.exchanges} == {"Bearer sk-secret"}
    assert "no request completed: the stream ended in an error" in text
    assert "secret" not in text + json.dumps(result)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _, text = bench(f"http://me:url-secret@127.0.0.1:{closed.getsockname()[1]}", "", status=1)
    assert "cannot connect to http://127.0.0.1:" in text and "secret" not in text


def test_a_strict_server_gets_only_what_it_takes():
    refused = ("ignore_eos", "stream_options", "cache_salt", "max_tokens")
    with mocking(routes=("/v1/chat/completions",), refused_fields=refused) as mock, mocking(routes=()) as proxy:
        assert "name a model with --model" in bench(mock.url, ONE_RUN, status=1)[1]
        result, text = bench(mock.url, f"{ONE_RUN} --model hosted", http_proxy=proxy.url, no_proxy="")
    (run,) = result["runs"]
    assert (run["completed"], run["output_tokens"], run["counted_by"]) == (4, 48, "chunks")
    assert "estimated_tokens" in warnings(run) and "ignore_eos" in text


def test_prompts_repeat_only_with_their_seed_and_never_in_a_cache():
    def sent(flags):
        with mocking() as mock:
            bench(mock.url, f"--concurrency 1,1 --requests 3 --input-len 40 --output-len 12 --endpoint chat {flags}")
        return [(exchange.prompt, exchange.body["cache_salt"]) for exchange in mock.measured(12)]

    first, again, other = sent("--seed 7"), sent("--seed 7"), sent("")
    assert [prompt for prompt, _ in first] == [prompt for prompt, _ in again]
    assert not {salt for _, salt in first} & {salt for _, salt in again}
    assert len({tuple(prompt.split()[:4]) for prompt, _ in first + other}) == 12
    assert {len(prompt.split()) for prompt, _ in first} == {40 - TEMPLATE_TOKENS}


def test_a_trace_is_sent_on_time_and_timed_from_when_it_was_due(tmp_path):
    trace = tmp_path / "trace.csv"
    rows = (
        "Mein Export\r\n\r\nZeit;Timestamp;Input Tokens;Output Tokens\r\n;0,1;1.030;11\r\n;0;10;11\r\n;0,05;20;11\r\n"
    )
    trace.write_bytes(rows.encode("utf-16"))
    with mocking() as mock:
        result, _ = bench(mock.url, "--trace", trace)
    requests = result["runs"][0]["requests"]
    assert [(each["start_ms"], each["input_tokens"]) for each in requests] == [(0, 10), (50, 20), (100, 1030)]
    assert all(each["token_ms"][0] >= each["late_ms"] for each in requests)


@pytest.mark.parametrize("load", ["", "--concurrency 2", "--rate 50 --requests 6", "--scenario offline"])
def test_each_turn_of_a_data_set_is_sent_once_after_the_turns_before_it(tmp_path, load):
    recorded = [("gpt", "Welcome."), ("human", "Leeks?"), ("gpt", "In spring."), ("human", "Beans?"), ("gpt", "Later.")]
    rows = [
        {"conversations": [{"from": role, "value": text} for role, text in recorded]},
        {"conversations": []},
        {"question_id": 1, "turns": ["One.", "Two.", "Three."]},
        {"question_id": 2, "turns": ["Alone."]},
    ]
    (tmp_path / "set.json").write_text(json.dumps(rows, indent=1))
    with mocking() as mock:
        result, text = bench(mock.url, f"{load} --output-len 3 --warmup 0 --trace", tmp_path / "set.json")
    sent = sorted([message["content"] for message in exchange.body["messages"]] for exchange in mock.measured(3))
    reply = " tok" * 3
    assert sent == [
        ["Alone."],
        ["Leeks?"],
        ["Leeks?", "In spring.", "Beans?"],
        ["One."],
        ["One.", reply, "Two."],
        ["One.", reply, "Two.", reply, "Three."],
    ]
    assert result["runs"][0]["completed"] == 6 and "left out item 2: it has no user turn" in text


def test_ctrl_c_keeps_what_was_measured(tmp_path):
    files = {kind: tmp_path / f"result.{kind}" for kind in ["json", "csv", "html", "svg"]}
    with mocking(fault=lambda number: "hang" if number > 5 else None) as mock:
        flags = ["--concurrency", "1,2,4", "--requests", "4", "--output-len", "12", "--warmup", "0"]
        flags += [f"--{kind}={file}" for kind, file in files.items()]
        with subprocess.Popen([BINARY, "bench", "--url", mock.url, *flags], stdout=subprocess.DEVNULL) as process:
            while len(mock.measured(12)) < 7:
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
    result = json.loads(files["json"].read_text())
    assert [(run["completed"], run["interrupted"], run["errors"]) for run in result["runs"]] == [(4, 0, 0), (1, 2, 0)]
    assert result["interrupted"] and all(file.stat().st_size for file in files.values())


def test_mistakes_are_named_before_anything_is_sent(tmp_path):
    (tmp_path / "trace.csv").write_text("time,input,output\n0,5,5\n")
    mistakes = {
        f"--html {tmp_path}/missing/report.html": "missing/report.html (--html)",
        f"--trace {tmp_path}/trace.csv --csv {tmp_path}/trace.csv": "would overwrite",
        "--preset 1024/8192": "needs a context of 9216 tokens, and the model's is 4096",
        "--extra-body [1]": "must be a JSON object",
    }
    with mocking() as mock:
        for flags, message in mistakes.items():
            assert message in bench(mock.url, flags, status=1)[1]
    assert not mock.exchanges


def test_wrong_answers_are_marked(tmp_path):
    with mocking(word=" right") as good, mocking(word=" wrong") as bad:
        (tmp_path / "base.json").write_text(json.dumps(bench(good.url, f"{ONE_RUN} --quality")[0]))
        result, _ = bench(good.url, ONE_RUN, "--baseline", tmp_path / "base.json")
        assert not result["quality"]["comparison"]["broken"]
        result, text = bench(bad.url, ONE_RUN, "--baseline", good.url, "--api-key", "only-for-bad")
    assert result["quality"]["comparison"]["broken"] and "BROKEN" in text
    assert not any("only-for-bad" in exchange.key for exchange in good.exchanges)


@pytest.mark.slow
def test_a_search_stops_below_the_servers_capacity():
    with mocking(ttft=0.05, slots=1) as mock:
        result, _ = bench(mock.url, "--search --ttft-target 500ms --output-len 3 --duration 2s")
    (search,) = result["searches"]
    assert search["rate"] < search["missed_rate"] <= 1.1 * search["rate"] < 30
