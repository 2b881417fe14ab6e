"""The results so far, and their JSON file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Update:
    """Sets the field at `path`, or appends to the list there."""

    path: tuple[str, ...]
    value: Any
    appends: bool = False


class Report:
    def __init__(self, file: Path, quantization: str, stages: list[str]) -> None:
        self.file = file
        self.fields: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "device": None,
            "stages": {name: {"status": "not run", "seconds": None, "errors": [], "notes": []} for name in stages},
            "oracles": {},
            "backends": [],
            "references": {},
            "sanitizer_errors": {},
            "runs": [],
            "profile": [],
            "pytorch": [],
            "logs": {},
            # All that version 1 had.
            "check": None,
            "reference_distance": None,
            "shape": None,
            "quantization": quantization,
            "tokens_per_second": {},
            "h100_targets": {},
            "vllm_tokens_per_second": None,
        }

    @classmethod
    def read(cls, file: Path) -> "Report":
        """Of either version."""
        fields = json.loads(file.read_text(encoding="utf-8-sig"))
        if fields["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format_version is {fields['format_version']}, and this script knows 1 and 2")
        report = cls(file, fields["quantization"], [])
        report.fields |= fields
        return report

    def apply(self, update: Update) -> None:
        *parents, key = update.path
        fields = self.fields
        for parent in parents:
            if fields.get(parent) is None:
                fields[parent] = {}
            fields = fields[parent]
        if update.appends:
            fields[key].append(update.value)
        else:
            fields[key] = update.value

    def save(self) -> None:
        """By renaming, so that a run that is killed leaves a whole file."""
        file = self.file.resolve()
        draft = file.with_name(f".{file.name}.part") if file.is_file() else self.file
        draft.write_text(json.dumps(self.fields, indent=1) + "\n")
        if draft != self.file:
            draft.replace(file)

    def passed(self) -> bool:
        return all(stage["status"] in ("passed", "skipped") for stage in self.fields["stages"].values())

    def summary(self) -> str:
        """Short enough for the end of a terminal."""
        if self.fields["format_version"] == 1:
            return first_format_summary(self.fields)
        lines = [describe_run(run) for run in self.fields["runs"]]
        if (self.fields["check"] or {}).get("causal_attention"):
            lines.append(describe_attention(self.fields["check"]))
        lines.append("")
        for name, stage in self.fields["stages"].items():
            remark = (stage["errors"] or stage["notes"] or [""])[0].partition("\n")[0][:160]
            lines.append(f"{name:11} {stage['status']:9} {stage['seconds'] or 0:5.0f} s  {remark}".rstrip())
        if device := self.fields["device"]:
            lines.append(describe_device(device["name"], device["simulated"]))
        return "\n".join(lines)


def first_format_summary(fields: dict[str, Any]) -> str:
    rates = {"Paceline": fields["tokens_per_second"], "vLLM": fields["vllm_tokens_per_second"] or {}}
    lines = [
        f"{server:8} {fields['shape']}, quantization {fields['quantization']}: {load:18} {rate:9,.1f} tokens/s"
        for server, by_load in rates.items()
        for load, rate in by_load.items()
    ]
    return "\n".join([*lines, describe_device(fields["check"]["device"], fields["check"]["simulated"])])


def describe_device(name: str, simulated: bool) -> str:
    return f"\non {name}" + (": a simulator, so no time here is a GPU's" if simulated else "")


def describe_attention(checked: dict[str, Any]) -> str:
    """From the results of `paceline check`."""
    attention = checked["causal_attention"]
    rate, goal = attention["flops_per_second"] / 1e12, attention["h100_target"] / 1e12
    line = f"causal attention over {attention['tokens']:,} tokens: {rate:,.1f} TFLOP/s"
    return f"{line}, {rate / goal:.0%} of the goal of {goal:,.0f}" if "H100" in checked["device"] else line


def describe_run(run: dict[str, Any]) -> str:
    model = run["shape"] if run["layers"] == run["layers_in_full"] else f"{run['layers']} layers of {run['shape']}"
    weights = "16-bit" if run["quantization"] == "none" else run["quantization"]
    setup = f"{run['server']}, {model}, {weights}"
    setup += f", {run['gpus']} GPUs" if run.get("gpus", 1) > 1 else ""
    setup += ", fp8 cache" if run["kv_cache_dtype"] == "fp8" else ""
    setup += "".join(f", {name}={value}" for name, value in run["environment"].items())
    line = f"{setup:52} {run['load']:18} {run['tokens_per_second']:9,.1f} tokens/s"
    if run["h100_goal"]:
        line += f", {run['tokens_per_second'] / run['h100_goal']:.0%} of the goal of {run['h100_goal']:,.0f}"
    if run["bandwidth_share"]:
        line += f", {run['bandwidth_share']:.0%} of a copy's bandwidth"
    if run["paceline_speedup"]:
        line += f"; Paceline runs at {run['paceline_speedup']:.2f} times that"
    return line
