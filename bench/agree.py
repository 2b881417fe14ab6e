#!/usr/bin/env python3
"""Set the figures of `paceline bench` beside those of aiperf and guidellm, for one load on one Paceline server."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from client import Server, paceline_command, running
from results import runs_of, url_of

TOLERANCE = 0.05
# The other tools take a request's mean gap for its gap, so that is compared through the rate of each user.
FIGURES = ("TTFT p50, ms", "total p50, ms", "tokens/s per user", "tokens/s")
Figures = tuple[float, float, float, float]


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
    parser.add_argument("--rounds", type=int, default=1)
    options, flags = parser.parse_known_args()
    tools = [tool for tool in (aiperf, guidellm) if getattr(options, tool.__name__)]
    if not tools:
        parser.error("give --aiperf, --guidellm or both")

    pairs: dict[tuple[str, int, str], list[tuple[float, float]]] = defaultdict(list)
    # Those tools send the same prompts every time.
    with running(paceline_command(options.binary, options.model, ["--no-enable-prefix-caching", *flags])) as server:
        for tool, users in [(tool, users) for tool in tools for users in options.users] * options.rounds:
            with tempfile.TemporaryDirectory() as folder:
                # Their lengths leave the chat template out, and ours count it.
                theirs, input_len = tool(options, server, users, Path(folder))
            for figure, *pair in zip(FIGURES, ours(options, server, users, input_len), theirs, strict=True):
                pairs[tool.__name__, users, figure].append((pair[0], pair[1]))

    print(f"{'tool':10}{'users':>6}  {'figure':20}{'ours':>9}{'theirs':>9}{'apart':>8}")
    worst = 0.0
    for (name, users, figure), rounds in pairs.items():
        own, other = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"{name:10}{users:6}  {figure:20}{own:9.1f}{other:9.1f}{own / other - 1:+8.1%}")
        worst = max(worst, abs(own / other - 1))
    if worst > TOLERANCE:
        sys.exit(f"some figures are more than {TOLERANCE:.0%} apart")


if __name__ == "__main__":
    main()
