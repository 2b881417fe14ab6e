"""Two replicas behind vllm-router, with the flags of the Helm chart."""

import contextlib
import json
import random
import sys
from pathlib import Path

import openai
import pytest
import yaml
from harness import ROOT, SMOLLM2, Server, eventually, free_port, serving, started, together

pytestmark = pytest.mark.slow

KEY = "sk-test"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
WORDS = ["river", "stone", "cloud", "paper", "window", "garden", "engine", "silver", "market", "winter"]


@contextlib.contextmanager
def routed(*flags):
    """Yield a client of the router, and the replicas. `flags` are for the first."""
    usual, port = ["--threads", 1, "--overload-status", 503, "--api-key", KEY], free_port()
    with serving(SMOLLM2, *usual, *flags) as first, serving(SMOLLM2, *usual) as second:
        own = yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())["router"]["args"]
        own += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        own += ["--worker-startup-check-interval=1", "--worker-urls", first.url, second.url]
        with started(Path(sys.executable).with_name("vllm-router"), *own) as process:
            router = Server(f"http://127.0.0.1:{port}", "", process, Path())
            eventually(lambda: router.request("/readiness")[0] == 200)
            yield openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEY, max_retries=0), [first, second]


def conversation(seed, words):
    return [{"role": "system", "content": " ".join(random.Random(seed).choices(WORDS, k=words))}]


def turn(client, messages, **fields):
    messages.append({"role": "user", "content": "Go on."})
    reply = client.chat.completions.create(model="m", messages=messages, max_tokens=4, **fields)
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return reply.usage


def served(replica):
    return json.loads(replica.exchange("GET", "/stats", x_api_key=KEY).text)["requests"]["ended"]


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}], ids=["plain", "tools"])
def test_conversations_that_start_together_spread_out_and_keep_their_prefixes(smollm2, fields):
    with routed() as (client, replicas):
        conversations = [conversation(seed, 300) for seed in range(6)]
        firsts = together(lambda messages: turn(client, messages, **fields), conversations)
        assert all(map(served, replicas))
        for messages, first in zip(conversations, firsts, strict=True):
            assert turn(client, messages, **fields).prompt_tokens_details.cached_tokens > first.prompt_tokens - 16


def test_traffic_leaves_a_replica_that_refuses_it(smollm2):
    with routed("--max-num-seqs", 1, "--max-queue", 1) as (client, (full, free)):
        direct, endless = (
            full.client.with_options(api_key=KEY),
            {"max_tokens": 8000, "extra_body": {"ignore_eos": True}},
        )
        with contextlib.ExitStack() as streams:
            next(streams.enter_context(direct.completions.create(model="m", prompt="a", stream=True, **endless)))
            streams.enter_context(direct.completions.create(model="m", prompt="b", stream=True, **endless))
            together(lambda seed: turn(client, conversation(seed, 60)), range(6))
            assert served(free) == 6 and full.metric("paceline_requests_total", outcome="rejected") > 0


def test_requests_succeed_after_a_replica_is_killed(smollm2):
    with routed() as (client, (doomed, left)):
        conversations = [conversation(seed, 100) for seed in range(6)]
        together(lambda messages: turn(client, messages), conversations)
        before = served(left)
        assert served(doomed) > 0
        doomed.process.kill()
        doomed.process.wait()
        for messages in conversations:
            turn(client, messages)
        assert served(left) == before + 6
