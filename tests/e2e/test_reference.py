"""Against what transformers answers in float32."""

import json
from statistics import mean

import pytest
from harness import DATA, TINY, serving

TIE = 0.25
SMOLLM2_CASES = json.loads((DATA / "smollm2-135m.json").read_text())["cases"]
TINY_CASES = json.loads((TINY / "reference.json").read_text())["cases"]


def agreed_length(case, tokens):
    """How far the tokens equal the reference's. They may part only where its two best were tied."""
    for index, (token, expected) in enumerate(zip(tokens, case["output_ids"], strict=False)):
        if token != expected:
            assert case["lead_over_second"][index] < TIE, case["name"]
            return index
    assert len(tokens) == len(case["output_ids"])
    return len(tokens)


def distance(ours, theirs):
    return mean([abs(a - b) for a, b in zip(ours, theirs, strict=True)] or [0])


@pytest.mark.parametrize("case", SMOLLM2_CASES, ids=lambda case: case["name"])
def test_smollm2(server, case):
    fields = {"max_tokens": len(case["output_ids"]), "return_token_ids": True}
    if "messages" in case:
        reply = server.chat(case["messages"], logprobs=True, **fields)
        (choice,) = reply["choices"]
        text, logprobs = choice["message"]["content"], [entry["logprob"] for entry in choice["logprobs"]["content"]]
    else:
        reply = server.complete(case["prompt"], logprobs=0, **fields)
        (choice,) = reply["choices"]
        text, logprobs = choice["text"], choice["logprobs"]["token_logprobs"]
    assert reply["prompt_token_ids"] == case["prompt_ids"]
    agreed = agreed_length(case, choice["token_ids"])
    assert distance(logprobs[:agreed], case["logprobs"][:agreed]) < 0.03
    assert agreed < len(case["output_ids"]) or text == case["text"]


@pytest.mark.parametrize(
    "flags", [[], ["--dtype", "float16"], ["--dtype", "float32"], ["--isa", "portable"], ["--block-size", "5"]], ids=str
)
def test_llama3_rope_scaling_untied_head_and_prompt_scores(flags):
    with serving(TINY, *flags) as server:
        for case in TINY_CASES:
            prompt, fields = case["prompt_ids"], {"echo": True, "logprobs": 0, "ignore_eos": True}
            (choice,) = server.complete(prompt, max_tokens=6, return_token_ids=True, **fields)["choices"]
            agreed = agreed_length(case, choice["token_ids"])
            logprobs = choice["logprobs"]["token_logprobs"]
            assert distance(logprobs[1 : len(prompt)], case["prompt_logprobs"]) < 0.05
            assert distance(logprobs[len(prompt) :][:agreed], case["logprobs"][:agreed]) < 0.05
