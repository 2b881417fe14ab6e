#!/usr/bin/env python3
"""Measure what a server costs at rest, how requests hold each other up, and how true its timings are. Linux only."""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from client import Server, paceline_command, random_prompt, running

LONG_PROMPT, PREFIX, SHORT_PROMPT = 7000, 2000, 20
IDLE_SECONDS = 5
SLOTS, CROWD = 4, 12


def show(name: str, figure: str) -> None:
    print(f"{name:58} {figure}", flush=True)


def cpu_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def peak_resident_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def kv_bytes_per_token(model: Path) -> int:
    """For a 16-bit cache."""
    config = json.loads((model / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size)


def long_prompt(server: Server, model: Path) -> None:
    """A stream is running when the long prompt arrives, and a short request follows a second later."""
    stream_len = 300
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(server.complete, random_prompt(SHORT_PROMPT), stream_len)
        time.sleep(0.5)
        reading = pool.submit(server.complete, random_prompt(LONG_PROMPT), 1)
        time.sleep(1)
        short = server.complete(random_prompt(SHORT_PROMPT), 1)
        stream, long = streaming.result(), reading.result()
    if not stream.chunk_times[0] < long.sent < short.sent < long.chunk_times[0] < stream.chunk_times[-1]:
        raise ValueError("the requests did not overlap, so the figures would say nothing")
    show(f"TTFT of a {LONG_PROMPT}-token prompt", f"{long.ttft:.2f} s")
    show("TTFT of a short request meanwhile", f"{short.ttft:.3f} s, 1/{long.ttft / short.ttft:.0f} of it")
    show("longest gap of a stream meanwhile", f"{max(b - a for a, b in pairwise(stream.chunk_times)):.3f} s")

    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    kv = (LONG_PROMPT + 2 * SHORT_PROMPT + stream_len) * kv_bytes_per_token(model)
    rest = peak_resident_bytes(server) - weights - kv
    show(
        "peak resident memory: weight files + KV in use + the rest",
        f"{weights / 1e6:.0f} + {kv / 1e6:.0f} + {rest / 1e6:.0f} MB",
    )


def repeated_prefix(server: Server) -> None:
    prefix = random_prompt(PREFIX)
    cold, warm = (server.complete(prefix + random_prompt(SHORT_PROMPT), 1).ttft for _ in range(2))
    show(f"TTFT after a {PREFIX}-token prefix: new, repeated", f"{cold:.2f} s, {warm:.3f} s, {cold / warm:.0f}x")


def reported_ttft(server: Server) -> None:
    with ThreadPoolExecutor(CROWD) as pool:
        replies = list(pool.map(lambda _: server.complete(random_prompt(SHORT_PROMPT), 32), range(CROWD)))
    errors = [abs(reply.ttft * 1000 - reply.timings["ttft_ms"]) for reply in replies]
    show(f"server's TTFT against the client's, {CROWD} requests, {SLOTS} slots", f"within {max(errors):.1f} ms")


def idle(server: Server) -> None:
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    show(f"CPU time in {IDLE_SECONDS} idle seconds", f"{cpu_seconds(server) - before:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("folder", type=Path, help="what prepare.sh has filled")
    parser.add_argument("--binary", default="target/release/paceline")
    options, flags = parser.parse_known_args()

    model = options.folder / "model"
    with running(paceline_command(options.binary, str(model), ["--max-num-seqs", str(SLOTS), *flags])) as server:
        show("from launch to a healthy /health", f"{server.seconds_to_ready:.2f} s")
        long_prompt(server, model)
        repeated_prefix(server)
        reported_ttft(server)
        idle(server)


if __name__ == "__main__":
    main()
