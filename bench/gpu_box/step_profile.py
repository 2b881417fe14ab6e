"""Where one step's time goes, by kernel."""

import json
from dataclasses import replace
from typing import Any

from .box import Box
from .shapes import dense_folder, headline_model
from .speed import NO_DEPENDENT_LAUNCH, serving
from .workloads import Sizes, pool_tokens, unstreamed_rate


def profile(box: Box) -> None:
    model = headline_model(box, dense_folder(box))
    sizes = Sizes(box)
    file = box.folder / "steps.jsonl"
    # A dependent kernel's time would include its wait for the one before.
    environment = {**NO_DEPENDENT_LAUNCH, "PACELINE_KERNEL_PROFILE": str(file)}
    with serving(box, model, sizes.most_users, environment) as server:
        crowd = min(sizes.most_users // 4, pool_tokens(server) // (2 * sizes.length + 16))
        for users in sorted({1, max(1, crowd)}):
            seen = len(file.read_text().splitlines())
            # Long enough for the first user to be decoding still when the last has begun.
            unstreamed_rate(server, replace(sizes.saturated(users), output_len=users + 8), model)
            steps = [json.loads(line) for line in file.read_text().splitlines()[seen:]]
            if users == 1:
                record_step(box, "a prompt", [max(steps, key=lambda step: step["rows"])])
            record_step(box, f"decode, {users} at once", [step for step in steps if step["rows"] == users])


def record_step(box: Box, name: str, steps: list[dict[str, Any]]) -> None:
    """The one of median length."""
    if not steps:
        return box.note(f"no step was {name}")
    step = sorted(steps, key=lambda step: step["seconds"])[len(steps) // 2]
    kernels = sorted(step["kernels"], key=lambda kernel: -kernel["seconds"])
    box.record("profile", value={"step": name, **step, "kernels": kernels}, appends=True)
    print(f"{name}: {step['rows']} rows in {step['seconds'] * 1e3:.2f} ms")
    for kernel in kernels[:6]:
        print(f"    {kernel['seconds'] / step['seconds']:4.0%} {kernel['launches']:4} x {kernel['kernel']}")
