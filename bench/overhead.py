#!/usr/bin/env python3
"""Measure what an open dashboard, scrapes and the request log cost. Linux only."""

import argparse
import contextlib
import http.client
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from client import Server, paceline_command, random_prompt, running
from latency import show
from loads import Load, output_rate

LOAD = Load("8 users", users=8, prompt_len=32, output_len=64, rate=output_rate)
# What the dashboard asks for each second, and a scrape at the same rate, 15 times Prometheus' usual one.
POLLED = ["/stats?window=1m", "/metrics"]
POLL_SECONDS = 1


def connect(server: Server) -> contextlib.AbstractContextManager[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=900))


def fetch(link: http.client.HTTPConnection, path: str, body: str | None = None) -> bytes:
    link.request("GET" if body is None else "POST", path, body)
    response = link.getresponse()
    content = response.read()
    if response.status != 200:
        raise ValueError(f"{path} answered {response.status}: {content.decode()}")
    return content


@contextlib.contextmanager
def watching(server: Server) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        with connect(server) as link:
            while True:
                for path in POLLED:
                    fetch(link, path)
                if done.wait(POLL_SECONDS):
                    return

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            yield
        finally:
            done.set()
        polling.result()


def cpu_seconds(server: Server, thread_prefix: str) -> float:
    """From the kernel's scheduler, which counts nanoseconds."""
    threads = Path(f"/proc/{server.pid}/task").iterdir()
    named = [thread for thread in threads if (thread / "comm").read_text().startswith(thread_prefix)]
    if not named:
        raise ValueError(f"the server has no thread named {thread_prefix}")
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in named) / 1e9


def busy_seconds(server: Server) -> float:
    with connect(server) as link:
        return float(fetch(link, "/metrics").partition(b"\npaceline_busy_seconds_total ")[2].split()[0])


def poll_cpu_seconds(server: Server, path: str, polls: int = 200) -> float:
    """The CPU time of one answer, taken just after the load, while the window is full of it."""
    with connect(server) as link:
        before = cpu_seconds(server, "tokio")
        for _ in range(polls):
            fetch(link, path)
        return (cpu_seconds(server, "tokio") - before) / polls


def throughput(command: list[str], log: Path, rounds: int) -> None:
    with running(command) as plain, running([*command, "--request-log", str(log)]) as watched:

        def rate(server: Server) -> float:
            with watching(server) if server is watched else contextlib.nullcontext():
                return LOAD.tokens_per_second(server)

        rates: dict[int, list[float]] = {plain.pid: [], watched.pid: []}
        for index in range(rounds + 1):
            for server in (plain, watched) if index % 2 else (watched, plain):
                rates[server.pid].append(rate(server))
        # The first round warms both up.
        without, with_all = rates[plain.pid][1:], rates[watched.pid][1:]
        changes = [after / before - 1 for before, after in zip(without, with_all, strict=True)]
        error = statistics.stdev(changes) / rounds**0.5
        show("tokens/s: plain, watched", f"{statistics.mean(without):.1f}, {statistics.mean(with_all):.1f}")
        show(f"change over {rounds} rounds, with its standard error", f"{statistics.mean(changes):+.2%} ± {error:.2%}")

        shares = {path: poll_cpu_seconds(watched, path) / POLL_SECONDS for path in POLLED}
        shares["the request log"] = cpu_seconds(watched, "request-log") / busy_seconds(watched)
        for name, share in [*shares.items(), ("all three", sum(shares.values()))]:
            show(f"CPU time as a share of the steps' time: {name}", f"{share:.3%}")


def between_steps(command: list[str]) -> None:
    """Timelines, metrics and history cannot be turned off. They are kept between steps, so that time bounds them."""
    with running(command) as server, contextlib.ExitStack() as links:
        for _ in range(LOAD.users):
            body = {"prompt": random_prompt(LOAD.prompt_len), "max_tokens": 4000, "ignore_eos": True, "stream": True}
            links.enter_context(connect(server)).request("POST", "/v1/completions", json.dumps(body))
        time.sleep(4)
        stats = json.loads(fetch(links.enter_context(connect(server)), "/stats?window=2s"))
    if stats["running"] != LOAD.users or stats["prompt_tokens_per_second"] > 0:
        raise ValueError("the streams did not decode throughout the window, so the figures would say nothing")
    (batch,) = stats["by_batch_size"]
    share = stats["time_ratio"]["idle"]
    between = share * stats["window_s"] / batch["steps"]
    show(f"a step of {LOAD.users} streams", f"{1e3 / batch['user_tokens_per_second']:.1f} ms")
    show("between two steps", f"{between * 1e6:.0f} µs, {share:.2%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("measure", choices=["throughput", "between-steps"])
    parser.add_argument("model", help="a folder or a Hugging Face id")
    parser.add_argument("--rounds", type=int, default=20, help="for throughput")
    parser.add_argument("--binary", default="target/release/paceline")
    options, flags = parser.parse_known_args()
    if options.rounds < 2:
        parser.error("it takes at least 2 rounds")

    command = paceline_command(options.binary, options.model, ["--hourly-cost", "1", *flags])
    with tempfile.TemporaryDirectory() as folder:
        if options.measure == "throughput":
            throughput(command, Path(folder) / "requests.jsonl", options.rounds)
        else:
            between_steps(command)


if __name__ == "__main__":
    main()
