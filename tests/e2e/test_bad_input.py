"""Each bad request gets an error that names its cause, and the server goes on."""

import json

import pytest
from harness import COUNTING, RIVERS, answer, together

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BAD_VALUES = {
    "temperature": [-0.1, 2.5, "hot", True, 1e300, []],
    "top_p": [-1, 1.01],
    "top_k": [-2, 1.5, 2**64],
    "min_p": [2],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, -1],
    "max_tokens": [0, -1, 2**32, 2**64, 10**400, "7", 1.5, 9000],
    "max_completion_tokens": [0],
    "min_tokens": [-1, 5],
    "n": [0, 129, 2**63],
    "seed": [2**64, 0.5, "1"],
    "priority": [2**63],
    "stream": ["yes", 1],
    "stream_options": [[], {"include_usage": "yes"}],
    "stop": [5, [5], ["x"] * 257, "x" * 1025, "\ud83e"],
    "stop_token_ids": [[49152], [-1], 5, [1] * 1025],
    "logit_bias": [{"49152": 1}, {"-1": 1}, {"a": 1}, {"1": 101}, {"1": "x"}, {"1": 1, "01": 1}, [1]],
    "cache_salt": [5],
    "model": [5],
    "best_of": [2],
    "suffix": ["after"],
    "use_beam_search": [True],
    "response_format": [{"type": "xml"}, {"type": "json_schema"}, {"schema": {}}, "json"],
    "tools": [[5], [{"type": "web_search"}], [{"function": {}}], [{"function": {"name": "f"}}] * 2],
    "tool_choice": ["required", "any", {"type": "function", "function": {"name": "f"}}],
    "functions": [[{"name": "f"}]],
}
BAD_FIELDS = [
    *((path, name, value) for path in (CHAT, TEXT) for name, values in BAD_VALUES.items() for value in values),
    *(
        (TEXT, "prompt", value)
        for value in [None, "", [], [[]], 5, {}, [49152], [-1], [2**40], [1.5], [1, "a"], ["a", 1]]
    ),
    *((TEXT, "prompt", value) for value in [[[1], [49152]], ["a"] * 2049, [1] * 8192, [1] * 8193, "a b " * 5000]),
    *((TEXT, "logprobs", value) for value in [21, -1, True]),
    *((CHAT, "messages", value) for value in [None, [], "hi", ["hi"], [{"content": "hi"}], [{"role": "king"}]]),
    *(
        (CHAT, "messages", [{"role": "user", "content": value}])
        for value in [5, [5], [{"type": "image_url"}], "a b " * 5000]
    ),
    (CHAT, "messages", [{"role": "assistant", "tool_calls": [5]}]),
    (CHAT, "messages", [{"role": "user"}] * 16385),
    (CHAT, "logit_bias", dict.fromkeys(range(32769), 1)),
    (CHAT, "top_logprobs", 3),
    (CHAT, "reasoning_effort", "some"),
    (CHAT, "thinking_token_budget", -2),
    (CHAT, "chat_template_kwargs", [1]),
    ("/tokenize", "prompt", [1]),
    ("/detokenize", "tokens", [49152]),
    ("/detokenize", "tokens", None),
]


def error_of(server, path, body, status=400):
    actual, text = server.request(path, body)
    assert actual == status, text
    error = json.loads(text)["error"]
    assert set(error) == {"message", "type", "param", "code"} and len(error["message"]) < 400
    return error


def check_bad_field(server, path, name, value):
    base = {"messages": RIVERS} if path == CHAT else {"prompt": COUNTING}
    error = error_of(server, path, {**base, "max_tokens": 4, "stream": True, name: value})
    assert error["param"].startswith(name) and (name in error["message"] or error["code"] == "context_length_exceeded")


@pytest.mark.parametrize(("path", "name", "value"), BAD_FIELDS, ids=lambda value: ascii(value)[:30])
def test_a_bad_field_is_named(server, path, name, value):
    check_bad_field(server, path, name, value)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "JSON"),
        (b'{"messages": [', 400, "JSON"),
        (b'{"temperature": NaN}', 400, "JSON"),
        (b'{"user": "\xff"}', 400, "JSON"),
        (b"[]", 400, "object"),
        (b'{"messages": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "128 levels"),
        (b'{"unknown": ' + b"[" * 128 + b"]" * 128 + b"}", 400, "128 levels"),
        (b'{"messages": [' + b"0," * 3_000_000 + b"0]}", 400, "2000000"),
        (b'{"user": "' + b"x" * (17 << 20) + b'"}', 413, "16 MiB"),
        (b'{"messages": [{"role": "user", "content": "' + b"a b " * 3_000_000 + b'"}]}', 400, "8192"),
        (b'{"model": "gpt-4"}', 404, "gpt-4"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_body_is_refused(server, body, status, named):
    assert named in error_of(server, CHAT, body, status)["message"]


def test_a_byte_order_mark_is_no_error(server):
    assert server.request(TEXT, b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1}')[0] == 200


def test_a_wrong_route_or_method_gets_a_json_error(server):
    assert "/v1/nothing" in error_of(server, "/v1/nothing", {}, 404)["message"]
    assert "GET" in error_of(server, CHAT, None, 405)["message"]


def test_a_model_without_a_template_says_so(tiny):
    assert "no chat template" in error_of(tiny, CHAT, {"messages": RIVERS})["message"]


def test_no_other_request_notices(server):
    def good():
        return answer(server.complete(COUNTING, max_tokens=40, logprobs=1))

    def bad():
        for case in BAD_FIELDS:
            check_bad_field(server, *case)

    assert together(lambda work: work(), [good, bad])[0] == good()
