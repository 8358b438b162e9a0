"""Matmuls whose two factors are rounded to FP8 (E4M3), with one scale for each row.

    outputs        inputs · weightᵀ      a scale for each token, and for each output channel
    input grads    grads · weight        the same codes: their scales are first moved to `grads`
    weight grads   gradsᵀ · inputs       a scale for each channel of either

Rounding is written in plain operators, which the compiler fuses into whatever makes the factor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.kernels.fp8_codes import E4M3, codes_of, dequantise, in_bf16, quantise
from snugfit.kernels.grouped import expert_rows, grouped_weight_grads

ALIGNMENT = 16
"""Of the sizes that the card's matmul takes."""


class Weight(NamedTuple):
    """A matrix [out, in] or a stack of them: codes with `scales` [..., out, 1], or unrounded."""

    values: Tensor
    scales: Tensor | None = None


def matmuls(
    inputs: Tensor, weights: Sequence[Weight], tuned: bool, ends: Tensor | None = None
) -> list[Tensor]:
    """`inputs` [rows, in], rounded once, by each weight. `ends` is as in `grouped_matmul`."""
    codes, scales = quantise(inputs.detach())
    return [_Matmul.apply(inputs, codes, scales, *weight, ends, tuned) for weight in weights]


class _Matmul(torch.autograd.Function):
    """Gradients pass straight through the rounding. No rounded copy of a weight is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        codes: Tensor,
        scales: Tensor,
        weight: Tensor,
        weight_scales: Tensor | None,
        ends: Tensor | None,
        tuned: bool,
    ) -> Tensor:
        right = quantise(in_bf16(weight)) if weight_scales is None else (weight, weight_scales)
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight, right[1], ends)
        ctx.tuned = tuned
        return _product(codes, scales, *right, ends, "outputs", tuned, inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, weight_scales, ends = ctx.saved_tensors
        settings, input_grads, weight_grads = (ctx.tuned, grads.dtype), None, None
        if ctx.needs_input_grad[0]:
            left = quantise(grads * _scales_by_row(weight_scales, ends, grads))
            input_grads = _product(*left, weight, weight_scales, ends, "input grads", *settings)
        if inputs is not None and ends is not None:
            # Only the device knows where an expert's rows start, and FP8 needs them aligned.
            weight_grads = grouped_weight_grads(grads, inputs, ends, ctx.tuned)
        elif inputs is not None:
            factors = (part.contiguous() for each in (grads, inputs) for part in quantise(each.T))
            weight_grads = _product(*factors, None, "weight grads", *settings)
        return input_grads, None, None, weight_grads, None, None, None


def _scales_by_row(weight_scales: Tensor, ends: Tensor | None, grads: Tensor) -> Tensor:
    if ends is None:
        return weight_scales[:, 0]
    rows = torch.arange(grads.shape[0], dtype=ends.dtype, device=ends.device)
    return weight_scales[..., 0][torch.searchsorted(ends, rows, right=True)]


# Opaque, or the compiler could transpose each weight in the forward pass and keep the copy.
@torch.library.custom_op("snugfit::fp8_product", mutates_args=[])
def _product(
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor,
    ends: Tensor | None,
    kind: str,
    tuned: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`left` · `right`ᵀ. For input grads it is `left` · the codes of `right`, without scales."""
    if kind == "input grads":
        right = _transposed_codes(in_bf16(right), right_scales, tuned)
        right_scales = right_scales.new_ones(*right.shape[:-1], 1)
    factors = [each.contiguous() for each in (left, left_scales, right.view(E4M3), right_scales)]
    if tuned and ends is None:
        # Hopper's fast sums drop low bits, which gradients would collect from block to block.
        return _scaled_mm(*factors, dtype=dtype, fast=kind == "outputs")

    outputs = left.new_empty(len(left), right.shape[-2], dtype=dtype)
    if tuned and ends is not None:
        from snugfit.kernels.fp8_triton import grouped_product

        grouped_product(factors, ends, outputs)
        return outputs
    rows = dequantise(left, left_scales, dtype)
    for expert, own in [(..., slice(None))] if ends is None else expert_rows(ends):
        matrix = dequantise(right[expert], right_scales[expert], dtype)
        torch.mm(rows[own], matrix.T, out=outputs[own])
    return outputs


@_product.register_fake
def _(left: Tensor, left_scales: Tensor, right: Tensor, *rest: Any) -> Tensor:
    *_, kind, _, dtype = rest
    width = right.shape[-1 if kind == "input grads" else -2]
    return left.new_empty((left.shape[0], width), dtype=dtype)


def _transposed_codes(weight: Tensor, scales: Tensor, tuned: bool) -> Tensor:
    """The card multiplies FP8 only along rows, so each backward pass makes this passing copy."""
    if tuned:
        from snugfit.kernels.fp8_triton import transposed_codes

        return transposed_codes(weight.contiguous(), scales.contiguous())
    return (weight if weight.element_size() == 1 else codes_of(weight, scales)).mT.contiguous()


def _scaled_mm(*factors: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    left, left_scales, right, right_scales = factors
    width, depth = right.shape
    # A chunk of an MLP's tokens, or a shard of a layer, may have any size.
    more_depth, more_width = -depth % ALIGNMENT, -width % ALIGNMENT
    if more_depth or more_width:
        left = pad(left.view(torch.uint8), (0, more_depth)).view(E4M3)
        right = pad(right.view(torch.uint8), (0, more_depth, 0, more_width)).view(E4M3)
        right_scales = pad(right_scales, (0, 0, 0, more_width))
    scales = left_scales.flatten()[:, None], right_scales.flatten()[None, :]
    outputs = torch._scaled_mm(left, right.T, *scales, out_dtype=dtype, use_fast_accum=fast)
    return outputs[:, :width].contiguous()


def product_workspace(left: Tensor, left_scales: Tensor, right: Tensor, *rest: Any) -> list[int]:
    *_, kind, tuned, _ = rest
    copies = [right.numel()] * (kind != "outputs") + [left.numel()] * (kind == "weight grads")
    if tuned:  # transposed or padded
        return copies
    unrounded = 6 * right.numel() * (right.element_size() > 1)
    return [*copies, unrounded, 8 * left.numel(), 12 * right.shape[-2] * right.shape[-1]]
