"""A stand-in for the Hugging Face Hub, on loopback."""

import contextlib
import hashlib
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

FIRST, SECOND = "c" * 40, "d" * 40


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, name = map(unquote, self.path.split("/")[-2:])
        hub.asked.append((self.command, name))
        hub.times[self.command, name].append(time.monotonic())
        hub.tokens.add(self.headers["Authorization"])
        time.sleep(hub.delay)
        faults = hub.faults[self.command, name]
        fault = faults.pop(0) if faults else None
        commit = hub.branches.get(revision, revision)
        hub.after_first_answer()
        if fault == "stall":
            self.rfile.read()
        elif isinstance(fault, tuple):
            self.answer(*fault)
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, {})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (hub.commits[commit] / name).exists():
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.send_file(commit, name, fault)

    do_GET = do_HEAD

    def send_file(self, commit, name, fault):
        hub = self.server
        content = (hub.commits[commit] / name).read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        if hub.storage and name.endswith(".safetensors"):
            linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(content), "X-Xet-Hash": digest}
            return self.answer(302, linked | {"X-Repo-Commit": commit, "Location": hub.storage + self.path})
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-")) if hub.takes_ranges else 0
        hub.ranges += [start] if start else []
        content = content[start:]
        self.answer(206 if start else 200, {"X-Repo-Commit": commit, "ETag": f'"{digest}"'}, len(content))
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if fault else content)
        if fault == "stall in the body":
            self.rfile.read()

    def answer(self, status, headers, length=0):
        self.send_response(status)
        for header in (headers | {"Content-Length": length}).items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(home, folder):
    """Serve `folder` as every repository. `faults` maps a method and a file to what its next requests meet."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as hub:
        hub.url, hub.cache = f"http://127.0.0.1:{hub.server_port}", home / "hub"
        hub.commits, hub.branches, hub.after_first_answer = {FIRST: folder}, {"main": FIRST}, lambda: None
        hub.token, hub.storage, hub.takes_ranges, hub.delay, hub.faults = None, None, True, 0, defaultdict(list)
        hub.asked, hub.times, hub.tokens, hub.ranges = [], defaultdict(list), set(), []
        hub.variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
