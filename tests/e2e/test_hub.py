"""Fetching a model, from a stand-in for the Hugging Face Hub."""

import hashlib
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import BINARY, TINY, eventually, refusal, scores, serving, started
from huggingface_hub import hf_hub_download

MODEL, WEIGHTS = "owner/tiny", "model.safetensors"


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = TINY / self.path.rsplit("/", 1)[1]
        content = file.read_bytes() if file.exists() else b""
        is_let_in = not self.server.token or self.headers["Authorization"] == f"Bearer {self.server.token}"
        self.server.asked.append((self.command, file.name))
        self.send_response(401 if not is_let_in else 200 if content else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", len(content) if is_let_in else 0)
        self.end_headers()
        return content if is_let_in else b""

    def do_GET(self):
        content = self.do_HEAD()
        fault = self.server.faults.pop() if self.server.faults and self.path.endswith(WEIGHTS) else None
        self.wfile.write(content[: len(content) // 2] if fault else content)
        if fault == "stall":
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as hub:
        hub.token, hub.faults, hub.asked, hub.cache = None, [], [], tmp_path / "hub"
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(hub.cache)}
        hub.variables |= {"HF_HUB_DOWNLOAD_TIMEOUT": "1", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_gated_model_needs_its_token_once_and_then_no_network(hub):
    hub.token = "hf_secret"
    message = refusal(MODEL, **hub.variables, HF_TOKEN="hf_wrong")
    assert "HF_TOKEN" in message and "hf_wrong" not in message
    assert "HF_HUB_OFFLINE" in refusal(MODEL, **hub.variables | {"HF_HUB_OFFLINE": "1"})
    with serving(MODEL, **hub.variables, HF_TOKEN=hub.token) as server:
        assert hub.token not in server.log()
    hub.asked.clear()
    for offline in "01":
        with serving(MODEL, **hub.variables | {"HF_HUB_OFFLINE": offline}):
            assert hub.asked == []
    cached = hf_hub_download(MODEL, WEIGHTS, cache_dir=hub.cache, local_files_only=True)
    assert Path(cached).read_bytes() == (TINY / WEIGHTS).read_bytes()


def test_what_python_has_cached_is_used_and_what_it_has_not_is_fetched(hub):
    for file in ["config.json", "tokenizer.json", WEIGHTS]:
        hf_hub_download(MODEL, file, cache_dir=hub.cache, endpoint=hub.url)
    hub.asked.clear()
    with serving(MODEL, **hub.variables):
        fetched = {file for method, file in hub.asked if method == "GET"}
        assert fetched == {"tokenizer_config.json", "generation_config.json"}


def test_a_download_that_breaks_or_stalls_is_tried_again(hub, tiny, tmp_path):
    hub.faults = ["cut", "stall"]
    with serving(MODEL, "--download-dir", tmp_path / "chosen", **hub.variables) as server:
        assert scores(server) == scores(tiny) and list(tmp_path.glob(f"chosen/**/{WEIGHTS}"))
    hub.faults = ["cut"] * 9
    assert f"cannot fetch {WEIGHTS}" in refusal(MODEL, **hub.variables)


def test_a_start_that_was_killed_in_a_download_leaves_nothing_broken(hub, tiny):
    hub.faults = ["stall"]
    variables = hub.variables | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with started(BINARY, "serve", MODEL, "--port", 0, env=variables, stderr=subprocess.DEVNULL):
        eventually(lambda: ("GET", WEIGHTS) in hub.asked and list(hub.cache.glob("**/*.incomplete")))
    assert "HF_HUB_OFFLINE" in refusal(MODEL, **hub.variables | {"HF_HUB_OFFLINE": "1"})
    with serving(MODEL, **hub.variables) as server:
        assert scores(server) == scores(tiny)
