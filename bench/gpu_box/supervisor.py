"""Runs each stage in a process group of its own, so that no failure or hang in it can stop the rest."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from .box import Box

# How long killed processes get to release the GPU. One that is stuck in the driver is left behind.
EXIT_SECONDS = 4
# Kept back for that, and for the summary.
CLOSING_SECONDS = 10
LOG_TAIL_BYTES = 6000


@dataclass(frozen=True)
class Stage:
    name: str
    weight: float
    """About its seconds on an H100."""
    run: Callable[[Box], None]
    least_seconds: float = 0
    """For a stage without which the others cannot run."""


def time_allowed(stages: list[Stage], seconds_left: float) -> float:
    """For the first stage: up to twice its share, as long as each later one keeps half of its own."""
    share = seconds_left * stages[0].weight / sum(stage.weight for stage in stages)
    return max(min(2 * share, (seconds_left + share) / 2), min(stages[0].least_seconds, seconds_left))


def run_stages(stages: list[Stage], box: Box, end: float) -> None:
    for index, stage in enumerate(stages):
        started = time.monotonic()
        seconds = time_allowed(stages[index:], end - CLOSING_SECONDS - started)
        if seconds <= 0:
            return
        print(f"\n== {stage.name}, in at most {seconds:.0f} s")
        box.begin(stage.name, started + seconds)
        record = box.report.fields["stages"][stage.name]
        record["status"] = "running"
        box.report.save()
        finished = False
        try:
            finished = supervise(stage, box)
        finally:
            if record["status"] == "running":
                record["status"] = "passed" if finished else "cut short"
            if record["errors"] and finished:
                record["status"] = "failed"
            record["seconds"] = round(time.monotonic() - started, 1)
            for log in sorted(box.log_folder.iterdir()):
                tail = log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace")
                box.report.fields["logs"][f"{stage.name}/{log.stem}"] = tail
            box.report.save()
        print(f"{stage.name}: {record['status']}")


def supervise(stage: Stage, box: Box) -> bool:
    """Saves each result as it comes. Returns whether the stage ended in its time."""
    updates, sender = Pipe(duplex=False)
    # This process never opens the GPU and has no threads, so it can fork.
    child = os.fork()
    if child == 0:
        updates.close()
        run_in_child(stage, box, sender)
    try:
        os.setpgid(child, child)
        sender.close()
        while (seconds := box.seconds_left()) > 0 and updates.poll(seconds):
            update = updates.recv()
            if update is None:
                return True
            box.report.apply(update)
            box.report.save()
        return False
    except EOFError:
        box.report.fields["stages"][stage.name]["errors"].append("the stage's process died")
        return True
    finally:
        kill_group(child)


def run_in_child(stage: Stage, box: Box, sender: Connection) -> NoReturn:
    try:
        os.setpgid(0, 0)
        box.send = sender.send
        with box.attempt(stage.name):
            stage.run(box)
        sender.send(None)
    finally:
        os._exit(0)


def kill_group(leader: int) -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    with contextlib.suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.killpg(leader, signal.SIGKILL)
            time.sleep(0.02)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(leader, os.WNOHANG)
