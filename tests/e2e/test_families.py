"""Other ways to store the same model, and configs that cannot be honoured."""

import json

import numpy as np
import pytest
from harness import DATA, refusal, replace, scores, serving, variant
from tensor_files import Int4, convert, fp8, numbers, read, tensor, write

GEMMA, MOE = DATA / "tiny-gemma3", DATA / "tiny-qwen3-moe"


def scores_of(folder, *flags):
    with serving(folder, *flags) as server:
        return scores(server)


def multimodal(folder, named, body, **config):
    named = {name.replace("model.", body, 1): stored for name, stored in named.items()}
    tower = "model." if body.startswith("model.") else ""
    named[f"{tower}vision_tower.vision_model.post_layernorm.bias"] = tensor(np.ones(7))
    named[f"{tower}multi_modal_projector.mm_input_projection_weight"] = tensor(np.ones((7, 128)))
    text = json.loads((GEMMA / "config.json").read_text())
    for default in ["architectures", "head_dim", "hidden_activation", "rope_parameters", "tie_word_embeddings"]:
        del text[default]
    config |= {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    replace(write(folder, named, GEMMA) / "config.json", json.dumps(config).encode())
    return folder


def test_gemma_is_served_from_multimodal_folders_of_both_layouts(tmp_path):
    expected = scores_of(GEMMA)
    for body in ["language_model.model.", "model.language_model."]:
        assert scores_of(multimodal(tmp_path / body, read(GEMMA), body)) == expected


def test_a_multimodal_ignore_list_may_use_the_other_layout(tmp_path):
    def parts_of(module, weights):
        is_chosen = module.endswith("_proj") and "0.mlp.up" not in module
        return is_chosen and Int4.of(weights, 64, np.random.default_rng(0)).awq()

    def settings(body):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 64,
            "modules_to_not_convert": [f"{body}.layers.0.mlp.up_proj"],
        }

    named = convert(read(GEMMA), parts_of)
    both = multimodal(
        tmp_path / "both", named, "language_model.model.", quantization_config=settings("model.language_model")
    )
    assert scores_of(both) == scores_of(write(tmp_path / "text", named, GEMMA, quantization_config=settings("model")))


def test_mistral_3_is_served_without_its_wrapper_and_the_wrapper_around_a_plain_mistral(tmp_path):
    nested, plain = DATA / "tiny-mistral3", DATA / "tiny-mistral"
    prompt = list(range(100))

    def scored(folder):
        with serving(folder) as server:
            return scores(server, prompt)

    def rewritten(name, named, source, config):
        replace(write(tmp_path / name, named, source) / "config.json", json.dumps(config).encode())
        return tmp_path / name

    outer = json.loads((nested / "config.json").read_text())
    text = {name.removeprefix("language_model."): stored for name, stored in read(nested).items() if "language" in name}
    alone = outer["text_config"] | {"architectures": ["Ministral3ForCausalLM"]}
    assert scored(rewritten("alone", text, nested, alone)) == scored(nested)

    wrapped = {f"language_model.{name}": stored for name, stored in read(plain).items()}
    config = outer | {"text_config": json.loads((plain / "config.json").read_text())}
    assert scored(rewritten("wrapped", wrapped, plain, config)) == scored(plain)


def test_gemma_never_runs_in_float16(tmp_path):
    assert "overflow" in refusal(GEMMA, "--dtype", "half")
    halves = {name: tensor(numbers(stored), "F16") for name, stored in read(GEMMA).items()}
    with serving(write(tmp_path, halves, GEMMA, dtype="float16")) as server:
        assert server.metric("paceline_info", dtype="bfloat16") == 1


def fused(named):
    """Stack each layer's experts, and any scales of theirs, as transformers 5 holds them."""
    kept = {name: stored for name, stored in named.items() if ".experts." not in name}
    for name in [name for name in named if ".experts.0.down_proj." in name]:
        experts, part = name.split(".0.down_proj.")
        for joined, own in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            values = [np.concatenate([numbers(named[f"{experts}.{e}.{p}_proj.{part}"]) for p in own]) for e in range(4)]
            kept[f"{experts}.{joined}_proj{part.removeprefix('weight')}"] = tensor(values, named[name][0])
    return kept


def test_fused_experts_are_the_same_as_separate_ones(tmp_path):
    def parts_of(module, weights):
        codes, scales, _ = fp8(weights, (64, 64), np.random.default_rng(0))
        return module.endswith("_proj") and {"weight": codes, "weight_scale_inv": tensor(scales)}

    assert scores_of(write(tmp_path / "floats", fused(read(MOE)), MOE)) == scores_of(MOE)
    codes, settings = convert(read(MOE), parts_of), {"quant_method": "fp8", "weight_block_size": [64, 64]}
    separate = write(tmp_path / "separate", codes, MOE, quantization_config=settings)
    assert scores_of(write(tmp_path / "fused", fused(codes), MOE, quantization_config=settings)) == scores_of(separate)


@pytest.mark.parametrize("config", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}], ids=str)
def test_a_dense_layer_among_sparse_ones_equals_experts_that_are_all_alike(tmp_path, config):
    named, mlp = read(MOE), "model.layers.0.mlp"
    first = {part: named[f"{mlp}.experts.0.{part}_proj.weight"] for part in ["gate", "up", "down"]}
    alike = named | {f"{mlp}.experts.{e}.{part}_proj.weight": first[part] for part in first for e in range(4)}
    dense = {name: stored for name, stored in named.items() if not name.startswith(mlp)}
    dense |= {f"{mlp}.{part}_proj.weight": first[part] for part in first}
    found = scores_of(write(tmp_path / "dense", dense, MOE, intermediate_size=64, **config), "--dtype", "float32")
    assert found == pytest.approx(scores_of(write(tmp_path / "alike", alike, MOE), "--dtype", "float32"), abs=1e-3)


def test_a_tied_table_is_held_once_under_either_name_or_both(tmp_path):
    def serve(folder):
        with serving(folder) as server:
            return scores(server), server.weight_bytes()

    source = DATA / "tiny-qwen2"
    named = read(source)
    named["lm_head.weight"] = named["model.embed_tokens.weight"]
    both = serve(write(tmp_path / "both", named, source))
    del named["model.embed_tokens.weight"]
    assert both == serve(write(tmp_path / "head", named, source)) == serve(source)


@pytest.mark.parametrize(
    ("model", "config", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}, "Gemma2ForCausalLM"),
        ("gemma3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "dynamic"),
        ("mistral3", {"text_config": {"model_type": "qwen2"}}, "text_config"),
        ("qwen2", {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}, "proj.bias"),
        ("qwen3", {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}, "k_norm"),
        ("qwen3-moe", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_answer_stops_the_start(tmp_path, model, config, named):
    assert named in refusal(variant(DATA / f"tiny-{model}", tmp_path, config=config))
