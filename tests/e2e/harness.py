"""Starts the real binary, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "paceline"
SIMULATED = ROOT / "scripts" / "gpu-sim"
DATA = ROOT / "tests" / "data"
TINY = DATA / "tiny-llama3"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIVERS = [{"role": "user", "content": "Name three rivers."}]
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
COUNTING = "one, two, three, four,"


class Server:
    def __init__(self, url, start_log, process, log_file):
        self.url, self.start_log, self.process, self.log = url, start_log, process, log_file.read_text
        self.address = ("127.0.0.1", int(url.rsplit(":", 1)[1]))
        self.client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)

    def request(self, path, body=None, method=None):
        """Return the status and the body's text. `body` is JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, method=method), timeout=120) as r:
                return r.status, r.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def exchange(self, method, path, body=None, **headers):
        """Return the response, with its body as `text`. In a header's name, `_` stands for `-`."""
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=120)) as link:
            link.request(method, path, body and json.dumps(body), {k.replace("_", "-"): v for k, v in headers.items()})
            response = link.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, **fields):
        return self.json("/v1/completions", {"prompt": prompt, "temperature": 0, **fields})

    def chat(self, messages, **fields):
        return self.json("/v1/chat/completions", {"messages": messages, "temperature": 0, **fields})

    def render(self, messages, **fields):
        return self.json("/v1/chat/completions/render", {"messages": messages, **fields})["token_ids"]

    def stream(self, path, **fields):
        status, text = self.request(path, {"temperature": 0, "stream": True, **fields})
        assert status == 200, text
        *chunks, done = [event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n")]
        chunks = [chunk for chunk in chunks if not chunk.startswith(":")]
        assert done == "[DONE]"
        return [json.loads(chunk) for chunk in chunks]

    def weight_bytes(self):
        return int(re.search(r"the weights take .* \((\d+) bytes\)", self.start_log)[1])

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        return value


@contextlib.contextmanager
def serving(model, *flags, binary=BINARY, **environment):
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as stderr:
        command = [binary, "serve", model, "--port", "0", "--served-model-name", "m", *map(str, flags)]
        process = subprocess.Popen(command, stderr=stderr, env=os.environ | environment)
        try:
            while not (ready := re.search(r'serving on ([^\s"]+).*\n', Path(log.name).read_text())):
                assert process.poll() is None, log.read()
                time.sleep(0.01)
            yield Server(ready[1], ready.string, process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def refusal(*arguments, binary=BINARY, **environment):
    """Return the message of a start that must fail."""
    command = [binary, "serve", *map(str, arguments)]
    command += [] if "--port" in command else ["--port", "0"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=os.environ | environment, check=False
    )
    assert result.returncode in (1, 2) and "panicked" not in result.stderr, result.stderr
    return result.stderr


def program(name):
    """A test that needs a missing program is skipped, but fails in CI."""
    return shutil.which(name) or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on PATH")


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(attempt, patience=60):
    """Return the first result that is true. A connection that fails counts as false."""
    deadline = time.monotonic() + patience
    while True:
        with contextlib.suppress(OSError):
            if result := attempt():
                return result
        assert time.monotonic() < deadline
        time.sleep(0.05)


def variant(source, folder, **changes):
    """Link a model's files into `folder`. Each of `changes` updates the JSON file of that name; `None` drops a key."""
    folder.mkdir(exist_ok=True)
    for file in source.iterdir():
        if file.stem in changes:
            fields = json.loads(file.read_text()) | changes[file.stem]
            (folder / file.name).write_text(
                json.dumps({key: value for key, value in fields.items() if value is not None})
            )
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


def replace(path, content):
    """Write a file of a variant without touching the original."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def scores(server, prompt=tuple(position * position % 251 for position in range(60))):
    """The log-probability of each token of a prompt, from the second on."""
    return server.complete(prompt, max_tokens=1, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][
        1:-1
    ]


def answer(reply):
    """All of a reply that must not depend on the traffic."""
    return [(choice["text"], choice["logprobs"], choice["finish_reason"]) for choice in reply["choices"]]
