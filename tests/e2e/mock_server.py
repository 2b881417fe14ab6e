"""An OpenAI-compatible server with known timings and chosen quirks. A word is a token."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE_TOKENS = 5


@dataclass
class Exchange:
    body: dict
    key: str
    arrived: float
    # When each chunk with tokens was really written, and how many it had.
    writes: list = field(default_factory=list)

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]

    @property
    def max_tokens(self):
        return self.body.get("max_tokens") or self.body["max_completion_tokens"]


@dataclass
class Mock:
    ttft: float = 0.0
    gap: float = 0.0
    tokens_per_chunk: int = 1
    empty_first_chunk: bool = False
    usage: bool = True
    newline: str = "\n"
    word: str = " tok"
    routes: tuple = ("/v1/models", "/v1/completions", "/v1/chat/completions")
    refused_fields: tuple = ()
    slots: int = 1000
    # How the nth reply of over two tokens goes wrong halfway: error, cut, drop, hang, or None.
    fault: object = lambda number: None
    url: str = ""
    exchanges: list = field(default_factory=list)

    def measured(self, max_tokens):
        return [exchange for exchange in self.exchanges if exchange.max_tokens == max_tokens]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path.split("?")[0] not in self.server.mock.routes:
            return self.answer(404, {"detail": "Not Found"})
        self.answer(200, {"data": [{"id": "mock", "max_model_len": 4096}]})

    def do_POST(self):
        mock, body = self.server.mock, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        exchange = Exchange(body, self.headers.get("Authorization", ""), time.monotonic())
        if self.path.split("?")[0] not in mock.routes:
            return self.answer(404, {"detail": "Not Found"})
        if any(name in body for name in mock.refused_fields):
            return self.answer(400, {"error": {"message": "unknown field"}})
        with self.server.lock:
            mock.exchanges.append(exchange)
            number = sum(other.max_tokens > 2 for other in mock.exchanges)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with self.server.slots, contextlib.suppress(OSError):
            self.stream(mock, exchange, mock.fault(number) if exchange.max_tokens > 2 else None)
            self.wfile.write(b"0\r\n\r\n")

    def event(self, data):
        text = f": comment\ndata: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        data = text.replace("\n", self.server.mock.newline).encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, mock, exchange, fault):
        is_chat, total, start = "messages" in exchange.body, exchange.max_tokens, time.monotonic()

        def chunk(text, finish_reason=None):
            content = {"delta": {"role": "assistant", "content": text}} if is_chat else {"text": text}
            self.event({"choices": [{**content, "finish_reason": finish_reason}]})

        if mock.empty_first_chunk:
            chunk("")
        for sent in range(0, total, mock.tokens_per_chunk):
            if fault and sent >= total // 2:
                return self.fail(fault, exchange)
            tokens = min(mock.tokens_per_chunk, total - sent)
            time.sleep(max(0, start + mock.ttft + sent * mock.gap - time.monotonic()))
            exchange.writes.append((time.monotonic(), tokens))
            chunk(mock.word * tokens)
        chunk("", "length")
        if mock.usage and "stream_options" in exchange.body:
            prompt_tokens = len(exchange.prompt.split()) + TEMPLATE_TOKENS * is_chat
            self.event({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": total}})
        self.event("[DONE]")

    def fail(self, fault, exchange):
        if fault == "error":
            self.event({"error": {"message": f"it broke for {exchange.key} at {self.path}"}})
        if fault == "hang":
            self.server.closing.wait()
        if fault == "drop":
            self.close_connection = True
            raise OSError


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up."""


@contextlib.contextmanager
def mocking(**settings):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.mock = Mock(url=f"http://127.0.0.1:{server.server_port}", **settings)
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.slots = threading.Semaphore(server.mock.slots)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.mock
        finally:
            server.closing.set()
            server.shutdown()
