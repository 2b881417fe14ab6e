#!/usr/bin/env python3
"""Run two small lm-eval tasks through /v1/completions, and again on transformers, and compare each answer."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from client import paceline_command, running

QUESTIONS = 40
METRICS = {"choose": "acc", "write": "exact_match"}
# For a word's summed log-probability. The reference tests allow the same for a token.
MOST_DISTANCE = 0.03


def write_tasks(folder: Path) -> None:
    """Both ask for the next word in a sentence of alice.txt."""
    text, rng = Path(__file__).with_name("alice.txt").read_text(), random.Random(1)
    cases = rng.sample(re.findall(r"((?:[A-Za-z,]+ ){14}[a-z]+) ([a-z]{4,}) ", text), QUESTIONS)
    words = sorted({word for _, word in cases})
    with (folder / "data.jsonl").open("w") as file:
        for start, word in cases:
            choices = sorted([word, *rng.sample([other for other in words if other != word], 3)])
            print(json.dumps({"start": start, "word": word, "choices": choices, "at": choices.index(word)}), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}}}
    tasks: dict[str, dict[str, Any]] = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "at"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "word",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3, "do_sample": False},
            "filter_list": [
                {"name": "none", "filter": [{"function": "regex", "regex_pattern": r"\w+"}, {"function": "take_first"}]}
            ],
        },
    }
    for name, task in tasks.items():
        task |= {"task": name, "test_split": "test", "doc_to_text": "start", "metric_list": [{"metric": METRICS[name]}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task | data))


def evaluate(program: str, folder: Path, kind: str, arguments: str) -> dict[str, list[Any]]:
    command = [program, "run", "--model", kind, "--model_args", arguments, "--tasks", ",".join(METRICS)]
    command += ["--include_path", str(folder), "--batch_size=8", "--device=cpu", "--log_samples"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([*command, "--output_path", str(folder / kind)], env=environment, check=True)
    files = {name: next((folder / kind).rglob(f"samples_{name}_*")) for name in METRICS}
    return {name: [json.loads(line) for line in file.read_text().splitlines()] for name, file in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model", help="a model's folder")
    parser.add_argument("--lm-eval", default="lm_eval", help="that program, installed as lm-eval[api,hf]")
    parser.add_argument("--binary", default="target/release/paceline")
    options, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        with running(paceline_command(options.binary, options.model, flags)) as server:
            arguments = f"model=m,base_url=http://127.0.0.1:{server.port}/v1/completions,tokenizer={options.model}"
            ours = evaluate(options.lm_eval, Path(folder), "local-completions", arguments)
        theirs = evaluate(options.lm_eval, Path(folder), "hf", f"pretrained={options.model},dtype=float32")

    agree = True
    for name, metric in METRICS.items():
        own, other = ([sample[metric] for sample in samples[name]] for samples in (ours, theirs))
        print(f"{name}: {sum(own):.0f} of {QUESTIONS} right; with transformers, {sum(other):.0f}")
        agree &= own == other
    own, other = (
        [float(choice[0][0]) for sample in side["choose"] for choice in sample["resps"]] for side in (ours, theirs)
    )
    distance = statistics.mean(abs(one - two) for one, two in zip(own, other, strict=True))
    print(f"mean distance of the log-probabilities: {distance:.4f}")
    if not agree or distance > MOST_DISTANCE:
        sys.exit("the two differ")


if __name__ == "__main__":
    main()
