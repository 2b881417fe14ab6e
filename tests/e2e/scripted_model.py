"""A stand-in for a capable model: the real server with random weights, whose vocabulary has a token for each thing
that it is to say, behind a proxy that picks that token for each request."""

import contextlib
import http.client
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import serving

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 17,
    "eos_token_id": 2,
}
# As the templates of Qwen's coding models: XML calls, and a system message only at the start.
XML_TEMPLATE = """\
{% if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('rules come first') }}{% endif %}
<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@dataclass
class Exchange:
    said: str
    status: int
    text: str

    def reuse(self):
        cached, computed = (int(re.findall(f'"{key}":(\\d+)', self.text)[-1]) for key in ("cache_n", "prompt_n"))
        return cached / (cached + computed)


@contextlib.contextmanager
def scripted_model(folder, tokenizer_file, sayings, choose, *flags):
    """Yield the proxy's URL and its exchanges. `choose(headers, body, exchanges)` gives a key of `sayings`."""
    tokenizer = json.loads(tokenizer_file.read_text())
    ids = {name: len(tokenizer["model"]["vocab"]) + index for index, name in enumerate(sayings)}
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": ids[name], "content": text, "special": False} for name, text in sayings.items()]
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": max(ids.values()) + 1}))
    (folder / "chat_template.jinja").write_text(XML_TEMPLATE)
    exchanges = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            said = choose(self.headers, body, exchanges)
            body |= {"logit_bias": {ids[said]: 100}, "stop_token_ids": [ids[said]], "include_stop_str_in_output": True}
            with contextlib.closing(http.client.HTTPConnection(*server.address, timeout=120)) as link:
                link.request("POST", self.path, json.dumps(body))
                answer = link.getresponse()
                text = answer.read()
            if "count_tokens" not in self.path:
                exchanges.append(Exchange(said, answer.status, text.decode()))
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_):
            pass

    with (
        serving(folder, "--load-format", "dummy", *flags) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", exchanges
        proxy.shutdown()
