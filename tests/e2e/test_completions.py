"""Text completions, and the model and tokenizer routes."""

import pytest
from harness import COUNTING, RIVERS, SMOLLM2, serving


def both_ways(server, prompt, **fields):
    """The text and the reason, which must be the same streamed and not."""
    (whole,) = server.complete(prompt, **fields)["choices"]
    chunks = [chunk["choices"][0] for chunk in server.stream("/v1/completions", prompt=prompt, **fields)]
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]) == (
        whole["text"],
        whole["finish_reason"],
    )
    return whole["text"], whole["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (" five, six, seven,", "length")),
        ({"stop": "ix, se"}, (" five, s", "stop")),
        ({"stop": ["seven", "ix, se"], "include_stop_str_in_output": True}, (" five, six, se", "stop")),
        ({"stop": "ix, se", "max_tokens": 4}, (" five, six,", "length")),
        ({"stop": "ix, sx"}, (" five, six, seven,", "length")),
        ({"stop": ",", "min_tokens": 2}, (" five, six", "stop")),
        ({"stop_token_ids": [28], "ignore_eos": True}, (" five", "stop")),
        ({"logit_bias": {"28": 100}, "max_tokens": 2}, (",,", "length")),
        ({"echo": True, "max_tokens": 1}, (COUNTING + " five", "length")),
        ({"echo": True, "max_tokens": 0}, (COUNTING, "length")),
    ],
    ids=str,
)
def test_stops_bias_and_echo(server, fields, expected):
    assert both_ways(server, COUNTING, **{"max_tokens": 6, **fields}) == expected


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(server):
    prompt = server.json("/tokenize", {"prompt": "Lunch was"})["tokens"] + [187, 249, 116]
    assert "Lunch" not in both_ways(server, prompt, max_tokens=4)[0]
    assert both_ways(server, prompt, max_tokens=1, logit_bias={"119": 100})[0] == "🦩"


def test_scoring_as_lm_eval_does_it(server):
    texts = [COUNTING + " five", COUNTING + " kettle 🦩"]
    prompts = [server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"] for text in texts]
    reply = server.client.completions.create(
        model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for index, (choice, prompt) in enumerate(zip(reply.choices, prompts, strict=True)):
        scores = choice.logprobs
        assert choice.index == index and choice.text.startswith(texts[index])
        assert len(scores.token_logprobs) == len(scores.top_logprobs) == len(prompt) + 1
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert (scores.token_logprobs[8] == max(scores.top_logprobs[8].values())) == (index == 0)
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    generated = server.complete(COUNTING, max_tokens=1, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"]
    assert generated == [reply.choices[0].logprobs.token_logprobs[8]]


def test_several_prompts_with_several_choices_keep_their_order(server):
    reply = server.complete([COUNTING, "a, b, c, d,"], n=2, max_tokens=1)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate([" five"] * 2 + [" e"] * 2)
    )


def test_a_prefix_is_reused_only_under_the_same_salt(tiny):
    cached = [tiny.complete([5] * 100, max_tokens=1, cache_salt=salt)["timings"]["cache_n"] for salt in "aaba"]
    assert cached == [0, 96, 0, 96]


def test_the_default_length_is_sixteen_or_what_is_left_of_the_context(tiny):
    lengths = [tiny.complete([5] * size, ignore_eos=True)["usage"]["completion_tokens"] for size in (10, 1020)]
    assert lengths == [16, 4]


def test_tokenizer_routes(server):
    text = "Ça va? 🦩<|im_end|>"
    tokenized = server.json("/tokenize", {"prompt": text})
    assert (tokenized["count"], tokenized["max_model_len"], tokenized["tokens"][-1]) == (
        len(tokenized["tokens"]),
        8192,
        2,
    )
    assert server.json("/detokenize", {"tokens": tokenized["tokens"]}) == {"prompt": text}
    assert server.json("/v1/completions/render", {"prompt": [text, [7]]}) == [
        {"token_ids": tokenized["tokens"]},
        {"token_ids": [7]},
    ]
    assert server.json("/tokenize", {"messages": RIVERS})["tokens"] == server.render(RIVERS)
    assert server.json("/tokenizer_info")["eos_token"] == "<|im_end|>"


def test_model_routes():
    with serving(SMOLLM2, "--served-model-name", "team/model", "alias") as server:
        assert [model.id for model in server.client.models.list()] == ["team/model", "alias"]
        assert server.client.models.retrieve("team/model").id == server.json("/v1/models/team/model")["id"]
        assert server.complete("a", model="alias", max_tokens=1)["model"] == "alias"
        assert server.request("/v1/models/other")[0] == 404
        assert server.json("/version")["version"].count(".") == 2
