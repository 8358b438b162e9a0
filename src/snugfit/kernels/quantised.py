"""Frozen weights in 8 or 4 bits: a code for each, and one scale for each group along a row."""

from functools import cache

import torch
from torch import Tensor

from snugfit.planner.storage import CODES_PER_BYTE

_ROWS_AT_ONCE = 512  # bounds the temporaries
_NF4_TAIL = 0.9677083


@cache
def levels(kind: str, device: torch.device) -> Tensor:
    """What each code stands for, ascending from -1 to 1.

    NF4's are quantiles of a normal distribution, with an exact zero (Dettmers et al. 2023).
    """
    if kind == "int8":
        return torch.arange(-127, 128, device=device) / 127
    positive, negative = (torch.special.ndtri(torch.linspace(0.5, _NF4_TAIL, n)) for n in (9, 8))
    quantiles = torch.cat((-negative[1:].flip(0), positive))
    return (quantiles / quantiles[-1]).to(device)


def quantise(weight: Tensor, kind: str, group: int) -> tuple[Tensor, Tensor]:
    """Codes [rows, columns / codes per byte] and scales [rows, columns / group]."""
    rows, columns = weight.shape
    steps = levels(kind, weight.device)
    midpoints = (steps[1:] + steps[:-1]) / 2
    codes = weight.new_empty(rows, columns // CODES_PER_BYTE[kind], dtype=torch.uint8)
    scales = weight.new_empty(rows, columns // group)
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        groups = weight[part].float().unflatten(1, (-1, group))
        scales[part] = largest = groups.abs().amax(2)
        shares = (groups / largest[..., None]).nan_to_num().flatten(1)
        nearest = torch.bucketize(shares, midpoints, out_int32=True)
        codes[part] = nearest if kind == "int8" else nearest[:, ::2] | nearest[:, 1::2] << 4
    return codes, scales


def dequantise(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    """[rows, columns], in the type of the scales."""
    steps = levels(kind, codes.device)
    weight = scales.new_empty(len(codes), codes.shape[1] * CODES_PER_BYTE[kind])
    for start in range(0, len(codes), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        some = codes[part]
        if kind == "nf4":
            some = torch.stack((some & 15, some >> 4), 2).flatten(1)
        groups = steps[some.int()].unflatten(1, (scales.shape[1], -1))
        weight[part] = (groups * scales[part, :, None]).flatten(1)
    return weight
