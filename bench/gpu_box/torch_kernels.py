"""Times PyTorch's matmul and attention on the shapes that `paceline check` times, and in the same way.

usage: torch_kernels.py cuda|cpu NAME...

The names are those of the check's timings. It prints a JSON line for each that PyTorch has a match for. `cpu` goes
with the simulator's toy sizes.
"""

import importlib
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

torch: Any = importlib.import_module("torch")
Call = Callable[[], Any]


@dataclass(frozen=True)
class Sizes:
    """As in kernels/src/check/speed.rs."""

    device: str
    hidden: int
    inner: int
    vocab: int
    query_heads: int
    kv_heads: int
    head_size: int
    working_bytes: int
    """Repeats rotate through this much data, so that the L2 cache does not help."""

    def matrix(self, name: str) -> tuple[int, int]:
        return {
            "qkv": ((self.query_heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "attention output": (self.hidden, self.query_heads * self.head_size),
            "gate and up": (2 * self.inner, self.hidden),
            "down": (self.hidden, self.inner),
            "logits": (self.vocab, self.hidden),
        }[name]

    def random(self, *shape: int) -> Any:
        return torch.randn(*shape, device=self.device, dtype=torch.bfloat16)

    def copies(self, size: int) -> range:
        return range(-(-self.working_bytes // size))


LLAMA_8B = Sizes("cuda", 4096, 14336, 128_256, 32, 8, 128, 512 << 20)
TOY = Sizes("cpu", 128, 256, 512, 2, 1, 64, 128 << 10)


def matmuls(sizes: Sizes, name: str, rows: int, fp8: bool) -> list[Call]:
    """Only the product: Paceline's time also covers quantising the input, and the activation after gate and up."""
    outputs, inputs = sizes.matrix(name)
    values = sizes.random(rows, inputs)
    weights = [sizes.random(outputs, inputs) for _ in sizes.copies(outputs * inputs * (1 if fp8 else 2))]
    if not fp8:
        return [partial(torch.nn.functional.linear, values, weight) for weight in weights]
    scales = {
        "scale_a": torch.ones(rows, 1, device=sizes.device),
        "scale_b": torch.ones(1, outputs, device=sizes.device),
    }
    multiply = partial(torch._scaled_mm, values.to(torch.float8_e4m3fn), **scales, out_dtype=torch.bfloat16)
    return [partial(multiply, weight.to(torch.float8_e4m3fn).t()) for weight in weights]


def attentions(sizes: Sizes, sequences: int, tokens: int, context: int) -> list[Call]:
    """On keys and values in one piece. Paceline's are paged, and its time covers rotary and the cache write."""
    queries = sizes.random(sequences, sizes.query_heads, tokens, sizes.head_size)
    shape = (sequences, sizes.kv_heads, context, sizes.head_size)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=tokens > 1, enable_gqa=True)
    copies = sizes.copies(4 * sequences * sizes.kv_heads * context * sizes.head_size)
    return [partial(attend, queries, sizes.random(*shape), sizes.random(*shape)) for _ in copies]


def calls_for(sizes: Sizes, name: str) -> list[Call]:
    if match := re.fullmatch(r"(FP8 )?matmul, (.+), (\d+) tokens", name):
        return matmuls(sizes, match[2], int(match[3]), fp8=bool(match[1]))
    if match := re.fullmatch(r"attention, (\d+) x (\d+) tokens at (\d+)", name):
        return attentions(sizes, *map(int, match.groups()))
    return []


def seconds_for_one(calls: list[Call], on_gpu: bool, samples: int = 5) -> float:
    """On a GPU, a graph replays the calls, so that launching them costs nothing."""

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    replay: Call = run_all
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        replay = graph.replay

    def sample() -> float:
        started = time.perf_counter()
        for _ in range(samples):
            replay()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / samples / len(calls)

    sample()
    return statistics.median(sample() for _ in range(samples))


def main(device: str, names: list[str]) -> None:
    sizes = LLAMA_8B if device == "cuda" else TOY
    for name in names:
        result: dict[str, Any] = {"kernel": name, "seconds": None, "error": None}
        try:
            if not (calls := calls_for(sizes, name)):
                continue
            result["seconds"] = seconds_for_one(calls, device == "cuda")
        except (RuntimeError, ValueError, TypeError) as error:
            result["error"] = str(error)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
