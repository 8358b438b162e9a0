"""Models that are large enough to show in a process's memory, and ways to measure that."""

import ctypes
import gc
import platform
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from support.tiny import tiny_config, word_tokenizer

MIB = 1 << 20
_M_MMAP_THRESHOLD = -3

needs_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="reads /proc, and asks glibc to return memory"
)


def write_wide_model(folder, layers):
    """16 MiB a layer, in fp32. Returns the size of its weights."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": layers}
    config = tiny_config(**sizes, num_attention_heads=8, num_key_value_heads=8, head_dim=64)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    noise = torch.randn(2 << 20, generator=torch.Generator().manual_seed(0))
    weights = {
        name: noise[index * 997 :][: like.numel()].view(like.shape) / like.shape[-1] ** 0.5
        if like.ndim > 1
        else torch.ones(like.shape)
        for index, (name, like) in enumerate(shapes.items())
    }
    config.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return sum(weight.nbytes for weight in weights.values())


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _private_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("RssAnon")


def unmap_large_blocks():
    """For the rest of the process. Call it before loading a model, too.

    Otherwise freed tensors leave holes in glibc's heap. Later ones wander through those and stay
    resident, so that one tensor at a time can measure as many.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)


@contextmanager
def footprint():
    """The block's `peak` resident bytes, its `growth` to there, and the private bytes it `kept`.

    It tells glibc to unmap large blocks at once, so use it in a process that ends afterwards.
    """
    unmap_large_blocks()
    measured, before = SimpleNamespace(), _private_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    resident = _status("VmRSS")
    yield measured
    measured.peak = _status("VmHWM")
    measured.growth = measured.peak - resident
    measured.kept = _private_bytes() - before
