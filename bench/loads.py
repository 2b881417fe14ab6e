"""Requests that start together, and the rates that they show."""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from client import USUAL_TOKENS, Reply, Server, random_prompt


@dataclass(frozen=True)
class Load:
    name: str
    users: int
    prompt_len: int
    output_len: int
    rate: Callable[["Load", list[Reply]], float]

    def tokens_per_second(self, server: Server, tokens: range = USUAL_TOKENS) -> float:
        prompts = [random_prompt(self.prompt_len, tokens) for _ in range(self.users)]
        with ThreadPoolExecutor(self.users) as pool:
            return self.rate(self, list(pool.map(lambda prompt: server.complete(prompt, self.output_len), prompts)))


def wall_time(replies: list[Reply]) -> float:
    return max(reply.chunk_times[-1] for reply in replies) - min(reply.sent for reply in replies)


def prompt_rate(load: Load, replies: list[Reply]) -> float:
    return load.users * load.prompt_len / wall_time(replies)


def output_rate(load: Load, replies: list[Reply]) -> float:
    return load.users * load.output_len / wall_time(replies)


def decode_rate(load: Load, replies: list[Reply]) -> float:
    return statistics.mean(reply.tokens_per_second for reply in replies)
