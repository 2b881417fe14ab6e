#!/usr/bin/env python3
"""Prove and time a CUDA build on this machine's GPU: the kernel check, the reference answers, and an 8B Llama's speed.

Needs Python 3.10 or later with no packages, the folders bench and tests/data, and no network.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from client import paceline_command, random_prompt, running
from loads import Load, decode_rate, output_rate, prompt_rate
from reference import TINY, TINY_CASES, TINY_DISTANCE, tiny_distance, tiny_request

FORMAT_VERSION = 1
LLAMA_8B = Path(__file__).resolve().parent / "llama-8b"
ROUNDS = 3
# For the 8B shape on an H100 SXM, whose data sheet gives 989 TFLOP/s in dense bfloat16.
H100_DECODE_TARGET, H100_FLOPS_TARGET = 170, 0.6 * 989e12


def check(binary: str) -> Any:
    with tempfile.NamedTemporaryFile("r") as results:
        subprocess.run([binary, "check", "--device", "cuda", "--json", results.name], check=False)
        return json.loads(results.read() or "null") or sys.exit("`paceline check` gave no results")


def reference_distance(binary: str) -> float:
    """All cases at once and in small chunks, and then again from the prefix cache."""
    requests = [(case, tiny_request(case, score_prompt)) for score_prompt in (True, False) for case in TINY_CASES]
    with (
        running(paceline_command(binary, str(TINY), ["--max-num-batched-tokens", "96"], "cuda")) as server,
        ThreadPoolExecutor(len(TINY_CASES)) as pool,
    ):
        return max(pool.map(lambda pair: tiny_distance(pair[0], server.post("/v1/completions", pair[1])), requests))


def work_per_token(config: dict[str, Any], prompt_len: int) -> tuple[float, float]:
    """The weight bytes that a decode step reads, and the arithmetic for each token of a prompt."""
    hidden, head_size, layers = config["hidden_size"], config["head_dim"], config["num_hidden_layers"]
    query_width, kv_width = (config[key] * head_size for key in ("num_attention_heads", "num_key_value_heads"))
    attention_in, rest = hidden * (query_width + 2 * kv_width), hidden * (query_width + 3 * config["intermediate_size"])
    step_bytes = 2 * (layers * (attention_in + rest) + config["vocab_size"] * hidden)
    # The last layer of a prompt stops after attention.
    return step_bytes, 2 * (layers * attention_in + (layers - 1) * rest) + layers * 2 * prompt_len * query_width


def speed(binary: str, shape: Path, limits: dict[str, Any], flags: list[str]) -> dict[str, float]:
    config = json.loads((shape / "config.json").read_text())
    # A simulator gets a sixteenth of each length.
    unit = 8 if limits["simulated"] else 128
    decode, prompt = (
        Load("decode, 1 user", 1, unit, 4 * unit, decode_rate),
        Load("prompt", 1, 32 * unit, 1, prompt_rate),
    )
    crowds = [Load(f"{users} users", users, unit, 2 * unit, output_rate) for users in (unit // 4, unit)]
    tokens, rates = range(config["vocab_size"]), {}
    with running(paceline_command(binary, str(shape), ["--load-format", "dummy", *flags], "cuda")) as server:
        server.complete(random_prompt(prompt.prompt_len, tokens), 8)
        for load in [decode, prompt, *crowds]:
            rates[load.name] = statistics.median(load.tokens_per_second(server, tokens) for _ in range(ROUNDS))
            print(f"{load.name:16} {load.prompt_len:5} in, {load.output_len:4} out {rates[load.name]:10.1f} tokens/s")

    step_bytes, token_flops = work_per_token(config, prompt.prompt_len)
    bandwidth, flops = rates[decode.name] * step_bytes, rates[prompt.name] * token_flops
    print(f"one user's decode reads {bandwidth / limits['bytes_per_second']:.0%} of the measured bandwidth")
    print(
        f"a prompt runs at {flops / 1e12:.3g} TFLOP/s, {flops / limits['flops_per_second']:.0%} of the measured limit"
    )
    if "H100" in limits["device"] and shape == LLAMA_8B:
        print(
            f"of the H100 targets: decode {rates[decode.name] / H100_DECODE_TARGET:.0%}, prompt {flops / H100_FLOPS_TARGET:.0%}"
        )
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server that is timed.")
    parser.add_argument("binary", help="paceline, built with --features cuda")
    parser.add_argument("--shape", type=Path, default=LLAMA_8B, help="a folder with a config.json")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options, flags = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    checked = check(options.binary)
    if not checked["passed"] or not checked["timings"]:
        sys.exit("the check failed, so nothing more is measured")
    worst = reference_distance(options.binary)
    print(f"\nlargest mean distance from the reference: {worst:.4f}, and {TINY_DISTANCE} is allowed\n")
    if not worst < TINY_DISTANCE:
        sys.exit("the answers are wrong, so their speed is not measured")
    rates = speed(options.binary, options.shape, checked, flags)
    print(f"on {checked['device']}" + (": a simulator, so no time here is a GPU's" if checked["simulated"] else ""))
    if options.json:
        results = {
            "check": checked,
            "reference_distance": worst,
            "shape": options.shape.name,
            "tokens_per_second": rates,
        }
        options.json.write_text(json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
