"""Writes these checkpoints with transformers and bitsandbytes 0.51, and what that unpacks them to.

They are kept as files, since importing bitsandbytes on a CPU may fetch a kernel from the hub.
From the repository's root: PYTHONPATH=tests python tests/models/bitsandbytes_models/make.py
"""

import tempfile
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support.tiny import write_model

MODELS = {
    # Its MLP has more than 256 blocks, and so several scales of scales.
    "nf4": (
        {"family": "llama", "hidden_size": 48, "intermediate_size": 384},
        {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj"],
        },
    ),
    "fp4": (
        {"family": "gpt2", "n_embd": 32, "max_position_embeddings": 64},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    ),
}

for name, (sizes, settings) in MODELS.items():
    with tempfile.TemporaryDirectory() as original:
        model = AutoModelForCausalLM.from_pretrained(
            write_model(original, num_hidden_layers=1, **sizes),
            quantization_config=BitsAndBytesConfig(load_in_4bit=True, **settings),
            dtype=torch.float32,
            device_map="cpu",
        )
    folder = Path(__file__).with_name(name)
    model.save_pretrained(folder)
    unpacked = {
        key: dequantize_4bit(weight.data, weight.quant_state).contiguous()
        for key, weight in model.named_parameters()
        if hasattr(weight, "quant_state")
    }
    save_file(unpacked, folder.with_suffix(".safetensors"))
