"""The process after SIGTERM, and after a hang."""

import json

import openai
import pytest
from harness import COUNTING, SMOLLM2, TINY, eventually, serving


def stream(server, tokens):
    chunks = server.client.completions.create(
        model="m", prompt=COUNTING, max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}
    )
    next(chunks)
    return chunks


def test_sigterm_finishes_what_it_can_fails_the_rest_and_flushes_the_log(smollm2, tmp_path):
    with serving(SMOLLM2, "--shutdown-timeout", 3, "--request-log", tmp_path / "log") as server:
        endless, short = stream(server, 8000), stream(server, 12)
        server.process.terminate()
        eventually(lambda: server.request("/health")[0] == 503)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0
    assert [json.loads(line)["outcome"] for line in (tmp_path / "log").read_text().splitlines()] == ["length", "error"]


def test_an_idle_server_does_not_wait_for_idle_connections():
    with serving(TINY, "--shutdown-timeout", "10m") as server:
        server.client.models.list()
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_hang_fails_the_request_and_the_process(smollm2):
    with serving(SMOLLM2, "--step-timeout", "100ms", "--max-num-batched-tokens", 8000) as server:
        status, text = server.request("/v1/completions", {"prompt": [9] * 8000})
        assert (status, server.request("/health")[0]) == (500, 503) and "--step-timeout" in text
        assert server.process.wait(30) == 1 and "--step-timeout" in server.log()
