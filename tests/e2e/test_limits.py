"""Clients that are slow or many, and templates that do too much."""

import contextlib
import http.client
import json
import socket
import time

import pytest
from harness import RIVERS, TINY, eventually, serving

BODY = {"prompt": [1], "max_tokens": 1}


@pytest.fixture(scope="module")
def strict():
    with serving(TINY, "--read-timeout", "500ms", "--keep-alive-timeout", 2) as server:
        yield server


def answer_to(server, sent):
    with socket.create_connection(server.address, timeout=30) as link:
        link.sendall(sent)
        return link.makefile("rb").read().decode()


@pytest.mark.parametrize(
    ("sent", "status", "named"),
    [
        (b"POST /v1/completions HTTP/1.1\r\nHost:", 408, "headers"),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{", 408, "body"),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"x" * 200_000 + b"\r\n\r\n", 431, "Header"),
        (b"\x16\x03\x01 not HTTP", 400, "Bad Request"),
    ],
    ids=["headers", "body", "large", "tls"],
)
def test_a_request_that_does_not_arrive_is_answered_and_closed(strict, sent, status, named):
    answer = answer_to(strict, sent)
    assert answer.startswith(f"HTTP/1.1 {status}") and named in answer


def test_a_dribble_does_not_renew_the_time(strict):
    for start in [b"GET /health HTTP/1.1\r\nCookie: ", b"POST /tokenize HTTP/1.1\r\nContent-Length: 999\r\n\r\n"]:
        with socket.create_connection(strict.address, timeout=0.1) as link:
            link.sendall(start)
            assert eventually(lambda: link.sendall(b"x") or link.recv(99), patience=10).startswith(b"HTTP/1.1 408")


def test_an_idle_connection_outlasts_the_time_for_headers_and_ends_quietly(strict):
    assert answer_to(strict, b"") == ""
    with contextlib.closing(http.client.HTTPConnection(*strict.address, timeout=30)) as link:
        for pause in [0.8, 0]:
            link.request("POST", "/v1/completions", json.dumps(BODY))
            assert json.load(link.getresponse())["usage"]["completion_tokens"] == 1
            time.sleep(pause)
        assert link.sock.recv(1) == b""


def test_past_the_limit_of_connections_requests_are_refused_and_probes_are_not():
    with serving(TINY, "--max-connections", 3, "--overload-status", 503) as server:
        with contextlib.ExitStack() as links:
            for _ in range(3):
                links.enter_context(socket.create_connection(server.address))
            refused = server.exchange("POST", "/v1/completions", BODY)
            assert refused.status == 503 and "--max-connections" in refused.text and refused.getheader("Retry-After")
            assert server.request("/health")[0] == 200
            assert server.metric("paceline_requests_total", outcome="rejected") == 1
        eventually(lambda: server.request("/v1/completions", BODY)[0] == 200)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "instructions",
            marks=pytest.mark.slow,
        ),
        ("{% for a in range(99999) %}{{ 'x' * 1000000 }}{% endfor %}", "32 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (f"{{% include '{TINY}/config.json' %}}", "not found"),
    ],
    ids=["loop", "output", "recursion", "file"],
)
def test_a_template_has_bounded_work_and_no_files(template, named):
    with serving(TINY, "--chat-template", template) as server:
        status, text = server.request("/v1/chat/completions", {"messages": RIVERS})
        assert status == 400 and named in text
        assert server.request("/v1/completions", BODY)[0] == 200


def test_clients_cannot_add_metric_series(tiny):
    def series():
        return {(sample.name, *sample.labels.values()) for sample in tiny.samples()}

    before = series()
    for odd in ["a", 'b"} 1']:
        tiny.exchange("POST", "/v1/completions", {**BODY, "user": odd}, x_api_key=odd, X_Request_Id=odd)
        tiny.exchange("POST", "/v1/completions", {**BODY, "model": odd})
        tiny.exchange("GET", f"/{odd[0]}")
    assert series() == before
