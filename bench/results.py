"""Runs `paceline bench` or `paceline plan`, and reads its result."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from client import Server


def url_of(server: Server) -> str:
    return f"http://127.0.0.1:{server.port}"


def runs_of(binary: str, command: str, server: Server, flags: Sequence[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "result.json"
        arguments = [binary, command, "--url", url_of(server), "--json", str(file), *flags]
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        return json.loads(file.read_text())["runs"]
