#!/usr/bin/env python3
"""Compare Paceline's prompts with those of transformers, byte for byte, for each chat template in a folder.

Where transformers renders all of a conversation, the prompt must be the same. Where it refuses or leaves something
out, Paceline's prompt must hold everything, or the request must fail. Exits with 1 if any rendering does neither.
"""

import argparse
import functools
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from client import Server, paceline_command, running
from conversations import CONVERSATIONS, Json, as_request
from jinja2 import Environment, nodes
from transformers.utils.chat_template_utils import render_jinja_template

CONFIG = Path(__file__).resolve().parents[1] / "tests" / "data" / "tiny-llama3" / "config.json"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Each text, call and result of a conversation has such a word.
KEYWORD = re.compile(r"kw[a-z]+")
FAULTS = ("differs", "wrongly refused", "lost")


@contextmanager
def serving_bytes(binary: str, template: Path) -> Iterator[Server]:
    """Without a tokenizer each token is a byte, so a prompt's text comes back exactly."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(CONFIG.read_text()) | {"vocab_size": 256}))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(TOKENS))
        flags = ["--load-format", "dummy", "--chat-template", str(template), "--kv-cache-tokens", "1024"]
        with running(paceline_command(binary, folder, flags)) as server:
            yield server


def ours(server: Server, conversation: Json) -> str | Exception:
    try:
        return bytes(server.post("/tokenize", as_request(conversation))["tokens"]).decode()
    except ValueError as error:
        if "answered 400" not in str(error):
            raise
        return error


def theirs(source: str, conversation: Json) -> str | Exception:
    options = {"add_generation_prompt": not conversation.get("continue_final_message"), **TOKENS, **conversation}
    options |= options.pop("chat_template_kwargs", {})
    try:
        return str(render_jinja_template([options.pop("messages")], chat_template=source, **options)[0][0])
    except Exception as error:  # noqa: BLE001 (a template can raise any of Python's errors)
        return error


@functools.cache
def reads_tools(source: str) -> bool:
    parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
        re.sub(r"(%-?\s*(end)?)generation", r"\1with", source)
    )
    return any(name.name == "tools" and name.ctx == "load" for name in parsed.find_all(nodes.Name))


def verdict(conversation: Json, expected: str | Exception, found: str | Exception, source: str) -> str:
    messages = conversation["messages"]
    if "tools" not in conversation and "tool_calls" not in source:
        messages = [message["content"] for message in messages]

    def is_whole(prompt: str | Exception) -> bool:
        keywords = KEYWORD.findall(json.dumps(messages))
        return isinstance(prompt, str) and all(keyword in prompt.lower() for keyword in keywords)

    if isinstance(found, Exception):
        return "wrongly refused" if is_whole(expected) else "refused"
    if not is_whole(found):
        return "lost"
    if not is_whole(expected):
        return "reshaped"
    if "tools" in conversation and not reads_tools(source):
        return "tools added"
    return "same" if found == expected else "differs"


def difference(expected: str | Exception, found: str | Exception) -> str:
    if isinstance(expected, Exception) or isinstance(found, Exception):
        return f"transformers: {repr(expected)[-200:]}; Paceline: {repr(found)[-300:]}"
    first = next((index for index, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), len(found))
    near = slice(max(first - 40, 0), first + 80)
    return f"transformers: {expected[near]!r}; Paceline: {found[near]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds *.jinja files")
    parser.add_argument("--binary", default="target/release/paceline")
    parser.add_argument("--show", nargs="*", default=FAULTS, help="the verdicts to print")
    options = parser.parse_args()

    counts: Counter[str] = Counter()
    templates = sorted(options.folder.rglob("*.jinja"))
    for template in templates:
        source = template.read_text(encoding="utf-8")
        with serving_bytes(options.binary, template) as server:
            for name, conversation in CONVERSATIONS.items():
                expected, found = theirs(source, conversation), ours(server, conversation)
                result = verdict(conversation, expected, found, source)
                counts[result] += 1
                if result in options.show:
                    print(f"{template.name}, {name}: {result}. {difference(expected, found)}", flush=True)
    print(f"{len(templates)} templates, {len(CONVERSATIONS)} conversations: {dict(counts.most_common())}")
    sys.exit(not templates or any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
