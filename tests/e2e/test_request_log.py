import json
import re
import subprocess
import time
from pathlib import Path

import pytest
from harness import BINARY, TINY, Server, refusal, serving
from openai import OpenAI

PROMPT, KEY = "a private question", "sk-a-private-key"


def await_match(path, pattern):
    deadline = time.monotonic() + 30
    while not (match := re.search(pattern, path.read_text())):
        assert time.monotonic() < deadline, path.read_text()
        time.sleep(0.01)
    return match


def test_each_ended_request_adds_a_line_with_its_timeline_and_no_text(tmp_path):
    log = tmp_path / "requests.jsonl"
    log.write_text('{"cut short')
    with serving(TINY, "--request-log", log, "--hourly-cost", 2) as server:
        sent = time.time() * 1000
        reply = server.complete(PROMPT, max_tokens=30, ignore_eos=True, token_timings=True, user='a "b"\nc')
        answered = time.time() * 1000
        client = OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
        client.completions.create(model="m", prompt=PROMPT, max_tokens=3, n=2, extra_body={"ignore_eos": True})
        earlier, first, second = await_match(log, r"(.*\n){3}").string.splitlines()
        shown = server.json(f"/stats/requests/{reply['id']}")
        everything = log.read_text() + server.request("/stats")[1]

    assert earlier == '{"cut short'
    line, timings = json.loads(first), reply["timings"]
    assert line == {"format_version": 1, **shown}
    assert (line["id"], line["tenant"], line["tier"], line["outcome"]) == (reply["id"], 'a "b"\nc', "default", "length")
    assert (line["prompt_tokens"], line["output_tokens"]) == (reply["usage"]["prompt_tokens"], 30)
    assert sent <= line["arrived_unix_ms"] <= answered and line["cost_usd"] == pytest.approx(timings["cost_usd"])
    assert line["choices"][0]["ms"] == pytest.approx([token["ms"] for token in timings["tokens"]], abs=0.001)
    assert [len(choice["ms"]) for choice in json.loads(second)["choices"]] == [3, 3]
    assert json.loads(second)["tenant"].startswith("key-")
    assert (
        "private" not in everything
        and json.dumps(reply["choices"][0]["text"], ensure_ascii=False)[1:-1] not in everything
    )


def test_a_log_that_cannot_be_opened_stops_the_start(tmp_path):
    path = tmp_path / "missing" / "requests.jsonl"
    assert f"cannot open {path} (--request-log)" in refusal(TINY, "--request-log", path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_no_request_and_is_reported_once(tmp_path):
    messages = tmp_path / "stderr"
    command = [BINARY, "serve", TINY, "--port", "0", "--request-log", "/dev/full"]
    with messages.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            ready = await_match(messages, r"serving on (\S+)\n")
            server = Server(ready[1], ready.string, process, messages)
            for _ in range(20):
                assert server.complete(PROMPT, max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
            await_match(messages, "losing lines")
        finally:
            process.kill()
    assert messages.read_text().count("the request log is losing lines") == 1
