"""What one client does costs no other client, and stays within stated limits."""

import contextlib
import json
import re
import signal
import socket
from pathlib import Path

import pytest
from harness import BINARY, TINY, eventually, serving

QUICK = {"prompt": [1], "max_tokens": 1}
COMPLETIONS = "/v1/completions"


def peak_megabytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000


def send(server, path, body):
    """Return a connection on which a request is under way."""
    data = json.dumps(body).encode()
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(server.address)
    link.sendall(f"POST {path} HTTP/1.1\r\nHost: m\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return link


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """The tiny model with a long context, a request log, and memory that no other test has touched."""
    log = tmp_path_factory.mktemp("roomy") / "requests"
    flags = ["--hf-overrides", '{"max_position_embeddings": 32768}', "--max-num-batched-tokens", 256]
    with serving(TINY, *flags, "--request-log", log, "--threads", 1) as server:
        server.request_log = log
        yield server


def test_a_small_request_passes_large_ones_whose_work_ends_when_they_leave(server):
    def prepared():
        return server.metric("paceline_preparing_seconds_count")

    large = {"prompt": " ".join(f"word{number}" for number in range(120_000)) + " " * 900_000 + "a " * 100_000}
    before = prepared()
    with contextlib.ExitStack() as links:
        for _ in range(16):
            links.enter_context(send(server, "/tokenize", large))
        assert server.complete([1], max_tokens=1)["timings"]["wait_ms"]["preparing"] > 0
        assert server.metric("paceline_requests_preparing") > 0
    eventually(lambda: prepared() == before + 17)
    assert server.metric("paceline_requests_preparing") == 0


@pytest.mark.parametrize("text", ["a" * 15_000_000, " " * 15_000_000, "a b" * 5_000_000], ids=["a", "spaces", "words"])
def test_a_text_that_cannot_fit_is_refused_in_little_memory(roomy, text):
    before = peak_megabytes(roomy)
    for path in [COMPLETIONS, "/tokenize"]:
        status, answer = roomy.request(path, {"prompt": text})
        assert (status, json.loads(answer)["error"]["code"]) == (400, "context_length_exceeded")
    assert peak_megabytes(roomy) < before + 200


def test_a_prompts_scores_are_held_once_and_too_large_a_reply_is_refused(roomy):
    scored = {"echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    status, answer = roomy.request(COMPLETIONS, {"prompt": "a" * 20_000, **scored})
    assert (status, json.loads(answer)["error"]["code"]) == (400, "reply_too_large")
    before = peak_megabytes(roomy)
    choices = roomy.complete([5] * 100, **scored)["choices"]
    assert len(choices) == 128 and len(choices[0]["logprobs"]["tokens"]) == 101
    assert all(choice["logprobs"] == choices[0]["logprobs"] for choice in choices)
    assert peak_megabytes(roomy) < before + 100


@pytest.mark.parametrize("shared", [False, True])
def test_keys_share_prefixes_only_if_the_operator_says_so(shared):
    def reused(key):
        reply = server.exchange("POST", COMPLETIONS, {"prompt": [7] * 65, "max_tokens": 1}, x_api_key=key)
        return json.loads(reply.text)["timings"]["cache_n"]

    with serving(TINY, *["--share-prefix-cache"] * shared, "--api-key", "a", "b") as server:
        assert [reused(key) for key in "aabb"] == [0, 64, 64 * shared, 64]


def test_a_stream_that_is_not_read_is_paused_visibly_and_holds_no_slot(roomy):
    endless = {"prompt": [1], "max_tokens": 30_000, "ignore_eos": True, "logprobs": 20, "n": 32, "stream": True}
    with send(roomy, COMPLETIONS, endless):
        eventually(lambda: roomy.metric("paceline_requests_paused") == 1)
        eventually(lambda: roomy.metric("paceline_requests_running") == 0)
        assert 1 << 20 < roomy.metric("paceline_unsent_bytes") < 2 << 20
        assert roomy.request(COMPLETIONS, QUICK)[0] == 200
    eventually(lambda: roomy.metric("paceline_unsent_bytes") == roomy.metric("paceline_requests_paused") == 0)


def test_a_prompt_that_is_cancelled_counts_alike_in_the_log_and_the_metrics(tmp_path):
    log = tmp_path / "requests"
    flags = ["--hf-overrides", '{"max_position_embeddings": 131072}', "--max-num-batched-tokens", 16]
    with serving(TINY, *flags, "--request-log", log) as server:
        with send(server, COMPLETIONS, {"prompt": [3] * 100_000, "max_tokens": 1}):
            eventually(lambda: server.metric("paceline_step_seconds_count") > 1)
        line = json.loads(eventually(lambda: re.match(".*\n", log.read_text()))[0])
        assert line["unread_tokens"] > 0 and line["prompt_tokens"] + line["unread_tokens"] == 100_000
        assert server.metric("paceline_prompt_tokens_total") == line["prompt_tokens"] > 0


def test_sighup_reopens_the_request_log_and_ends_no_request(roomy):
    rotated = roomy.request_log.rename(roomy.request_log.with_suffix(".1"))
    stream = roomy.client.completions.create(
        model="m", prompt=[1], max_tokens=500, stream=True, extra_body={"ignore_eos": True}
    )
    roomy.process.send_signal(signal.SIGHUP)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    eventually(roomy.request_log.exists)
    later = roomy.complete([1], max_tokens=1)["id"]
    eventually(lambda: later in roomy.request_log.read_text())
    assert later not in rotated.read_text()


def test_headers_may_be_exactly_as_large_as_the_manual_says(tiny):
    def status(size):
        head = b"GET /health HTTP/1.1\r\nConnection: close\r\nCookie: "
        with socket.create_connection(tiny.address, timeout=30) as link:
            link.sendall(head.ljust(size - 4, b"x") + b"\r\n\r\n")
            return int(link.makefile("rb").readline().split()[1])

    assert [status(64 << 10), status((64 << 10) + 1)] == [200, 431]


def test_health_is_answered_ahead_of_silent_connections_when_files_are_few(tmp_path):
    limited = tmp_path / "limited"
    limited.write_text(f'#!/bin/sh\nulimit -n 128\nexec "{BINARY}" "$@"\n')
    limited.chmod(0o755)
    with serving(TINY, binary=limited) as server, contextlib.ExitStack() as links:
        silent = [links.enter_context(socket.create_connection(server.address)) for _ in range(400)]
        assert server.request("/health")[0] == 200
        # It was turned out for a newer connection, and did not wait for its time to run out.
        assert b"--max-connections" in silent[200].recv(999)
