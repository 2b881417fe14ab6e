"""Every constrained reply that ends with `stop` is valid. The tiny model's random weights try all that a mask allows."""

import json
import re

import jsonschema
import pytest
from harness import RIVERS, SIMULATED, TINY, refusal, serving


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def items(schema, most=3, **more):
    return {"type": "array", "items": schema, "maxItems": most, **more}


WORD, DIGIT = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, left={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})
SCHEMAS = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    {"type": "integer", "minimum": -90, "maximum": 400, "multipleOf": 7},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": ["string", "null"], "maxLength": 3},
    {"enum": ["red", "grün", "🦩", 'a"b\\', 3, None, [1, {"a": 2}]]},
    {"const": "<|end|><|im_end|>"},
    record(),
    record(name=WORD, age=DIGIT),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(id={"type": "string", "format": "uuid"}),
    record(**{"é \n": DIGIT, "$ref": DIGIT}),
    record(a=record(b=record(c=items({"type": "boolean"})))),
    {**record(a=DIGIT, b=WORD, c=DIGIT), "required": ["b"]},
    {"type": "object", "patternProperties": {"^x[0-9]$": DIGIT}, "additionalProperties": False, "maxProperties": 2},
    items(DIGIT, minItems=2),
    items(items(WORD, 2), 2),
    {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    {"anyOf": [DIGIT, record(error=WORD)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [DIGIT, {"minimum": 5}]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"definitions": {"digit": DIGIT}, **record(a={"$ref": "#/definitions/digit"})},
]
HOT = {"temperature": 1, "seed": 3}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def stopped(reply):
    """The texts that ended with `stop`, of which there must be one."""
    ended = [choice for choice in reply["choices"] if choice["finish_reason"] == "stop"]
    assert ended, reply
    return [choice["text"] if "text" in choice else choice["message"]["content"] for choice in ended]


def check_schema(server, schema, choices):
    for text in stopped(server.complete("JSON:", response_format=as_format(schema), max_tokens=150, n=choices, **HOT)):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: ascii(schema)[:40])
def test_a_schema_holds(tiny, schema):
    check_schema(tiny, schema, 4)


@pytest.mark.slow
def test_the_schemas_hold_on_a_real_vocabulary(server):
    """A schema without bounds, such as any integer, may let every choice run to its limit."""
    checked = 0
    for schema in SCHEMAS:
        choices = server.chat(RIVERS, response_format=as_format(schema), max_tokens=100, n=3, **HOT)["choices"]
        texts = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
        checked += bool(texts)
    assert checked > 20


@pytest.mark.slow
def test_masks_on_the_simulator(cuda_build):
    with serving(TINY, binary=SIMULATED) as gpu:
        for schema in SCHEMAS[8], SCHEMAS[11], SCHEMAS[18]:
            check_schema(gpu, schema, 2)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"^\d{2}/[a-c]+\n$"}}, r"[0-9]{2}/[a-c]+\n"),
        ({"structured_outputs": {"choice": ["a.b", "a.b.c", "é\n", ""]}}, r"a\.b|a\.b\.c|é\n|"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"x|\(+x\)+"),
        ({"structured_outputs": {"json": json.dumps(DIGIT)}}, r"\d"),
        ({"guided_choice": ["yes", "no"], "ignore_eos": True, "min_tokens": 9}, "yes|no"),
        ({"guided_regex": "a{1,30}", "min_tokens": 9}, "a{9,30}"),
        ({"guided_regex": "a{1,30}", "ignore_eos": True}, "a{30}"),
        ({"guided_json": items(DIGIT, minItems=3), "stop": ",", "stop_token_ids": [11]}, r"\[\d, \d, \d\]"),
        ({"guided_regex": "[ab]{2}", "logprobs": 2, "include_stop_str_in_output": True}, "[ab]{2}"),
        # Token 220 is a space, 198 a line break and 92 a closing brace.
        ({"response_format": {"type": "json_object"}, "logit_bias": {220: 100, 198: 100, 92: 50}}, r"\{\}"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_other_constraints_and_what_they_meet(tiny, fields, pattern):
    assert all(re.fullmatch(pattern, text) for text in stopped(tiny.complete("a", max_tokens=60, n=4, **fields, **HOT)))


def nested(depth):
    return DIGIT if depth == 0 else items(nested(depth - 1))


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"json": {"type": "array", "not": {"uniqueItems": True}}}, "uniqueItems"),
        ({"json": {"type": "string", "pattern": r"(a)\1"}}, "pattern"),
        ({"json": {"type": "integr"}}, "integr"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"oneOf": [DIGIT, DIGIT]}}, "oneOf"),
        ({"json": nested(70)}, "64 levels"),
        ({"json": {"enum": list(range(50_001))}}, "too large"),
        ({"json": record(next={"$ref": "#"})}, "too complex"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a" * 70_000}, "too large"),
        ({"grammar": 'root ::= "a"'}, "GBNF"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "cannot go with"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_constraint_that_cannot_be_used_is_refused_with_its_cause(tiny, constraint, named):
    status, text = tiny.request("/v1/completions", {"prompt": "a", "structured_outputs": constraint, "stream": True})
    error = json.loads(text)["error"]
    assert status == 400 and error["param"].startswith("structured_outputs") and named in error["message"]


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_an_unknown_parser_stops_the_start(flag):
    assert "granite" in refusal(TINY, flag, "granite")
