"""Runs `paceline bench` and `paceline plan`."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness import BINARY


def paceline(command, flags, *more, status=0, **environment):
    """Return the JSON result, or None if there is none, and all that was printed."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "result.json"
        arguments = [BINARY, command, "--json", file, *flags.split(), *map(str, more)]
        done = subprocess.run(
            arguments, capture_output=True, text=True, timeout=240, env=os.environ | environment, check=False
        )
        assert done.returncode == status and "panicked" not in done.stderr, done.stdout + done.stderr
        return json.loads(file.read_text()) if file.exists() else None, done.stdout + done.stderr


def bench(url, flags, *more, **options):
    return paceline("bench", f"--url {url} {flags}", *more, **options)


def warnings(run):
    return {warning["kind"] for warning in run["warnings"]}
