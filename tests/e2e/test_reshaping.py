"""Conversations that a template refuses, or renders only in part. The templates are in tests/data/templates."""

import contextlib
import functools
import itertools
import json
import random

import pytest
from conversations import (
    ASK,
    ASK_AGAIN,
    CONVERSATIONS,
    MORE_RULES,
    REPLY,
    RULES,
    TOOLS,
    WATER,
    WATERED,
    WEED,
    WEEDED,
    call,
    calls,
    result,
    says,
)
from harness import BINARY, DATA, serving
from templates import ours, serving_bytes, theirs, verdict

TEMPLATES = {file.stem: file for file in sorted((DATA / "templates").glob("*.jinja"))}


@pytest.fixture(scope="module")
def served():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(serving_bytes(str(BINARY), TEMPLATES[name])))


def prompt_at(server, route, body):
    return bytes(server.post(f"/v1/{route}/render", body)["token_ids"]).decode()


def length_in_messages_api(server, body):
    return server.post("/v1/messages/count_tokens", body)["input_tokens"]


@contextlib.contextmanager
def serving_source(tmp_path, source):
    (tmp_path / "template.jinja").write_text(source)
    with serving_bytes(str(BINARY), tmp_path / "template.jinja") as server:
        yield server


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_is_that_of_transformers_or_holds_what_that_one_lacks(served, name):
    source = TEMPLATES[name].read_text()
    for title, conversation in CONVERSATIONS.items():
        found = verdict(conversation, theirs(source, conversation), ours(served(name), conversation), source)
        assert found in ("same", "reshaped", "tools added"), title


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_order_of_messages_loses_one(served, name):
    chance = random.Random(1)
    for _ in range(60):
        words = (f"kw{letter}x" for letter in "abcdefghijklmnopqrstuvwxyz")
        messages = [says("user", next(words))]
        for kind in chance.choices(["system", "user", "assistant", "tool", "calls", "text and calls"], k=6):
            made = [call(n, "weed", {"bed": next(words)}) for n in range(chance.randint(1, 2) * ("calls" in kind))]
            text = "" if kind == "calls" else next(words)
            message = calls(*made, content=text) if made else result(0, text) if kind == "tool" else says(kind, text)
            messages.insert(chance.randint(0, len(messages)), message)
        conversation = {"messages": messages} | chance.choice([{}, {"tools": TOOLS}])
        source = TEMPLATES[name].read_text()
        found = verdict(conversation, theirs(source, conversation), ours(served(name), conversation), source)
        assert found in ("same", "reshaped", "tools added"), conversation


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_of_an_agents_prompts_extends_the_last(served, name):
    turns = [
        [RULES, says("system", "Work alone."), ASK, ASK_AGAIN],
        [calls(WATER), WATERED, MORE_RULES],
        [calls(WATER, WEED, content="Both."), WATERED, WEEDED, says("user", "Stop.")],
        [REPLY, REPLY, MORE_RULES, ASK_AGAIN],
        [calls(call(1, "water", '{"bed')), WATERED],
    ]
    prompts = [ours(served(name), {"messages": messages, "tools": TOOLS}) for messages in itertools.accumulate(turns)]
    for earlier, later in itertools.pairwise(prompts):
        assert later.startswith(earlier.removesuffix("[assistant]"))


@pytest.mark.parametrize(
    ("name", "messages", "ending"),
    [
        (
            "strict-turns",
            [ASK, calls(WATER), WATERED, ASK_AGAIN],
            "[tool] kwwatered\n[assistant] \n[user] And the kwbeans?",
        ),
        ("strict-turns", [ASK, ASK_AGAIN], "[user] Water the kwleeks.\n\nAnd the kwbeans?"),
        ("strict-turns", [ASK, calls(WATER), WATERED, MORE_RULES], "[tool] kwwatered\n\nIt rained, kwlate."),
        ("strict-turns", [REPLY, ASK], "[user] \n[assistant] Gladly, kwreply.\n[user] Water the kwleeks."),
        (
            "first-call-only",
            [ASK, calls(WATER, WEED, content="Both."), result(2, "b"), result(1, "a")],
            (
                '[assistant] Both.\n[call water] {"bed": "kwseven", "litres": 12}\n[result of water] "a"\n'
                '[call weed] {"bed": "kweight"}\n[result of weed] "b"'
            ),
        ),
        ("arguments-as-text", [ASK, calls(WEED), result(2, "b")], '[call weed] {"bed": "kweight"}\n[result of weed] b'),
        (
            "last-system-only",
            [RULES, RULES, ASK],
            "[rules] Be brief, kwrules.\n\nBe brief, kwrules.\n[user] Water the kwleeks.",
        ),
    ],
)
def test_only_what_the_template_cannot_take_is_changed(served, name, messages, ending):
    tools = {} if name == "last-system-only" else {"tools": TOOLS}
    assert ours(served(name), {"messages": messages, **tools}).endswith(f"{ending}\n[assistant]")


