#!/usr/bin/env python3
"""Measure what agents find again after a pause in which one-off traffic turns the KV pool over twice.

All requests share a system prompt. Times are the server's, from a request's arrival.
"""

import argparse
import statistics
from pathlib import Path

from client import Server, paceline_command, random_prompt, running

SYSTEM, ONE_OFF, REPLY, TOOL_RESULT = 128, 384, 16, 64


class Agent:
    """Its prompts are token ids, so each turn starts with exactly the one before and its reply."""

    def __init__(self, context: list[int]) -> None:
        self.context = context

    def turn(self, server: Server) -> tuple[float, float]:
        """Returns the share of its earlier context that was reused, and the seconds to its first token."""
        earlier, self.context = len(self.context), self.context + random_prompt(TOOL_RESULT)
        body = {"prompt": self.context, "max_tokens": REPLY, "ignore_eos": True, "return_token_ids": True}
        reply = server.post("/v1/completions", body)
        self.context += reply["choices"][0]["token_ids"]
        return min(1, reply["timings"]["cache_n"] / earlier), reply["timings"]["ttft_ms"] / 1000


def turn_pool_over(server: Server, system: list[int], pool: int) -> None:
    for _ in range(-(-2 * pool // ONE_OFF)):
        server.complete(system + random_prompt(ONE_OFF), 1)


def measure(command: list[str], agents: int, context: int, pool: int, pauses: int) -> str:
    system = random_prompt(SYSTEM)
    with running([*command, "--kv-cache-tokens", str(pool)]) as server:
        team, cold = [Agent(system + random_prompt(context - SYSTEM)) for _ in range(agents)], []
        for agent in team:
            cold.append(agent.turn(server)[1])
            # Without a tool call to go by, the server knows a conversation by its coming back.
            agent.turn(server)
        turns = []
        for _ in range(pauses):
            turn_pool_over(server, system, pool)
            turns += [agent.turn(server) for agent in team]
    first, later = statistics.median(cold), statistics.median(ttft for _, ttft in turns)
    return f"{min(share for share, _ in turns):12.1%} {first:9.3f} s {later:9.3f} s {later / first:9.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model", type=Path, help="a folder of SmolLM2")
    parser.add_argument("--binary", default="target/release/paceline")
    parser.add_argument("--agents", type=int, default=2)
    parser.add_argument("--context", type=int, default=2000, help="tokens of an agent's first prompt")
    parser.add_argument("--pauses", type=int, default=2)
    parser.add_argument("--offload-gb", default="2")
    options, flags = parser.parse_known_args()

    longest = options.context + (options.pauses + 2) * (TOOL_RESULT + REPLY)
    roomy, small = options.agents * longest * 5 // 4 + ONE_OFF, longest + ONE_OFF
    cases = {
        "least recently used": (roomy, ["--keep-context", "off"]),
        "kept (the default)": (roomy, []),
        "offloaded, not kept": (small, ["--keep-context", "off", "--kv-offload-gb", options.offload_gb]),
    }
    print("context                 pool  least reused   cold TTFT   returning     ratio")
    for name, (pool, own) in cases.items():
        command = paceline_command(options.binary, str(options.model), [*own, *flags])
        print(
            f"{name:21} {pool:6}  {measure(command, options.agents, options.context, pool, options.pauses)}", flush=True
        )


if __name__ == "__main__":
    main()
