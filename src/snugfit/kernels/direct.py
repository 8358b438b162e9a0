"""Matmuls of few rows that read weights as they are stored, with their LoRA updates, in one launch.

Reading the weights is nearly all of their cost, so codes are unpacked in registers and never
written. Their references are `matmul.lora_matmul` and `grouped.grouped_matmul` on unpacked weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugfit.kernels import round_up
from snugfit.kernels.matmul import LoRAWeights

TILE_OUTPUTS = 128
MOST_PARTIAL_SUMS = 256 * TILE_OUTPUTS
"""For one row. As many tiles are about two for each multiprocessor."""
_MOST_SPLITS = 8
_LEAST_SPAN = 512


def split_count(name: str, width: int, depth: int) -> int:
    """Narrow layers fill the GPU by splitting their inputs, and each span makes a partial sum."""
    from snugfit.kernels.formats import ROWWISE_FP8

    wanted = MOST_PARTIAL_SUMS // round_up(max(width, 1), TILE_OUTPUTS)
    most = min(_MOST_SPLITS, depth // _LEAST_SPAN)
    # Short of two tiles for each multiprocessor, those with one would wait for the others.
    # FP8 unpacks so fast that a second tile saves less than its sums cost.
    takes_two = wanted <= most and name != ROWWISE_FP8
    return max(1, wanted if takes_two else min(wanted // 2, most))


def direct_matmul(
    inputs: Tensor,
    name: str,
    stored: Sequence[Sequence[Tensor]],
    updates: Sequence[LoRAWeights | None],
) -> Sequence[Tensor]:
    """`matmul.lora_matmul` for layers that each hold codes and scales in the format `name`."""
    codes, scales = map(list, zip(*stored, strict=True))
    none = LoRAWeights(inputs.new_empty(0, 0), inputs.new_empty(0, 0), 0.0)
    factors = map(list, zip(*(update or none for update in updates), strict=True))
    partials = _partial_matmuls(inputs, name, codes, scales, *factors)
    if len(partials) > 1 and not torch.compiler.is_compiling():
        partials = partials.sum(0, keepdim=True)
    # Written as plain additions, the sum over splits is compiled into whatever reads it.
    return [
        sum(layer[1:].unbind(), layer[0]).to(inputs.dtype)
        for layer in partials.split([len(matrix) for matrix in codes], 2)
    ]


@torch.library.custom_op("snugfit::direct_matmuls", mutates_args=[])
def _partial_matmuls(
    inputs: Tensor,
    name: str,
    codes: list[Tensor],
    scales: list[Tensor],
    lora_As: list[Tensor],
    lora_Bs: list[Tensor],
    lora_scales: list[float],
) -> Tensor:
    """[splits, rows, all layers' outputs]. A layer without an update has one of rank 0."""
    from snugfit.kernels.direct_triton import multiply

    partials = _empty_partials(inputs, name, codes)
    updates = list(map(LoRAWeights, lora_As, lora_Bs, lora_scales))
    multiply(inputs.contiguous(), name, list(zip(codes, scales, strict=True)), updates, partials)
    return partials


@_partial_matmuls.register_fake
def _empty_partials(inputs: Tensor, name: str, codes: list[Tensor], *_: object) -> Tensor:
    (rows, depth), width = inputs.shape, sum(len(matrix) for matrix in codes)
    splits = split_count(name, width, depth)
    dtype = inputs.dtype if splits == 1 else torch.float32
    return inputs.new_empty((splits, rows, width), dtype=dtype)


@torch.library.custom_op("snugfit::direct_grouped_matmul", mutates_args=[])
def direct_grouped_matmul(
    inputs: Tensor,
    name: str | None,
    stored: list[Tensor],
    ends: Tensor,
    lora_A: Tensor | None = None,
    lora_B: Tensor | None = None,
    lora_scale: float = 0.0,
) -> Tensor:
    """`grouped.grouped_matmul` for a stack in the format `name`, plus that stack's update."""
    from snugfit.kernels.grouped_triton import multiply

    outputs = _empty_outputs(inputs, name, stored)
    update = None if lora_A is None or lora_B is None else LoRAWeights(lora_A, lora_B, lora_scale)
    multiply(inputs.contiguous(), stored, ends, outputs, name=name, update=update)
    return outputs


@direct_grouped_matmul.register_fake
def _empty_outputs(inputs: Tensor, name: str | None, stored: list[Tensor], *_: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], stored[0].shape[1])
