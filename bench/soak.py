#!/usr/bin/env python3
"""Soak a server with a small KV pool in good, bad, abandoned and stalled requests, and check its books afterwards."""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import signal
import socket
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path
from typing import Any

from client import Server, paceline_command, running

POOL, CONTEXT = 2048, 1024
READINGS = 10
# From the first half to the end.
MOST_GROWTH = 1.15
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
BAD_BODIES = [b"", b'{"prompt": ', b'{"prompt": "a", "n": 0}', b"[" * 999, b'{"prompt": "' + b"a" * 2000 + b'"}']
LARGE_BODIES = [json.dumps({"prompt": piece * 100_000}).encode() for piece in ("a", " ", "a b")]
LONG_STOPS = [f"{number} {'x' * 200}" for number in range(256)]
AMBIGUOUS_GRAMMAR = "start: part+\npart: part part | /[a-z ]/"
KEYS = 50
# The share of the requests, good or bad, that cost far more than the others.
HEAVY = 0.03
HABITS = {"reads": 74, "sends bad input": 10, "leaves at once": 5, "leaves later": 5, "stops sending": 3, "stalls": 3}


def resident_megabytes(server: Server) -> float:
    return int(Path(f"/proc/{server.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def good_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = f"shared start number {rng.randrange(20)}, " * rng.randrange(3) + str(rng.random())[: rng.randrange(1, 18)]
    messages, length = [{"role": "user", "content": text}], rng.choice([1, 2, 4, 8, 24])
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("/v1/completions", {"prompt": text}),
        ("/v1/completions", {"prompt": [text, "b"], "n": 2, "logprobs": 2, "stop": "e"}),
        ("/v1/completions", {"prompt": text, "guided_choice": ["yes", "no"]}),
        ("/v1/chat/completions", {"messages": messages, "service_tier": rng.choice(["priority", "flex", None])}),
        ("/v1/responses", {"input": messages, "max_output_tokens": length}),
        ("/v1/messages", {"messages": messages}),
    ]
    heavy: list[tuple[str, dict[str, Any]]] = [
        ("/v1/completions", {"prompt": text, "stop": LONG_STOPS}),
        ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 20, "n": 8}),
        ("/v1/completions", {"prompt": text, "guided_grammar": AMBIGUOUS_GRAMMAR}),
    ]
    path, body = rng.choice(heavy if rng.random() < HEAVY else kinds)
    if path == "/v1/chat/completions" and rng.random() < 0.1:
        body |= {"tools": TOOLS, "tool_choice": "required"}
    return path, body | {"max_tokens": length, "stream": rng.random() < 0.5, "user": str(rng.random())}


async def read_reply(reader: asyncio.StreamReader, head: bytes) -> None:
    """Raises for a reply that is cut short, or has an error inside."""
    length = re.search(rb"content-length: (\d+)", head)
    body = await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n"))
    if head.startswith(b"HTTP/1.1 200") and b'"timings"' not in body:
        raise ValueError(f"a reply did not end well: {body[-300:]!r}")


async def client(port: int, numbers: Any, seen: Counter[str]) -> None:
    """Keeps its connection until a request of its own abandons it."""
    link = None
    for number in numbers:
        rng = random.Random(number)
        (habit,), (path, fields) = rng.choices(list(HABITS), list(HABITS.values())), good_request(rng)
        if habit in ("stalls", "leaves later"):
            path, fields = "/v1/completions", {"prompt": "a", "max_tokens": 64, "logprobs": 20, "stream": True}
        bad_bodies = LARGE_BODIES if rng.random() < HEAVY else BAD_BODIES
        body = rng.choice(bad_bodies) if habit == "sends bad input" else json.dumps(fields).encode()
        reader, writer = link = link or await connect(port)
        # The server's go-ahead shows that it has seen the request, so that the books can be exact.
        head = f"POST {path} HTTP/1.1\r\nHost: m\r\nContent-Length: {len(body)}\r\n"
        head += f"X-Api-Key: {rng.randrange(KEYS)}\r\n" * rng.randrange(2)
        if habit in ("leaves at once", "stops sending"):
            writer.write(f"{head}Expect: 100-continue\r\n\r\n".encode())
            await reader.readuntil(b"\r\n\r\n")
            writer.write(body if habit == "leaves at once" else body[:5])
        else:
            writer.write(f"{head}\r\n".encode() + body)
            answer = await reader.readuntil(b"\r\n\r\n")
            seen[answer[9:12].decode()] += 1
            if habit == "stalls":
                writer.transport.pause_reading()  # type: ignore[attr-defined]
                await asyncio.sleep(3)
                writer.transport.resume_reading()  # type: ignore[attr-defined]
            await (reader.read(1) if habit == "leaves later" else read_reply(reader, answer))
        seen[habit] += 1
        if habit.startswith(("leaves", "stops")):
            writer.close()
            link = None
    if link:
        link[1].close()


