"""Tiny multimodal checkpoints in the form that the hub ships."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.tiny import VOCABULARY, tiny_config, word_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_QWEN_VIT = _TOWER | {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 48}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
WHOLE_MODELS = {
    "gemma3": ("gemma3_text", {}, {"vision_config": _VIT, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {}, {"vision_config": _VIT, "tie_word_embeddings": False}),
    "qwen3_vl": ("qwen3_vl_text", {"rope_parameters": _MROPE}, {"vision_config": _QWEN_VIT}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text",
        {"rope_parameters": _MROPE, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
        {"vision_config": _QWEN_VIT},
    ),
}
"""By family: its text family, what that needs, and what the whole model needs."""


def whole_config(family, text_config=None, **changes):
    if text_config is None:
        text_family, text, outer = WHOLE_MODELS[family]
        text_config, changes = tiny_config(text_family, **text), outer | changes
    changes.setdefault("vision_config", _QWEN_VIT if "qwen" in family else _VIT)
    return AutoConfig.for_model(family, text_config=text_config.to_dict(), **changes)


def write_whole_model(folder, family, text_config=None, **changes):
    """With a tensor that transformers does not build, and a processor's file."""
    config = whole_config(family, text_config, **changes)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(
                noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else weight + noise / 10
            )
    model.save_pretrained(folder)
    add_tensors(folder, {"mtp.fc.weight": torch.randn(3, 5, generator=generator).half()})
    word_tokenizer(VOCABULARY).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return str(folder)


def stored_tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def add_tensors(folder, tensors):
    """A tensor of None removes that one."""
    tensors = {k: v.clone() for k, v in (stored_tensors(folder) | tensors).items() if v is not None}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
