"""Against what transformers answers in float32."""

import json

import pytest
from harness import DATA, TINY, replace, serving, variant
from reference import TINY_CASES, TINY_DISTANCE, agreed_length, distance, tiny_distance, tiny_request

SMOLLM2_CASES = json.loads((DATA / "smollm2-135m.json").read_text())["cases"]
VARIANTS = json.loads((DATA / "variants.json").read_text())
VARIANT_CASES = json.loads((DATA / "variants-reference.json").read_text())["cases"]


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
            assert tiny_distance(case, server.complete(**tiny_request(case))) < TINY_DISTANCE


def check_tiny(folder, *flags):
    with serving(folder, *flags) as server:
        for case in json.loads((folder / "reference.json").read_text())["cases"]:
            assert tiny_distance(case, server.complete(**tiny_request(case))) < TINY_DISTANCE, case["name"]


@pytest.mark.parametrize("folder", sorted(DATA.glob("tiny-*")), ids=lambda folder: folder.name)
def test_every_family_and_format(folder):
    check_tiny(folder)


@pytest.mark.parametrize(("model", "dtype"), [("fp8-block", "float16"), ("int4", "float32"), ("awq", "bfloat16")])
def test_quantised_checkpoints_in_another_dtype(model, dtype):
    check_tiny(DATA / f"tiny-llama3-{model}", "--dtype", dtype)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_configs_of_the_same_weights(tmp_path, name):
    changes, case = VARIANTS[name], VARIANT_CASES[name]
    path = variant(DATA / f"tiny-{changes['model']}", tmp_path) / "config.json"
    config = json.loads(path.read_text()) | changes["set"]
    replace(path, json.dumps({key: value for key, value in config.items() if key not in changes["drop"]}).encode())
    with serving(tmp_path, "--dtype", "float32") as server:
        assert tiny_distance(case, server.complete(**tiny_request(case))) < 0.001
