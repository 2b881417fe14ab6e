"""Starts a server, and times streamed completions from outside it."""

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

THREADS = str(len(os.sched_getaffinity(0)))
# Ordinary tokens of SmolLM2's vocabulary.
USUAL_TOKENS = range(1000, 40000)


class Refused(Exception):
    """The server answered 429."""


@dataclass
class Reply:
    """Times are the client's, from `time.perf_counter`."""

    sent: float
    chunk_times: list[float]
    last_chunk: dict[str, Any]

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.sent

    @property
    def total_time(self) -> float:
        return self.chunk_times[-1] - self.sent

    @property
    def tokens_per_second(self) -> float:
        """From the first token to the last."""
        return int(self.last_chunk["usage"]["completion_tokens"] - 1) / (self.chunk_times[-1] - self.chunk_times[0])

    @property
    def timings(self) -> Any:
        return self.last_chunk["timings"]

    @property
    def started(self) -> float:
        """When its first step began, by Paceline's `timings`."""
        return self.chunk_times[0] - float(self.timings["prompt_ms"]) / 1000


@dataclass
class Server:
    port: int
    pid: int
    seconds_to_ready: float

    def get(self, path: str) -> Any:
        return self.post(path, None)

    def post(self, path: str, body: dict[str, Any] | None) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)) as link:
            link.request(
                "POST" if body else "GET",
                path,
                json.dumps(body) if body else None,
                {"Content-Type": "application/json"},
            )
            response = link.getresponse()
            if response.status != 200:
                raise ValueError(f"{path} answered {response.status}: {response.read().decode()}")
            return json.load(response)

    def complete(self, prompt: list[int], output_len: int, **fields: Any) -> Reply:
        body = {
            "model": "m",
            "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)) as link:
            sent = time.perf_counter()
            link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = link.getresponse()
            if response.status == 429:
                raise Refused
            chunks = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        last_chunk = json.loads(chunks[-1][1].removeprefix(b"data: ")) if chunks else {}
        if (last_chunk.get("usage") or {}).get("completion_tokens") != output_len:
            raise ValueError(f"asked for {output_len} tokens, and the stream ended with {last_chunk}")
        return Reply(sent, [at for at, _ in chunks], last_chunk)


def random_prompt(length: int, tokens: range = USUAL_TOKENS) -> list[int]:
    """No cache has seen these tokens in this order."""
    return random.choices(tokens, k=length)


def paceline_command(binary: str, model: str, flags: Sequence[str], device: str = "cpu") -> list[str]:
    return [binary, "serve", model, "--served-model-name", "m", "--device", device, "--threads", THREADS, *flags]


@contextlib.contextmanager
def running(command: Sequence[str], log_file: Path | None = None) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started = time.perf_counter()
    with (
        log_file.open("w+", errors="replace") if log_file else tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.01)
            yield Server(port, process.pid, time.perf_counter() - started)
        finally:
            process.kill()


def let_end(server: Server, seconds: float = 20) -> None:
    """Waits for a server that was told to stop, and leaves it to `running` to reap."""
    deadline = time.monotonic() + seconds
    while not os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline:
        time.sleep(0.1)


def is_healthy(port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
            link.request("GET", "/health")
            return link.getresponse().status == 200
    except OSError:
        return False
