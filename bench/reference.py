"""How far replies lie from what transformers answers in float32."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

TINY = Path(__file__).resolve().parents[1] / "tests" / "data" / "tiny-llama3"
TINY_CASES: list[dict[str, Any]] = json.loads((TINY / "reference.json").read_text())["cases"]
TINY_DISTANCE = 0.05
TIE = 0.25


def agreed_length(case: dict[str, Any], tokens: list[int], tie: float = TIE) -> int:
    """How far the tokens equal the reference's. They may part only where its two best were tied."""
    for index, (token, expected) in enumerate(zip(tokens, case["output_ids"], strict=False)):
        if token != expected:
            if case["lead_over_second"][index] >= tie:
                raise ValueError(f"{case['name']}: token {index} is {token}, and clearly should be {expected}")
            return index
    if len(tokens) != len(case["output_ids"]):
        raise ValueError(f"{case['name']}: the reply has {len(tokens)} tokens, not {len(case['output_ids'])}")
    return len(tokens)


def distance(ours: list[float], theirs: list[float]) -> float:
    return mean([abs(a - b) for a, b in zip(ours, theirs, strict=True)] or [0.0])


def tiny_request(case: dict[str, Any], score_prompt: bool = True) -> dict[str, Any]:
    fields = {"temperature": 0, "echo": score_prompt, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": case["prompt_ids"], "max_tokens": len(case["output_ids"]), **fields}


def tiny_batch(
    post: Callable[[str, dict[str, Any]], Any], cases: list[dict[str, Any]], score_prompt: bool = True
) -> list[dict[str, Any]]:
    """A reply for each case, from one request, so that the steps are the same in every run.

    On a GPU a step's rows decide the roundings, and separate requests would leave those to their order of arrival.
    """
    prompts = [case["prompt_ids"] for case in cases]
    reply = post("/v1/completions", tiny_request(cases[0], score_prompt) | {"prompt": prompts})
    return [{"choices": [choice]} for choice in reply["choices"]]


def tiny_distance(case: dict[str, Any], reply: dict[str, Any], tie: float = TIE) -> float:
    """The larger of the mean distances of the reply's log-probabilities and, if it has them, the prompt's."""
    (choice,) = reply["choices"]
    agreed, logprobs = agreed_length(case, choice["token_ids"], tie), choice["logprobs"]["token_logprobs"]
    start = len(logprobs) - len(choice["token_ids"])
    of_prompt = distance(logprobs[1:start], case["prompt_logprobs"]) if start else -math.inf
    return max(of_prompt, distance(logprobs[start:][:agreed], case["logprobs"][:agreed]))
