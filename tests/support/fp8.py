"""FP8's rounding worked out from its table of numbers, and stock models that round in that way."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

LEVELS = torch.tensor(
    [(bool(e) + m / 8) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1],
    dtype=torch.float64,
)
"""By code, from 0 to 448."""
SCALES = torch.tensor([2.0**power for power in range(-60, 128)], dtype=torch.float64)


def scales_by_hand(rows):
    """Looked up, since a GPU's powers and logarithms are inexact, which would break ties."""
    scales, largest = SCALES.to(rows.device), rows.abs().amax(-1, keepdim=True).double()
    return scales[torch.bucketize(largest.contiguous(), 448 * scales[:-1])]


def by_hand(rows):
    """Each number at the nearest level of its row, or at the even one of two."""
    numbers, levels = rows.detach().double(), LEVELS.to(rows.device)
    scales = scales_by_hand(numbers)
    sizes, middles = (numbers.abs() / scales).contiguous(), (levels[1:] + levels[:-1]) / 2
    low, high = (torch.bucketize(sizes, middles, right=side) for side in (False, True))
    nearest = levels[low.where(low % 2 == 0, high)] * scales * numbers.sign()
    return nearest.where(numbers.isfinite(), numbers).to(rows.dtype)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        weight = weight.bfloat16().float()
        ctx.save_for_backward(inputs, weight)
        return by_hand(inputs) @ by_hand(weight).T

    @staticmethod
    def backward(ctx, grads):
        inputs, weight = ctx.saved_tensors
        scales = scales_by_hand(weight)[:, 0].float()
        by_channel = [by_hand(each.flatten(0, -2).T) for each in (grads, inputs)]
        input_grads = by_hand(grads * scales) / scales @ by_hand(weight)
        return input_grads, by_channel[0] @ by_channel[1].T


def block_linears(model):
    """Those that are rounded, by the manual: their sides are multiples of 16."""
    layers = (module for module in model.model.layers.modules() if isinstance(module, nn.Linear))
    return [layer for layer in layers if layer.in_features % 16 == layer.out_features % 16 == 0]


def rest_in_fp32():
    """As on a processor without bf16, so that nothing but FP8 rounds."""
    return patch("torch.cpu._is_avx512_bf16_supported", lambda: False)


def _scaled_mm(left, right, left_scales, right_scales, *, out_dtype, use_fast_accum):
    """With CUDA's demands on its arguments. A CPU's has others, and in torch 2.11 no row scales."""
    (rows, depth), width = left.shape, right.shape[1]
    assert left.dtype == right.dtype == torch.float8_e4m3fn and depth % 16 == width % 16 == 0
    assert (left.stride(), right.stride()) == ((depth, 1), (1, depth))
    assert (left_scales.shape, right_scales.shape) == ((rows, 1), (1, width))
    assert all(s.is_contiguous() and s.dtype == torch.float32 for s in (left_scales, right_scales))
    return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)


@pytest.fixture
def as_on_a_card(monkeypatch):
    """Triton's interpreter does not round to the nearest FP8 number by itself."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch, "_scaled_mm", _scaled_mm)
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with FP8")
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    stock = interpreter._convert_float

    def convert(numbers, source, target, rounding):
        if not target.is_fp8():
            return stock(numbers, source, target, rounding)
        codes = torch.from_numpy(np.array(numbers)).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
