#!/usr/bin/env python3
"""Write a checkpoint with a published model's shape and random weights, so that two servers can load the same files.

usage: random_model.py qwen3.5|llama-1b MODEL_DIR
"""

import itertools
import json
import math
import string
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]

# Qwen3.5-0.8B
QWEN: Config = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 16,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# Llama-3.2-1B, without its rotary scaling
LLAMA: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SHAPES = {"qwen3.5": QWEN, "llama-1b": LLAMA}
END = "<|endoftext|>"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
DEVIATION = 0.02

# A tensor's name, its shape, and the mean of its values.
Tensor = tuple[str, list[int], float]


def norm_mean(config: Config) -> float:
    """Qwen3.5 adds 1 to the weights of its norms."""
    return 0 if config is QWEN else 1


def layer_tensors(config: Config, attends: bool) -> Iterator[Tensor]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    for norm in ("input_layernorm", "post_attention_layernorm"):
        yield f"{norm}.weight", [hidden], norm_mean(config)
    for name, shape in (("gate", [inner, hidden]), ("up", [inner, hidden]), ("down", [hidden, inner])):
        yield f"mlp.{name}_proj.weight", shape, 0
    if attends:
        size = config["head_dim"]
        queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
        for name, outputs in (("q", 2 * queries if config is QWEN else queries), ("k", keys), ("v", keys)):
            yield f"self_attn.{name}_proj.weight", [outputs, hidden], 0
        yield "self_attn.o_proj.weight", [hidden, queries], 0
        for norm in ("q_norm", "k_norm") if config is QWEN else ():
            yield f"self_attn.{norm}.weight", [size], 0
        return
    heads, size, taps = (config[f"linear_{name}"] for name in ("num_value_heads", "value_head_dim", "conv_kernel_dim"))
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    for name, outputs in (("qkv", channels), ("z", heads * size), ("b", heads), ("a", heads)):
        yield f"linear_attn.in_proj_{name}.weight", [outputs, hidden], 0
    yield "linear_attn.out_proj.weight", [hidden, heads * size], 0
    yield "linear_attn.conv1d.weight", [channels, 1, taps], 1 / taps
    yield "linear_attn.A_log", [heads], -3
    yield "linear_attn.dt_bias", [heads], 0
    yield "linear_attn.norm.weight", [size], 1


def tensors(config: Config) -> Iterator[Tensor]:
    yield "model.embed_tokens.weight", [config["vocab_size"], config["hidden_size"]], 0
    for layer in range(config["num_hidden_layers"]):
        for name, shape, mean in layer_tensors(config, (layer + 1) % config.get("full_attention_interval", 1) == 0):
            yield f"model.layers.{layer}.{name}", shape, mean
    yield "model.norm.weight", [config["hidden_size"]], norm_mean(config)


def write_weights(config: Config, path: Path) -> None:
    header, end = {}, 0
    for name, shape, _ in tensors(config):
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, shape, mean in tensors(config):
            values = random.standard_normal(shape, dtype=np.float32) * DEVIATION + mean
            file.write((values.view("<u4") >> 16).astype("<u2").tobytes())


def tokenizer(config: Config) -> dict[str, Any]:
    """Byte-level BPE. All but its first tokens are whole characters, so that a stream never has to hold one back."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    alphabet = [chr(byte) for byte in printable] + [chr(256 + index) for index in range(256 - len(printable))]
    words = (
        "".join(letters) for size in (2, 3, 4) for letters in itertools.product(string.ascii_lowercase, repeat=size)
    )
    tokens = itertools.islice(itertools.chain([END], alphabet, words), config["vocab_size"])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [{"id": 0, "content": END, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": ["a b"]},
    }


def main(config: Config, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(config)))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    write_weights(config, folder / "model.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(__doc__)
    main(SHAPES[sys.argv[1]], Path(sys.argv[2]))
