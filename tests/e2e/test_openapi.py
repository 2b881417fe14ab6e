"""The OpenAPI description against the server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PLAIN_TEMPLATE, ROOT, TINY, serving


def test_every_route_is_described(tiny):
    routes = re.findall(r'\.route\("(.*?)"', (ROOT / "crates/server/src/routes/mod.rs").read_text())
    assert {route.replace("*", "") for route in routes} == {*tiny.json("/openapi.json")["paths"], "/openapi.json"}


@pytest.mark.slow
def test_schemathesis_passes(tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "--config-file", ROOT / "schemathesis.toml", "run"]
    with serving(TINY, "--chat-template", PLAIN_TEMPLATE, "--max-model-len", 128, "--api-key", "k") as server:
        flags = ["--header", "Authorization: Bearer k", "--seed=1", "--max-examples=10"]
        subprocess.run([*command, f"{server.url}/openapi.json", *flags], cwd=tmp_path, check=True)
