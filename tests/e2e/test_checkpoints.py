"""Model folders as people have them, whole or not."""

import json

import pytest
from harness import COUNTING, RIVERS, SMOLLM2, TINY, answer, refusal, replace, serving, variant
from tensor_files import numbers, read, safetensors, tensor

WEIGHTS = (TINY / "model.safetensors").read_bytes()


def scored(server, prompt=(3, 1, 4, 1, 5, 9, 2, 6)):
    return answer(server.complete(list(prompt), max_tokens=3, logprobs=2, ignore_eos=True))


def sharded(folder):
    variant(TINY, folder)
    (folder / "model.safetensors").unlink()
    everything = read(TINY)
    weight_map = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(everything)}
    for file in set(weight_map.values()):
        (folder / file).write_bytes(
            safetensors({name: t for name, t in everything.items() if weight_map[name] == file})
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_shards_give_the_same_answer_and_a_missing_one_is_named(tiny, tmp_path):
    with serving(sharded(tmp_path)) as server:
        assert scored(server) == scored(tiny)
    (tmp_path / "model-1.safetensors").unlink()
    assert "model-1.safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(("dtype", "name"), [("F32", "float32"), ("F16", "float16")])
def test_files_of_another_type_are_served_in_it(tmp_path, dtype, name):
    converted = {key: tensor(numbers(stored), dtype) for key, stored in read(TINY).items()}
    replace(variant(TINY, tmp_path) / "model.safetensors", safetensors(converted))
    with serving(tmp_path) as stored, serving(TINY, "--dtype", name) as converted_at_load:
        assert stored.metric("paceline_info", dtype=name) == 1
        assert scored(stored) == scored(converted_at_load)


def test_json_files_saved_on_windows_give_the_same_answer(tiny, tmp_path):
    for file in list(variant(TINY, tmp_path).glob("*.json")):
        replace(file, b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    with serving(tmp_path) as server:
        assert scored(server) == scored(tiny)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("model.safetensors", None, "no weights"),
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", WEIGHTS[:100], "truncated"),
        ("model.safetensors", WEIGHTS[:-1], "truncated"),
        ("model.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", WEIGHTS[:20] + b"\0" + WEIGHTS[21:], "damaged"),
        ("config.json", None, "No such file"),
        ("config.json", b"{", "line 1"),
        ("tokenizer.json", None, "No such file"),
        ("tokenizer.json", b'{"model": ', "line 1"),
        ("generation_config.json", b"[]", "object"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_missing_or_broken_file_is_named(tmp_path, file, content, named):
    (variant(TINY, tmp_path) / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content)
    message = refusal(tmp_path)
    assert file in message and named in message


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"vocab_size": 4_000_000}, "shape"),
        ({"vocab_size": 4_000_000_000}, "vocab_size"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_weights_or_is_unknown_is_named(tmp_path, config, named):
    assert named in refusal(variant(TINY, tmp_path, config=config))


def test_the_rope_base_is_read_from_the_newer_layout(server, smollm2, tmp_path):
    config = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 100000}}
    with serving(variant(smollm2, tmp_path, config=config)) as newer:
        assert scored(newer, range(1000, 2500)) == scored(server, range(1000, 2500))


def test_every_end_token_of_the_generation_config_counts(smollm2, tmp_path):
    with serving(variant(smollm2, tmp_path, generation_config={"eos_token_id": [2, 28]})) as server:
        (choice,) = server.complete(COUNTING, return_token_ids=True)["choices"]
        assert (choice["text"], choice["token_ids"][1:], choice["finish_reason"]) == (" five", [28], "stop")
        assert server.chat(RIVERS, logit_bias={2: 100})["usage"]["completion_tokens"] == 1
        for token in (2, 28):
            reply = server.complete(COUNTING, max_tokens=3, logit_bias={token: 100}, ignore_eos=True)
            assert reply["choices"][0]["finish_reason"] == "length"


def test_the_generation_config_sets_defaults_that_a_request_overrides(tiny, tmp_path):
    def sample(server, **fields):
        return answer(
            server.complete([1, 2, 3], seed=5, ignore_eos=True, logprobs=0, **{"temperature": None, **fields})
        )

    settings = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3}
    with serving(variant(TINY, tmp_path, generation_config=settings)) as server:
        assert sample(server) == sample(tiny, **settings) != sample(tiny)
        assert sample(server, temperature=1, top_k=0, repetition_penalty=1) == sample(tiny)


def test_a_model_that_is_nowhere_is_named(tmp_path):
    assert "no folder" in refusal(tmp_path / "absent")
    assert "HF_HUB_OFFLINE" in refusal(SMOLLM2, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
