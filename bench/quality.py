#!/usr/bin/env python3
"""The perplexity of each precision on a text, beside llama.cpp's on the same tokens."""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from client import THREADS, Server, paceline_command, running

# As in llama-perplexity: the second half of each window is scored.
WINDOW = 512
PRECISIONS = {
    "bf16": [],
    "FP8 weights": ["--quantization", "fp8"],
    "FP8 KV cache": ["--kv-cache-dtype", "fp8"],
    "INT4 weights": ["--quantization", "int4"],
}
GGUF_TYPES = ("F16", "Q4_0")


def perplexity(server: Server, text: str, windows: int) -> float:
    # Nearly no token is longer than this.
    pieces = [text[start : start + WINDOW * 8] for start in range(0, windows * WINDOW * 8, WINDOW * 8)]
    tokens = server.post("/tokenize", {"prompt": "".join(pieces)})["tokens"]
    if len(tokens) < windows * WINDOW:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {windows} windows need {windows * WINDOW}")
    scores: list[float] = []
    for start in range(0, windows * WINDOW, WINDOW):
        body = {"prompt": tokens[start : start + WINDOW], "echo": True, "logprobs": 0, "max_tokens": 1}
        scores += server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][WINDOW // 2 + 1 : -1]
    return math.exp(-statistics.mean(scores))


def peer_perplexity(folder: Path, kind: str, text: str, windows: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        command = [str(folder / "peer/bin/llama-perplexity"), "-m", str(folder / f"{kind}.gguf"), "-f", file.name]
        command += ["-t", THREADS, "-c", str(WINDOW), "--chunks", str(windows)]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    (estimate,) = re.findall(r"Final estimate: PPL = ([\d.]+)", output)
    return float(estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what prepare.sh has filled")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--binary", default="target/release/paceline")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig")

    def ours(flags: list[str]) -> float:
        with running(paceline_command(options.binary, str(options.folder / "model"), flags)) as server:
            return perplexity(server, text, options.windows)

    for server, results in [
        ("paceline", ((name, ours(flags)) for name, flags in PRECISIONS.items())),
        ("llama.cpp", ((kind, peer_perplexity(options.folder, kind, text, options.windows)) for kind in GGUF_TYPES)),
    ]:
        first = None
        for name, value in results:
            first = first or value
            print(f"{server:10} {name:14} {value:7.3f}  {value / first - 1:+6.1%}", flush=True)


if __name__ == "__main__":
    main()
