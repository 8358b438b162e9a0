"""Tiny checkpoints that are stored quantised, each with what its own library unpacks it to."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from support.multimodal import add_tensors, stored_tensors
from support.tiny import edit_json, word_tokenizer, write_model

_BITSANDBYTES = Path(__file__).parents[1] / "models/bitsandbytes_models"
_EXPERTS = {"num_experts_per_tok": 2, "hidden_size": 64}


def to_fp8(folder, pattern, block=(16, 32), **settings):
    """Stores the weights whose names match with a scale for each block."""
    generator, changed = torch.Generator().manual_seed(0), {}
    for name, weight in sorted(stored_tensors(folder).items()):
        if re.search(pattern, name):
            *experts, rows, columns = weight.shape
            grid = (*experts, -(-rows // block[0]), -(-columns // block[1]))
            changed[name] = (weight * 100).to(torch.float8_e4m3fn)
            changed[f"{name}_scale_inv"] = (0.5 + torch.rand(grid, generator=generator)) / 100
    add_tensors(folder, changed)
    settings |= {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(Path(folder, "config.json"), quantization_config=settings)


def write_fp8(folder):
    """With experts that are stored one by one, and a layer that is left unquantised."""
    write_model(folder, "qwen3_moe", num_experts=3, moe_intermediate_size=32, **_EXPERTS)
    kept = ["lm_head", "model.layers.1.self_attn.v_proj"]
    to_fp8(folder, r"(?<!1\.self_attn\.v)_proj\.weight", modules_to_not_convert=kept)
    return _unpacked(folder, FineGrainedFP8Config(dequantize=True))


def write_mxfp4(folder):
    rope = {"rope_type": "default", "rope_theta": 100.0}
    write_model(
        folder, "gpt_oss", num_local_experts=3, sliding_window=5, rope_parameters=rope, **_EXPERTS
    )
    generator, changed = torch.Generator().manual_seed(0), {}
    for name, weight in sorted(stored_tensors(folder).items()):
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            shape, drawn = (
                (experts, outputs, inputs // 32),
                {"generator": generator, "dtype": torch.uint8},
            )
            changed[name] = None
            changed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **drawn)
            changed[f"{name}_scales"] = torch.randint(120, 124, shape, **drawn)
    add_tensors(folder, changed)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_json(Path(folder, "config.json"), quantization_config=settings)
    return _unpacked(folder, Mxfp4Config(dequantize=True))


def write_bitsandbytes(folder, kind):
    shutil.copytree(_BITSANDBYTES / kind, folder)
    word_tokenizer().save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    unpacked = load_file(_BITSANDBYTES / f"{kind}.safetensors")
    if config.model_type == "gpt2":
        unpacked = {name: weight.T for name, weight in unpacked.items()}
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.load_state_dict(stored_tensors(folder) | unpacked, strict=False)
    return model.eval()


def _unpacked(folder, settings):
    return (
        AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=settings, dtype=torch.float32, attn_implementation="eager"
        )
        .float()
        .eval()
    )


WRITERS = {
    "mxfp4": write_mxfp4,
    "fp8-32": write_fp8,
    "bnb-nf4-64": lambda folder: write_bitsandbytes(folder, "nf4"),
    "bnb-fp4-64": lambda folder: write_bitsandbytes(folder, "fp4"),
}
"""By weight format. Each writes a checkpoint, and returns the stock model, unpacked."""
