#!/usr/bin/env python3
"""Prove and time a CUDA build on this machine's GPU: the kernel check, the reference answers, and an 8B Llama's speed.

Needs Python 3.10 or later with no packages, the folders bench and tests/data, and no network. Where vLLM is installed,
it serves the same shape and loads afterwards.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from client import Server, paceline_command, random_prompt, running
from loads import Load, decode_rate, output_rate, prompt_rate
from reference import TINY, TINY_CASES, TINY_DISTANCE, tiny_distance, tiny_request

FORMAT_VERSION = 1
LLAMA_8B = Path(__file__).resolve().parent / "llama-8b"
ROUNDS = 3
# For the 8B shape on an H100 SXM, whose data sheet gives 989 TFLOP/s in dense bfloat16.
H100_FLOPS_TARGET = 0.6 * 989e12
H100_DECODE_TARGETS = {"none": 170, "fp8": 280, "int4": 400}
# What TensorRT-LLM publishes for FP8 at 1,024 tokens in and 1,024 out.
H100_FP8_THROUGHPUT_TARGET = 15_000
# Of a layer's weights and of the head's. INT4 has a scale and a zero for every 32.
BYTES_PER_WEIGHT = {"none": (2, 2), "fp8": (1, 1), "int4": (4.625 / 8, 1)}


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


def work_per_token(config: dict[str, Any], prompt_len: int, quantization: str) -> tuple[float, float]:
    """The weight bytes that a decode step reads, and the arithmetic for each token of a prompt."""
    hidden, head_size, layers = config["hidden_size"], config["head_dim"], config["num_hidden_layers"]
    query_width, kv_width = (config[key] * head_size for key in ("num_attention_heads", "num_key_value_heads"))
    attention_in, rest = hidden * (query_width + 2 * kv_width), hidden * (query_width + 3 * config["intermediate_size"])
    in_layers, in_head = BYTES_PER_WEIGHT[quantization]
    step_bytes = in_layers * layers * (attention_in + rest) + in_head * config["vocab_size"] * hidden
    # The last layer of a prompt stops after attention.
    return step_bytes, 2 * (layers * attention_in + (layers - 1) * rest) + layers * 2 * prompt_len * query_width


def let_end(server: Server) -> None:
    """vLLM's workers keep the GPU if it is killed before it has stopped them."""
    os.kill(server.pid, signal.SIGTERM)
    deadline = time.monotonic() + 30
    while not os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline:
        time.sleep(0.1)


