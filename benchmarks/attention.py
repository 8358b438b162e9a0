"""Times one layer's decode attention on a GPU, at several settings of how it is divided.

Each line is a shape, with the microseconds of each setting. "floor" reads each prompt once.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from floor import BYTES_A_SECOND
from triton.testing import do_bench_cudagraph

from snugfit.kernels import attention_triton, ceil_div, prefix_attention_triton, splits
from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.kernels.fp8_codes import E4M3
from snugfit.kernels.splits import Splitter
from snugfit.rollout.split_tables import SplitTables

DIM = 128
_LAYER_BYTES = 256 << 20
"""Layers take turns until they hold this much, so that none finds its keys in the L2 cache."""


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    prompts: int
    samples: int
    prompt: int
    said: int
    fp8: bool = False


SHAPES = {
    "long-prompts": Shape(32, 8, 8, 8, 8191, 128),
    "prompts of 1,024": Shape(32, 8, 8, 8, 1023, 128),
    "reason-4b": Shape(32, 8, 8, 8, 255, 2048),
    "reason-4b-fp8": Shape(32, 8, 8, 8, 255, 2048, fp8=True),
    "grpo-1.5b": Shape(12, 2, 16, 8, 255, 256),
    "decode-tail, 40 rows": Shape(12, 2, 20, 2, 255, 480),
    "decode-tail, 4 rows": Shape(12, 2, 4, 1, 255, 1200),
}
_MODULES = splits, attention_triton, prefix_attention_triton
_ALWAYS = {"LEAST_SAVED_BYTES": 0}
SETTINGS: dict[str, dict[str, Any]] = {
    "as it is": {},
    "one tile a program": {"FEW_PROGRAMS": 0},
    "two tiles": {"FEW_PROGRAMS": 1 << 60},
    "whole rows": {"LEAST_SAVED_BYTES": 1 << 60, "MERGE_KEYS": 1 << 60},
    "splits of 64": {"SHORTEST_SPLIT": 64, "MERGE_KEYS": 0},
    "512 programs": {"WANTED_PROGRAMS": 512, "MERGE_KEYS": 0},
    "bundles": _ALWAYS,
    "bundles, 3 stages": _ALWAYS | {"HOPPER_LAUNCH": {"num_warps": 4, "num_stages": 3}},
}


def microseconds(shape: Shape) -> float:
    rows = shape.prompts * shape.samples
    owners = np.arange(rows) // shape.samples
    stem, own = ceil_div(shape.prompt, PAGE_TOKENS), shape.said // PAGE_TOKENS + 1
    numbers = torch.arange(shape.prompts * stem + rows * own, dtype=torch.int32, device="cuda")
    stems, owns = numbers.split([shape.prompts * stem, rows * own])
    pages = torch.cat((stems.view(-1, stem)[owners], owns.view(rows, own)), 1)
    shared, positions = np.full(rows, shape.prompt), np.full(rows, shape.prompt + shape.said)
    places = torch.tensor(shared, device="cuda").int(), torch.tensor(positions, device="cuda")

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(*size, DIM, dtype=torch.bfloat16, device="cuda")

    caches = [draw(2, len(numbers) * PAGE_TOKENS, shape.kv_heads)]
    scales = None
    if shape.fp8:
        caches = [caches[0].to(E4M3).view(torch.uint8)]
        scales = torch.ones(2, shape.kv_heads, caches[0].shape[1], device="cuda")
    caches += [caches[0].clone() for _ in range(_LAYER_BYTES // caches[0].nbytes)]
    states = [draw(rows, count) for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
    splitter = Splitter(shape.heads // shape.kv_heads, shape.kv_heads, DIM, 2, in_fp8=shape.fp8)
    tables = SplitTables([splitter], rows, pages.device)
    tables.load(tables.split(owners.tolist(), shared, positions))
    rest = pages, *places, *tables.by_block, DIM**-0.5, None, None, None, None, scales

    def attend() -> None:
        for cache in caches:
            attention_triton.decode_attention(*states, cache, *rest)

    torch.cuda.synchronize()  # it is timed on another stream
    return 1e3 * do_bench_cudagraph(attend, rep=2) / len(caches)


def main() -> None:
    for name, shape in SHAPES.items():
        tokens = shape.prompts * (shape.prompt + shape.samples * shape.said)
        each = 2 * shape.kv_heads * DIM * (1 if shape.fp8 else 2)
        times = {"floor": 1e6 * tokens * each / BYTES_A_SECOND}
        for setting, constants in SETTINGS.items():
            with ExitStack() as patches:
                for constant, value in constants.items():
                    module = next(each for each in _MODULES if hasattr(each, constant))
                    patches.enter_context(patch.object(module, constant, value))
                times[setting] = microseconds(shape)
        print(f"{name}: " + "; ".join(f"{key} {us:.1f}" for key, us in times.items()), flush=True)


if __name__ == "__main__":
    main()
