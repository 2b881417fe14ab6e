"""The stages that ask whether the answers are right."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from client import Server, let_end, paceline_command, running
from reference import TIE, TINY, TINY_DISTANCE, tiny_batch, tiny_distance

from .box import DATA, Box, sharing_flags
from .libraries import TOOLKIT
from .oracle import CASE_SECONDS, cases_of
from .report import describe_attention

# One for each kind of matmul comes first. A simulator gets only the first two.
MODELS = ["llama3", "llama3-fp8-channel", "llama3-fp8-block", "llama3-int4", "qwen3-moe", "gemma3", "qwen2", "qwen3"]
# Small, so that several servers share the card and prompts go in chunks.
TINY_FLAGS = ["--max-num-seqs", "8", "--max-num-batched-tokens", "96", "--kv-cache-tokens", "8192", "--no-autotune"]
# FP8 tensor cores round the inputs too, which transformers did not.
FP8_TIE = 0.6
FP8_DISTANCE = 0.15
READING_SECONDS = 1


def oracles(box: Box) -> None:
    for folder in (DATA / "ptx-oracle", DATA / "ptx-oracle-sm90"):
        waiting = list(cases_of(folder))
        counts: Counter[str] = Counter()
        while waiting:
            run = box.run_part("oracle", str(folder), *waiting)
            results = [json.loads(line) for line in run.stdout.splitlines()]
            if run.returncode > 0:
                raise RuntimeError(run.stderr.strip().rpartition("\n")[2])
            if run.returncode < 0 and len(results) < len(waiting):
                hung = run.returncode == -signal.SIGALRM
                detail = f"it did not end in {CASE_SECONDS} s" if hung else f"it died of signal {-run.returncode}"
                results.append({"name": waiting[len(results)], "status": "failed", "detail": detail})
            for result in results:
                name = result.pop("name")
                waiting.remove(name)
                counts[result["status"]] += 1
                box.record("oracles", folder.name, name, value=result)
                if result["status"] == "failed":
                    box.fail(f"{folder.name}, {name}: {result['detail']}")
        box.note(f"{folder.name}: " + ", ".join(f"{count} {status}" for status, count in counts.items()))


def run_check(box: Box, flag: str) -> Any:
    """`paceline check` writes its results as it goes, so it is stopped while there is still time to read them."""
    results = box.folder / f"{box.stage}.json"
    command = box.with_cuda([str(box.options.binary), "check", "--device", "cuda", "--json", str(results), flag])
    command += sharing_flags(box.options.gpus)
    try:
        with box.log("check").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True, timeout=box.seconds_left() - READING_SECONDS)
    except subprocess.TimeoutExpired:
        box.record("stages", box.stage, "status", value="cut short")
    except subprocess.CalledProcessError as failure:
        last_line = box.log("check").read_text(errors="replace").strip().rpartition("\n")[2]
        box.fail(f"`paceline check` exited with {failure.returncode}: {last_line}")
    return json.loads(results.read_text() or "null") if results.exists() else None


def candidates(box: Box) -> None:
    if checked := run_check(box, "--backends-only"):
        box.record("backends", value=checked["backends"])
        verdicts = Counter(trial["passed"] for backend in checked["backends"] for trial in backend["candidates"])
        box.note(f"{verdicts[True]} trials passed, {verdicts[False]} failed, and {verdicts[None]} did not run")


def check(box: Box) -> None:
    if checked := run_check(box, "--cached-backends"):
        box.record("check", value=checked)
        passed = sum(comparison["passed"] for comparison in checked["comparisons"])
        box.note(f"{passed} of {len(checked['comparisons'])} comparisons with the CPU passed")
        if checked.get("causal_attention"):
            box.note(describe_attention(checked))


def reference_cases(model: Path) -> list[dict[str, Any]]:
    return list(json.loads((model / "reference.json").read_text())["cases"])


def worst_distance(server: Server, cases: list[dict[str, Any]], tie: float) -> float:
    """All cases at once, and then again from the prefix cache."""
    return max(
        tiny_distance(case, reply, tie)
        for score_prompt in (True, False)
        for case, reply in zip(cases, tiny_batch(server.post, cases, score_prompt), strict=True)
    )


def references(box: Box) -> None:
    def compare(name: str) -> None:
        model = DATA / f"tiny-{name}"
        tie, allowed = (FP8_TIE, FP8_DISTANCE) if "fp8" in name else (TIE, TINY_DISTANCE)
        # Two GPUs can share most of the tiny models, and no more.
        heads = json.loads((model / "config.json").read_text()).get("num_attention_heads", 1)
        flags = [*TINY_FLAGS, *sharing_flags(2 if box.options.gpus > 1 and heads % 2 == 0 else 1)]
        with box.attempt(model.name), box.serve(model.name, model, flags) as server:
            worst = worst_distance(server, reference_cases(model), tie)
            box.record("references", model.name, value={"distance": worst, "allowed": allowed})
            if model == TINY:
                box.record("reference_distance", value=worst)
            print(f"{model.name:24} lies {worst:.4f} from transformers, and {allowed} is allowed")
            if not worst < allowed:
                box.fail(f"{model.name} lies {worst:.4f} from transformers, over {allowed}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare, MODELS[:2] if box.card.simulated else MODELS))


def sanitizer(box: Box) -> None:
    tool = shutil.which("compute-sanitizer") or shutil.which(TOOLKIT / "bin" / "compute-sanitizer")
    if not tool:
        return box.skip("compute-sanitizer is not installed")
    names = ["llama3"] if box.card.simulated else ["llama3", "llama3-fp8-channel", "qwen3-moe"]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: sanitize(box, tool, DATA / f"tiny-{name}"), names))


def sanitize(box: Box, tool: str, model: Path) -> None:
    findings = box.log(f"{model.name} findings")
    pid_file = box.folder / f"{model.name}.pid"
    command = [
        *(tool, "--tool", "memcheck", "--target-processes", "all", "--report-api-errors", "no"),
        *("--print-limit", "5", "--log-file", str(findings)),
        # The tool gives its count when the server exits, so the server itself must be told to stop.
        *("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(pid_file)),
        *paceline_command(str(box.options.binary), str(model), TINY_FLAGS, "cuda"),
    ]
    with box.attempt(model.name):
        try:
            with running(box.with_cuda(command), box.log(model.name)) as server:
                worst_distance(server, reference_cases(model)[:3], FP8_TIE)
                os.kill(int(pid_file.read_text()), signal.SIGTERM)
                let_end(server)
        except SystemExit:
            if findings.exists() and b"Device not supported" in findings.read_bytes():
                return box.skip("compute-sanitizer does not support this device")
            raise
        counts = re.findall(rb"ERROR SUMMARY: (\d+) error", findings.read_bytes())
        if not counts:
            raise RuntimeError("compute-sanitizer gave no count of errors")
        errors = sum(map(int, counts))
        box.record("sanitizer_errors", model.name, value=errors)
        (box.fail if errors else box.note)(f"{model.name} has {errors} memory errors")
