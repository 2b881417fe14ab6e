"""JSON schemas as answers and as tools' parameters. A model with random weights tries all that a grammar allows."""

import contextlib
import datetime
import functools
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from harness import RIVERS, serving
from random_schemas import random_schema
from scripted_model import CONFIG
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

OPENERS = {"hermes": "<tool_call>", "llama3_json": "<|python_tag|>", "mistral": "[TOOL_CALLS]"}
OPENERS["qwen3_coder"] = OPENERS["hermes"]
VOCABULARY = ["<s>", "<unk>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(set(OPENERS.values()))]
VOCABULARY += ["Ċ</parameter>Ċ"]
# These make values end soon, and keys meet those of the schemas.
BIASES = {"</s>": 8, '"': 4, "}": 4, "]": 4, ",": 4, "Ċ": 2, "Ċ</parameter>Ċ": 4, "a": 3, "b": 3, "c": 3}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*VOCABULARY[:3], *OPENERS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": len(VOCABULARY)}))
    # It reads the tools and leaves them out, which keeps prompts short.
    flags = ["--load-format", "dummy", "--chat-template", "{{ messages[0].content }}{{ tools is none }}"]
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda parser: stack.enter_context(serving(folder, *flags, "--tool-call-parser", parser)))


def values(server, biases=BIASES, **fields):
    """The answers or arguments of the replies that ended by themselves, or the message of a 400."""
    bias = {VOCABULARY.index(token): size for token, size in biases.items()}
    body = {"messages": RIVERS, "max_tokens": 300, "n": 4, "temperature": 1, "seed": 1, "logit_bias": bias}
    status, text = server.request("/v1/chat/completions", body | fields)
    if status == 400:
        return json.loads(text)["error"]["message"]
    assert status == 200, text
    messages = [choice["message"] for choice in json.loads(text)["choices"] if choice["finish_reason"] != "length"]
    if "tools" in fields:
        return [json.loads(message["tool_calls"][0]["function"]["arguments"]) for message in messages]
    return [json.loads(message["content"]) for message in messages]


def answers(served, schema, **fields):
    return values(served("hermes"), structured_outputs={"json": schema}, **fields)


def arguments(served, parser, schema, choice="auto", **fields):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    fields |= {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    return values(served(parser), BIASES | {OPENERS[parser]: 100}, **fields)


def count_valid(found, schema):
    assert isinstance(found, list), found
    for value in found:
        jsonschema.Draft202012Validator(schema).validate(value)
    return len(found)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def test_no_answer_breaks_a_random_schema(served):
    chance = random.Random(1)
    checked = 0
    for schema in (random_schema(chance) for _ in range(200)):
        found = answers(served, schema)
        checked += isinstance(found, list) and count_valid(found, schema)
    assert checked > 400


@pytest.mark.parametrize("parser", OPENERS)
def test_no_call_of_a_strict_tool_breaks_a_random_schema(served, parser):
    chance = random.Random(parser)
    checked = 0
    for _ in range(40):
        listed = record(a=random_schema(chance, 1), c={"type": ["string", "null"], "minLength": 1, "maxLength": 4})
        schema = chance.choice([listed, {"allOf": [random_schema(chance, 2, "object")]}])
        found = arguments(served, parser, schema, chance.choice(["auto", "required"]))
        checked += isinstance(found, list) and count_valid(found, schema)
    assert checked > 80


class Leek(pydantic.BaseModel, frozen=True):
    crop: Literal["leek"] = "leek"
    rows: pydantic.PositiveInt


class Bean(pydantic.BaseModel):
    crop: Literal["bean"]
    neighbours: list["Bean"] = []


PYDANTIC_TYPES = [
    pathlib.Path,
    pydantic.UUID4,
    datetime.datetime,
    Annotated[str, pydantic.Field(pattern=r"^[a-c]+$", max_length=6)],
    set[str],
    set[Leek],
    tuple[int, str],
    dict[Literal["a", "b"], int],
    dict[uuid.UUID, bool],
    Annotated[Leek | Bean, pydantic.Field(discriminator="crop")],
]


@pytest.mark.parametrize("annotation", PYDANTIC_TYPES, ids=lambda annotation: str(annotation)[:40])
def test_pydantic_reads_what_its_schema_allows(served, annotation):
    model = pydantic.create_model("Plan", value=annotation)
    schema = model.model_json_schema()
    for found in answers(served, schema), arguments(served, "qwen3_coder", schema):
        assert count_valid(found, schema)
        for value in found:
            model.model_validate_json(json.dumps(value))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_arguments_have_no_unlisted_keys_at_any_depth(served, parser):
    schema = record(bed=record(crop={"const": "leek"}))
    assert arguments(served, parser, schema, n=16) == [{"bed": {"crop": "leek"}}] * 16


@pytest.mark.parametrize("length", [10, 11, 100, 100_000])
def test_an_xml_string_may_have_any_limit_on_its_length(served, length):
    schema = record(text={"type": "string", "minLength": 1, "maxLength": length})
    assert count_valid(arguments(served, "qwen3_coder", schema), schema)


def test_the_limit_on_optional_properties_is_exact(served):
    def optional(count):
        return {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(count)}}

    uses = [functools.partial(arguments, served, parser) for parser in ("hermes", "qwen3_coder")]
    for use in functools.partial(answers, served), *uses:
        assert isinstance(use(optional(2000), n=1, max_tokens=60), list)
        assert "has 2001 optional properties; the limit is 2000" in use(optional(2001))


@pytest.mark.parametrize("shared", [{"enum": ["x" * 200_000]}, record(**{"x" * 200_000: {}})], ids=["bare", "json"])
def test_a_definition_is_not_copied_for_xml_parameters_without_end(served, shared):
    schema = record(**{f"p{index}": {"$ref": "#/$defs/shared"} for index in range(2000)})
    assert "too complex" in arguments(served, "qwen3_coder", schema | {"$defs": {"shared": shared}})