async def connect(port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    link = socket.socket()
    # So that a stalled reader's window soon closes.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.setblocking(False)
    await asyncio.get_running_loop().sock_connect(link, ("127.0.0.1", port))
    return await asyncio.open_connection(sock=link, limit=16 << 20)


async def soak(server: Server, requests: int, connections: int) -> tuple[Counter[str], list[float]]:
    seen, memory, started = Counter[str](), [], time.perf_counter()

    def next_number(number: int) -> int:
        if (number + 1) % (requests // READINGS) == 0:
            os.kill(server.pid, signal.SIGHUP)
            memory.append(resident_megabytes(server))
            print(f"{number + 1:8,} requests {time.perf_counter() - started:5.0f} s {memory[-1]:7.1f} MB", flush=True)
        return number

    numbers = map(next_number, range(requests))
    await asyncio.gather(*(client(server.port, numbers, seen) for _ in range(connections)))
    return seen, memory


def metrics(server: Server) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        return {
            name: float(value) for name, value in re.findall(r"(?m)^paceline_(\S+) (\S+)$", response.read().decode())
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model", help="a tiny model's folder")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--connections", type=int, default=1000)
    parser.add_argument("--binary", default="target/release/paceline")
    options, flags = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with tempfile.NamedTemporaryFile("r") as log:
        flags = [f"--kv-cache-tokens={POOL}", f"--max-model-len={CONTEXT}", "--threads=1", *flags]
        # Stored responses grow up to their limit by design, so the run must reach that limit early.
        flags += ["--response-store-gb=0.002", "--chat-template", TEMPLATE, "--request-log", log.name]
        with running(paceline_command(options.binary, options.model, flags)) as server:
            seen, memory = asyncio.run(soak(server, options.requests, options.connections))
            time.sleep(2)
            after, lines = metrics(server), Path(log.name).read_text().splitlines()
            # With the spare block that admission asks for, these share a step only if every block is free.
            whole = {"prompt": [[1] * (CONTEXT - 9), [2] * (CONTEXT - 25)], "max_tokens": 9, "ignore_eos": True}
            tokens = server.post("/v1/completions", whole | {"token_timings": True})["timings"]["tokens"]
            fits = any(token["batch"] == 2 for token in tokens)

    ended = {name.split('"')[1]: int(count) for name, count in after.items() if name.startswith("requests_total")}
    print(f"clients: {dict(seen)}\nserver: {ended}, {after['preemptions_total']:.0f} preemptions")
    accepted = options.requests - ended["rejected"]
    checks = {
        "each request is counted once": sum(ended.values()) == options.requests,
        "each that was accepted is logged once": len({json.loads(line)["id"] for line in lines})
        == len(lines)
        == accepted,
        "only bad input is refused, and nothing fails": {status for status in seen if status.isdigit()}
        == {"200", "400"}
        and (seen["400"], ended["error"]) == (seen["sends bad input"], 0),
        "the pool ran full": after["preemptions_total"] > 0,
        "no block has leaked": fits and after["kv_cache_usage_ratio"] == 0,
        "the queue is empty": after["requests_running"] == after["requests_waiting"] == 0,
        "memory is flat": min(memory[-3:]) <= MOST_GROWTH * max(memory[2:5]),
    }
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