class Suite:
    """The loads for one shape. A simulator gets toy lengths and crowds."""

    def __init__(self, shape: Path, limits: dict[str, Any], quantization: str, flags: list[str]) -> None:
        self.shape, self.limits, self.quantization = shape, limits, quantization
        self.config = json.loads((shape / "config.json").read_text())
        unit, length, crowds = (8, 4, (1, 2, 4, 8)) if limits["simulated"] else (128, 1024, (1, 16, 64, 256))
        self.rounds = 1 if limits["simulated"] else ROUNDS
        self.decode = Load("decode, 1 user", 1, unit, 4 * unit, decode_rate)
        self.prompt = Load("prompt", 1, 32 * unit, 1, prompt_rate)
        self.short = [Load(f"{users} users", users, unit, 2 * unit, output_rate) for users in (unit // 4, unit)]
        self.sweep = [Load(f"{length}/{length} at {users}", users, length, length, output_rate) for users in crowds]
        ours = {"--load-format": "dummy", "--max-num-seqs": str(crowds[-1]), "--quantization": quantization}
        given = {flag.partition("=")[0].replace("_", "-") for flag in flags}
        self.flags = [word for pair in ours.items() if pair[0] not in given and pair[1] != "none" for word in pair]
        self.flags += flags

    def measure(self, server: Server, loads: list[Load]) -> dict[str, float]:
        tokens, rates = range(self.config["vocab_size"]), {}
        server.complete(random_prompt(loads[0].prompt_len, tokens), 8)
        for load in loads:
            rates[load.name] = statistics.median(load.tokens_per_second(server, tokens) for _ in range(self.rounds))
            print(f"{load.name:16} {load.prompt_len:5} in, {load.output_len:4} out {rates[load.name]:10.1f} tokens/s")
        return rates

    def time_paceline(self, binary: str) -> dict[str, float]:
        with running(paceline_command(binary, str(self.shape), self.flags, "cuda")) as server:
            rates = self.measure(server, [self.prompt, self.decode, *self.short, *self.sweep])
        step_bytes, token_flops = work_per_token(self.config, self.prompt.prompt_len, self.quantization)
        bandwidth, flops = rates[self.decode.name] * step_bytes, rates[self.prompt.name] * token_flops
        print(f"one user's decode reads {bandwidth / self.limits['bytes_per_second']:.0%} of the measured bandwidth")
        share = flops / self.limits["flops_per_second"]
        print(f"a prompt runs at {flops / 1e12:.3g} TFLOP/s, {share:.0%} of the measured bfloat16 limit")
        for name, target in self.h100_targets().items():
            applies = "H100" in self.limits["device"] and self.shape.resolve() == LLAMA_8B
            verdict = f"this is {rates[name] / target:.0%} of it" if applies else "it does not apply here"
            print(f"{name}: the target for 8B on an H100 is {target:,.0f} tokens/s; {verdict}")
        return rates

    def h100_targets(self) -> dict[str, float]:
        targets: dict[str, float] = {self.decode.name: H100_DECODE_TARGETS[self.quantization]}
        if self.quantization == "none":
            config = json.loads((LLAMA_8B / "config.json").read_text())
            targets[self.prompt.name] = H100_FLOPS_TARGET / work_per_token(config, 4096, "none")[1]
        if self.quantization == "fp8":
            targets[self.sweep[-1].name] = H100_FP8_THROUGHPUT_TARGET
        return targets

    def time_vllm(self, vllm: str | None, ours: dict[str, float]) -> dict[str, float] | None:
        if not vllm or self.quantization == "int4":
            reason = "it converts no weights to INT4 at load" if vllm else "it is not installed"
            print(f"\nvLLM is not timed, since {reason}; nothing here compares with it")
            return None
        print("\nvLLM, on the same shape and loads")
        serve = [vllm, "serve", str(self.shape), "--served-model-name", "m", "--host", "127.0.0.1"]
        try:
            with running([*serve, "--skip-tokenizer-init", *self.flags]) as server:
                try:
                    theirs = self.measure(server, self.sweep)
                finally:
                    let_end(server)
        except (SystemExit, OSError, ValueError) as failure:
            print(f"vLLM failed, so nothing here compares with it: {failure}")
            return None
        for name, rate in theirs.items():
            print(f"{name:16} Paceline runs at {ours[name] / rate:.2f} times vLLM's speed")
        return theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers that are timed.")
    parser.add_argument("binary", help="paceline, built with --features cuda")
    parser.add_argument("--shape", type=Path, default=LLAMA_8B, help="a folder with a config.json")
    parser.add_argument("--quantization", choices=list(H100_DECODE_TARGETS), default="none", help="of the weights")
    parser.add_argument("--vllm", default=shutil.which("vllm"), help="its command, if that is not on the PATH")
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
    suite = Suite(options.shape, checked, options.quantization, flags)
    rates = suite.time_paceline(options.binary)
    vllm_rates = suite.time_vllm(options.vllm, rates)
    print(f"on {checked['device']}" + (": a simulator, so no time here is a GPU's" if checked["simulated"] else ""))
    if options.json:
        results = {
            "check": checked,
            "reference_distance": worst,
            "shape": options.shape.name,
            "quantization": options.quantization,
            "tokens_per_second": rates,
            "h100_targets": suite.h100_targets(),
            "vllm_tokens_per_second": vllm_rates,
        }
        options.json.write_text(json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