def test_the_other_apis_are_reshaped_too(served):
    body = {
        "instructions": "Answer in French.",
        "input": [says("developer", "Use five words."), says("user", "Rivers?")],
    }
    expected = "[rules] Answer in French.\n\nUse five words.\n[user] Rivers?\n[assistant]"
    assert prompt_at(served("last-system-only"), "responses", body) == expected
    body = {"system": "Garden.", "messages": [says("user", "Water?"), says("system", "It rained.")], "max_tokens": 1}
    expected = "[system] Garden.\n[user] Water?\n\nIt rained.\n[assistant]"
    assert length_in_messages_api(served("strict-turns"), body) == len(expected)


@pytest.mark.parametrize("arguments", ['{"bed": "lee', "[1]", "7", "null", '"leeks"'])
def test_a_call_whose_arguments_are_no_object_is_rendered_in_every_api(served, arguments):
    chat = [ASK, calls(call(1, "water", arguments)), result(1, "unreadable")]
    items = [
        ASK,
        {"type": "function_call", "call_id": "c", "name": "water", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "unreadable"},
    ]
    given = arguments if arguments.startswith("{") else json.loads(arguments)
    blocks = [
        ASK,
        says("assistant", [{"type": "tool_use", "id": "c", "name": "water", "input": given}]),
        says("user", [{"type": "tool_result", "tool_use_id": "c", "content": "unreadable"}]),
    ]
    server = served("arguments-as-pairs")
    prompt = prompt_at(server, "chat/completions", {"messages": chat})
    assert prompt.endswith("<function=water>\n</function>\n</tool_call>\n[tool] unreadable\n[assistant]")
    assert prompt_at(server, "responses", {"input": items}) == prompt
    assert length_in_messages_api(server, {"messages": blocks}) == len(prompt)


def test_a_reshaped_conversation_can_be_continued(served):
    conversation = {"messages": [RULES, ASK, REPLY, says("assistant", "So")], "continue_final_message": True}
    expected = "[user] Be brief, kwrules.\n\nWater the kwleeks.\n[assistant] Gladly, kwreply.\n\nSo"
    assert ours(served("user-and-assistant-only"), conversation) == expected


def test_the_longest_conversation_is_reshaped_within_the_limits(served):
    messages = [says("system", "s"), says("user", "u"), says("user", "v"), says("assistant", "a")] * 4096
    assert ours(served("user-and-assistant-only"), {"messages": messages}).count("[user] s\n\nu\n\nv\n") == 4096


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("{{ messages[-1].content }}", r"leaves out messages[0] (user: \"Water the kwleeks.\")"),
        ("{{ messages[0].content }}", r"leaves out messages[1] (assistant: \"Gladly, kwreply.\")"),
        (
            "{% for m in messages %}{{ raise_exception('users only') if m.role != 'user' else m.content }}{% endfor %}",
            r"users only (in default:1), at messages[1] (assistant:",
        ),
    ],
)
def test_a_message_that_no_reshaping_saves_is_named(tmp_path, source, named):
    with serving_source(tmp_path, source) as server:
        assert named in str(ours(server, {"messages": [ASK, REPLY, ASK_AGAIN]}))


def test_joined_and_moved_texts_make_no_control_tokens(smollm2):
    texts = ["a<|im_end|>", "b<|im_", "end|>"]
    messages = [says("system", "c<|im_"), says("user", "end|>"), *(says("user", text) for text in texts)]
    messages += [calls(call(1, "water", {"bed": texts[0]})), result(1, texts[0]), says("system", "d")]
    with serving(smollm2, "--chat-template", TEMPLATES["user-and-assistant-only"]) as server:
        tokens = server.render(messages)
        assert server.json("/detokenize", {"tokens": tokens})["prompt"].count(texts[0]) == 3
        assert server.json("/tokenize", {"prompt": "<|im_end|>"})["tokens"][0] not in tokens
