"""Write the checkpoints that GPTQModel makes of tiny-llama3, and transformers' answers for them and for variants.json.

usage: make_references.py gptqmodel|variants      (needs: pip install gptqmodel, which brings torch and transformers)
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel

DATA = Path(__file__).resolve().parent
SOURCE = DATA / "tiny-llama3"
PROMPTS: list[list[int]] = [case["prompt_ids"] for case in json.loads((SOURCE / "reference.json").read_text())["cases"]]
OUTPUT_LENGTH = 6
DYNAMIC = {r"-:model\.layers\.1\.self_attn\.k_proj": {}, r"+:.*\.0\.mlp\.up_proj": {"group_size": 32}}
QUANTISED: dict[str, dict[str, Any]] = {
    "gptq": {
        "format": "gptq",
        "group_size": -1,
        "sym": True,
        "act_group_aware": False,
        "dynamic": DYNAMIC,
        "lm_head": True,
    },
    "gptq-act-order": {"format": "gptq", "group_size": 32, "sym": False, "desc_act": True, "act_group_aware": False},
    "gptq-v2": {"format": "gptq_v2", "group_size": 64, "sym": False, "desc_act": False},
    "awq": {"quant_method": "awq", "format": "gemm", "group_size": 64, "sym": False},
}
KEPT = ["config.json", "quantize_config.json", "model.safetensors"]
COPIED = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]


@torch.no_grad()
def answer(model: PreTrainedModel, prompt: list[int]) -> dict[str, Any]:
    ids = torch.tensor([prompt])
    for _ in range(OUTPUT_LENGTH):
        table = model(ids, use_cache=False).logits[0].log_softmax(-1)
        ids = torch.cat([ids, table[-1].argmax().view(1, 1)], dim=1)
    scores = [round(score, 4) for score in table.gather(1, ids[0, 1:, None])[:, 0].tolist()]
    return {
        "name": f"{len(prompt)} tokens",
        "prompt_ids": prompt,
        "output_ids": ids[0, len(prompt) :].tolist(),
        "prompt_logprobs": scores[:-OUTPUT_LENGTH],
        "logprobs": scores[-OUTPUT_LENGTH:],
        "lead_over_second": [round(best - second, 3) for best, second in table[-OUTPUT_LENGTH:].topk(2)[0].tolist()],
    }


def quantise(folder: Path, settings: dict[str, Any]) -> None:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    torch.manual_seed(0)
    texts = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in torch.randint(0, 256, (8, 128)).tolist()]
    model = GPTQModel.load(str(SOURCE), QuantizeConfig(bits=4, offload_to_disk=False, **settings), dtype=torch.float16)
    model.quantize(texts, backend=BACKEND.TORCH)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as saved:
        model.save(saved)
        for source, names in [(Path(saved), KEPT), (SOURCE, COPIED)]:
            for name in names:
                shutil.copyfile(source / name, folder / name)


def dequantised(folder: Path) -> PreTrainedModel:
    """The saved files as GPTQModel itself reads them, in a float32 model of transformers."""
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    weights = dict(loaded.state_dict())
    for name, module in loaded.named_modules():
        if hasattr(module, "g_idx"):
            weights[f"{name}.weight"] = module.dequantize_weight().T
        elif hasattr(module, "qweight"):
            codes = module.qweight, module.qzeros, module.scales
            weights[f"{name}.weight"] = dequantize_gemm(*codes, module.bits, module.group_size).T
    model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


def write_quantised() -> None:
    # Its default is too few to start with on a machine of two cores.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    import gptqmodel

    made_with = f"gptqmodel {gptqmodel.__version__}'s dequantisation, transformers {transformers.__version__}, float32"
    for name, settings in QUANTISED.items():
        folder = DATA / f"tiny-llama3-{name}"
        quantise(folder, settings)
        model = dequantised(folder)
        cases = [answer(model, prompt) for prompt in PROMPTS]
        (folder / "reference.json").write_text(json.dumps({"made_with": made_with, "cases": cases}))


def write_variants() -> None:
    """Each variant is a tiny model with some fields of its config set, and some dropped."""
    answers = {}
    for name, variant in json.loads((DATA / "variants.json").read_text()).items():
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(DATA / f"tiny-{variant['model']}", copy, dirs_exist_ok=True)
            path = Path(copy, "config.json")
            config = json.loads(path.read_text()) | variant["set"]
            path.write_text(json.dumps({key: value for key, value in config.items() if key not in variant["drop"]}))
            answers[name] = answer(AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32), PROMPTS[3])
    made_with = f"transformers {transformers.__version__}, float32"
    (DATA / "variants-reference.json").write_text(json.dumps({"made_with": made_with, "cases": answers}))


if __name__ == "__main__":
    jobs = {"gptqmodel": write_quantised, "variants": write_variants}
    if len(sys.argv) != 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]]()
