#!/usr/bin/env python3
"""Set the figures of `paceline bench` beside those of aiperf and guidellm, for one load on one Paceline server."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from client import Server, paceline_command, running
from results import runs_of, url_of

TOLERANCE = 0.05
# The other tools take a request's mean gap for its gap, so that is compared through the rate of each user.
FIGURES = ("TTFT p50, ms", "total p50, ms", "tokens/s per user", "tokens/s")
Figures = tuple[float, float, float, float]
Tool = Callable[[argparse.Namespace, Server, int, Path], tuple[Figures, int]]


def ours(options: argparse.Namespace, server: Server, users: int, input_len: int) -> Figures:
    flags = f"--endpoint chat --concurrency {users} --requests {users * options.waves}"
    flags += f" --input-len {input_len} --output-len {options.output_len}"
    (run,) = runs_of(options.binary, "bench", server, flags.split())
    return run["ttft_ms"]["p50"], run["total_ms"]["p50"], run["user_tokens_per_second"]["p50"], run["tokens_per_second"]


def aiperf(options: argparse.Namespace, server: Server, users: int, folder: Path) -> tuple[Figures, int]:
    flags = f"profile --model m --url {url_of(server)} --endpoint-type chat --streaming --concurrency {users}"
    flags += f" --request-count {users * options.waves} --isl {options.input_len} --osl {options.output_len}"
    flags += " --extra-inputs ignore_eos:true --use-server-token-count --no-gpu-telemetry --ui none"
    call([options.aiperf, *flags.split(), "--tokenizer", options.model, "--artifact-dir", str(folder)], {})
    found = json.loads((folder / "profile_export_aiperf.json").read_text())
    ttft, total, rate = (
        found[name]["p50"] for name in ("time_to_first_token", "request_latency", "output_token_throughput_per_user")
    )
    return (ttft, total, rate, found["output_token_throughput"]["avg"]), round(found["input_sequence_length"]["avg"])


def guidellm(options: argparse.Namespace, server: Server, users: int, folder: Path) -> tuple[Figures, int]:
    flags = f"run --backend kind=openai_http,target={url_of(server)} --profile kind=concurrent,streams={users}"
    flags += f" --constraint kind=max_requests,count={users * options.waves} --disable-progress"
    flags += f" --data kind=synthetic_text,prompt_tokens={options.input_len},output_tokens={options.output_len}"
    paths = [
        "--tokenizer",
        f"kind=huggingface_auto,model={options.model}",
        "--output",
        f"kind=json,path={folder}/g.json",
    ]
    call([options.guidellm, *flags.split(), *paths], {"HF_HUB_OFFLINE": "1"})
    metrics = json.loads((folder / "g.json").read_text())["benchmarks"][0]["metrics"]
    ttft, total, gap = (
        metrics[name]["successful"]["median"]
        for name in ("time_to_first_token_ms", "request_latency", "inter_token_latency_ms")
    )
    throughput, input_len = (
        metrics[name]["successful"]["mean"] for name in ("output_tokens_per_second", "prompt_token_count")
    )
    return (ttft, 1000 * total, 1000 / gap, throughput), round(input_len)


def recorded(server: Server, requests: int) -> Figures:
    """The server's own record of its last requests, which shows how much the machine's speed drifts between runs."""
    last = server.get("/stats")["recent_requests"][:requests]
    if len(last) < requests:
        sys.exit(f"the server remembers {len(last)} requests, and --users times --waves is {requests}")
    ttft, total, rate = (
        statistics.median(one[key] for one in last) for key in ("ttft_ms", "total_ms", "tokens_per_second")
    )
    span = max(one["arrived_unix_ms"] + one["total_ms"] for one in last) - min(one["arrived_unix_ms"] for one in last)
    return ttft, total, rate, 1000 * sum(one["output_tokens"] for one in last) / span


def compare(tool: Tool, options: argparse.Namespace, server: Server, users: int) -> list[tuple[float, float, float]]:
    """For each figure: ours, theirs, and how far they are apart without the drift."""
    with tempfile.TemporaryDirectory() as folder:
        # Their lengths leave the chat template out, and ours count it.
        theirs, input_len = tool(options, server, users, Path(folder))
    then = recorded(server, users * options.waves)
    own = ours(options, server, users, input_len)
    now = recorded(server, users * options.waves)
    return [
        (one, other, one / second / (other / first) - 1)
        for one, other, first, second in zip(own, theirs, then, now, strict=True)
    ]


def call(command: list[str], environment: dict[str, str]) -> None:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model", help="a model's folder")
    parser.add_argument("--aiperf", help="the path of that program")
    parser.add_argument("--guidellm", help="the path of that program")
    parser.add_argument("--binary", default="target/release/paceline")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--waves", type=int, default=8, help="requests of each user")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    tools = [tool for tool in (aiperf, guidellm) if getattr(options, tool.__name__)]
    if not tools:
        parser.error("give --aiperf, --guidellm or both")

    # The tools are busy enough to slow a server that shares their cores, and they send the same prompts every time.
    cores = sorted(os.sched_getaffinity(0))
    half = max(1, len(cores) // 2)
    os.sched_setaffinity(0, cores[:half])
    flags = ["--no-enable-prefix-caching", "--threads", str(half), *flags]
    worst = 0.0
    with running(paceline_command(options.binary, options.model, flags)) as server:
        os.sched_setaffinity(0, cores[-half:])
        print(f"{'tool':10}{'users':>6}  {'figure':20}{'ours':>9}{'theirs':>9}{'apart':>8}{'without drift':>15}")
        for tool, users in [(tool, users) for tool in tools for users in options.users]:
            rounds = [compare(tool, options, server, users) for _ in range(options.rounds)]
            for figure, *rows in zip(FIGURES, *rounds, strict=True):
                one, other, apart = (statistics.median(column) for column in zip(*rows, strict=True))
                print(
                    f"{tool.__name__:10}{users:6}  {figure:20}{one:9.1f}{other:9.1f}{one / other - 1:+8.1%}{apart:+15.1%}"
                )
                worst = max(worst, abs(apart))
    if worst > TOLERANCE:
        sys.exit(f"some figures are more than {TOLERANCE:.0%} apart")


if __name__ == "__main__":
    main()
