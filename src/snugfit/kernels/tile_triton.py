"""One tile of a matmul by a weight in any format, with its LoRA update.

A tile is computed as weights · inputsᵀ. Hopper takes only the left factor from registers, which is
where codes are unpacked, and only the right one may be as narrow as 16 rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import dot, dot_size, shared_memory
from snugfit.kernels.formats.codebook_triton import load_codes
from snugfit.kernels.matmul import LoRAWeights


class Layer(NamedTuple):
    """A matrix or a stack, and its update. Strides are those of experts, outputs and inputs."""

    weight: Tensor
    scales: Tensor | None
    lora_A: Tensor | None
    lora_B: Tensor | None
    lora_scale: float
    width: int
    strides: tuple[int, ...]
    lora_A_strides: tuple[int, ...]
    lora_B_strides: tuple[int, ...]


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def layer_of(stored: Sequence[Tensor], update: LoRAWeights | None) -> Layer:
    weight, scales = stored if len(stored) > 1 else (stored[0], None)
    if scales is not None:
        weight, scales = weight.contiguous(), scales.contiguous()
    lora_A, lora_B, scale = update if rank_of(update) and update else (None, None, 0.0)
    strides = [(0, 0, 0) if m is None else (0, *m.stride())[-3:] for m in (weight, lora_A, lora_B)]
    return Layer(weight, scales, lora_A, lora_B, scale, weight.shape[-2], *strides)


def rank_of(update: LoRAWeights | None) -> int:
    return 0 if update is None else update.lora_A.shape[-2]


def fitted(tile: Tile, inputs: Tensor, weight: Tensor, rank: int) -> Tile:
    """No larger than the matrix, with as many of its stages as shared memory holds."""
    depth = inputs.shape[1]
    if inputs.element_size() > 2:  # without tensor cores, a large tile takes minutes to compile
        tile = Tile(min(tile.rows, 32), 32, 32, 4, 2)
    outputs, span = min(tile.outputs, dot_size(weight.shape[-2])), min(tile.inputs, dot_size(depth))
    dense = (tile.rows + dot_size(rank) * (rank > 0)) * inputs.element_size()
    stage_bytes = span * (dense + outputs * weight.element_size() * weight.shape[-1] / depth)
    # Scales take some too, and so does turning the finished tile around.
    room = shared_memory(inputs.device) - tile.rows * outputs * inputs.element_size()
    stages = max(1, min(tile.stages, int(room // stage_bytes)))
    return Tile(tile.rows, outputs, span, tile.warps, stages)


@triton.jit
def load_matrix(matrix, strides, expert, line, lines, column, columns):
    """[lines, columns] of one matrix of a stack, with zeros beyond it."""
    places = line[:, None] * strides[1] + column[None, :] * strides[2]
    inside = (line < lines)[:, None] & (column < columns)[None, :]
    return tl.load(matrix + tl.cast(expert, tl.int64) * strides[0] + places, inside, 0.0)


@triton.jit
def multiply_tile(
    operands,
    layer,
    expert,
    rows,
    first_column,
    steps,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    CODING: tl.constexpr,
    TILE: tl.constexpr,
):
    """Store the outputs of the first `rows` inputs, summed over a range of `steps` along them.

    Each tile makes LoRA's hidden states anew, which costs less than a launch of its own.
    """
    inputs, outputs, output_stride, levels = operands
    PADDED_RANK: tl.constexpr = max(16, triton.next_power_of_2(RANK))
    row, rank = tl.arange(0, TILE.rows), tl.arange(0, PADDED_RANK)
    column = first_column + tl.arange(0, TILE.outputs)

    total = tl.zeros([TILE.outputs, TILE.rows], tl.float32)
    lora_hidden = tl.zeros([TILE.rows, PADDED_RANK], tl.float32)
    for step in range(steps[0], steps[1]):
        channel = step * TILE.inputs + tl.arange(0, TILE.inputs)
        states = load_matrix(inputs, (0, DEPTH, 1), 0, row, rows, channel, DEPTH)
        if layer.scales is None:
            weights = load_matrix(
                layer.weight, layer.strides, expert, column, layer.width, channel, DEPTH
            )
        else:
            weights = load_codes(
                layer, levels, expert, column, step, states.dtype, DEPTH, TILE.inputs, CODING
            )
        total = dot(weights, tl.trans(states), total)
        if RANK > 0:
            part = load_matrix(
                layer.lora_A, layer.lora_A_strides, expert, rank, RANK, channel, DEPTH
            )
            lora_hidden = dot(states, tl.trans(part), lora_hidden)
    if RANK > 0:
        part = load_matrix(
            layer.lora_B, layer.lora_B_strides, expert, column, layer.width, rank, RANK
        )
        total = dot(part, tl.trans((lora_hidden * layer.lora_scale).to(part.dtype)), total)

    inside = (column < layer.width)[:, None] & (row < rows)[None, :]
    tl.store(outputs + row[None, :] * output_stride + column[:, None], total, inside)
