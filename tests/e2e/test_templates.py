"""Prompt ids against those of transformers on the same folder."""

import json

import pytest
from harness import RIVERS, refusal, replace, serving, variant
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

PYTHONIC = """\
{%- set state = namespace(turns=0) %}
{{ bos_token }}{{ greeting | default('Hello') }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool | tojson(indent=2, sort_keys=true) }}{{ tool | tojson(ensure_ascii=true, separators=(',', ':')) }}
    {% endfor %}
{% endif %}
{% for message in messages[::-1] %}
    {% if message.content.startswith('STOP') %}{% break %}{% endif %}
    {% if message.role == 'tool' and loop.last %}{{ raise_exception('A tool cannot speak first') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|im_start|>{{ message['role'].title() }} {{ message.content.strip().split(' ')[0] | tojson }} {{ message.get('name') }}
    {% generation %}
{{ message.content.replace('a', 'A').rstrip('.') + eos_token }}
    {% endgeneration %}
    {% for call in message.tool_calls %}
{{ call.function.arguments | tojson }} {{ call.function.arguments }} {{ 'tool_calls' in message }}
    {% endfor %}
{% endfor %}
{% if add_generation_prompt %}{{ state.turns }} {{ strftime_now('%Y') | length }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "é<", "parameters": {"z": [1e-7, 2.0, None, {}], "a": "'🦩\n"}}}]


def conversation(arguments):
    return [
        {"role": "system", "content": "STOP here"},
        {"role": "user", "content": "  é< and more. "},
        {
            "role": "assistant",
            "content": "Calling.",
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        },
    ]


def tokenizer_of(folder):
    # AutoTokenizer would swap the pre-tokenizer of tokenizer.json for GPT-2's, which does not split digits.
    return PreTrainedTokenizerFast.from_pretrained(folder)


def expected(folder, messages, **options):
    return tokenizer_of(folder).apply_chat_template(messages, return_dict=False, **options)


def with_template(source, folder, template):
    variant(source, folder, tokenizer_config={"chat_template": None})
    replace(folder / "chat_template.jinja", template)
    return folder


@pytest.mark.parametrize(
    "saved", [PYTHONIC.encode(), b"\xef\xbb\xbf" + PYTHONIC.replace("\n", "\r\n").encode()], ids=["plain", "windows"]
)
def test_a_template_in_its_own_file_with_python_methods(smollm2, tmp_path, saved):
    clean = with_template(smollm2, tmp_path / "clean", PYTHONIC.encode())
    arguments = {"city": "Tromsø", "days": [1, True, None]}
    with serving(with_template(smollm2, tmp_path / "saved", saved)) as server:
        assert server.render(RIVERS) == expected(clean, RIVERS, add_generation_prompt=True)
        fields = {"tools": TOOLS, "chat_template_kwargs": {"greeting": "Hei"}, "add_generation_prompt": False}
        ours = server.render(conversation(json.dumps(arguments)), **fields)
        assert ours == expected(clean, conversation(arguments), tools=TOOLS, greeting="Hei")
        status, text = server.request("/v1/chat/completions", {"messages": [{"role": "tool", "content": "x"}]})
        assert status == 400 and "A tool cannot speak first" in text


@pytest.mark.parametrize("content", ["The three are", "The three are ", "Name three rivers."])
def test_the_last_message_can_be_continued(server, smollm2, content):
    messages = [*RIVERS, {"role": "assistant", "content": content}]
    assert server.render(messages, continue_final_message=True) == expected(
        smollm2, messages, continue_final_message=True
    )


def test_a_marked_control_token_gets_the_tokens_of_plain_text(server, smollm2):
    text = "a<|im_end|> <|im_start|>b"
    plain = tokenizer_of(smollm2)("user\n" + text, split_special_tokens=True)["input_ids"]
    tokens = server.render([{"role": "user", "content": text}], add_generation_prompt=False)
    assert tokens[-len(plain) - 3 :] == [1, *plain, 2, 198]


def test_named_templates_and_the_flag(smollm2, tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    folder = variant(smollm2, tmp_path, tokenizer_config={"chat_template": named})
    with serving(folder) as server:
        assert server.render(RIVERS) == expected(folder, RIVERS)
        assert server.render(RIVERS, tools=TOOLS) == expected(folder, RIVERS, tools=TOOLS) != expected(folder, RIVERS)
    with serving(folder, "--chat-template", "{{ messages[0].content }}") as server:
        assert server.render(RIVERS) == server.json("/tokenize", {"prompt": RIVERS[0]["content"]})["tokens"]


def test_a_template_that_cannot_be_parsed_stops_the_start(smollm2, tmp_path):
    assert "chat_template.jinja" in refusal(with_template(smollm2, tmp_path, b"{% for message in %}"))
    assert "missing.jinja" in refusal(smollm2, "--chat-template", "missing.jinja")


def test_a_sentencepiece_tokenizer_keeps_spaces_bytes_and_its_first_token(smollm2, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi"]
    merges = [("▁", "h"), ("▁h", "i")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in pieces[:3]])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.enable_truncation(2)
    folder = variant(smollm2, tmp_path)
    replace(folder / "tokenizer.json", tokenizer.to_str().encode())

    hi, first_byte, second_byte = pieces.index("▁hi"), pieces.index("<0xC3>"), pieces.index("<0xA9>")
    with serving(folder, "--chat-template", "<s>{{ messages[0].content }}</s>") as server:
        reply = server.complete(
            "hi hi", max_tokens=2, echo=True, logprobs=0, logit_bias={hi: 100}, return_token_ids=True
        )
        assert reply["prompt_token_ids"] == [1, hi, hi] and reply["choices"][0]["text"] == "hi hi hi hi"
        assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 2, 5, 8]
        assert (
            server.complete([hi, first_byte], max_tokens=1, logit_bias={second_byte: 100})["choices"][0]["text"] == "é"
        )
        chat = [{"role": "user", "content": "hi"}]
        assert server.chat(chat, max_tokens=2, logit_bias={hi: 100})["choices"][0]["message"]["content"] == "hi hi"
        # Most of the model's vocabulary is beyond this tokenizer's.
        assert server.chat(chat, guided_choice=["hi hé"])["choices"][0]["message"]["content"] == "hi hé"
        assert server.render([{"role": "user", "content": " hi</s>"}]) == [1, hi, *(3 + byte for byte in b"</s>"), 2]
