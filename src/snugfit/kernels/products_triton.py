"""`products.products` in one launch, for the few rows of a decode step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import dot_size, shared_memory
from snugfit.kernels.products import LoRAWeights

_ROWS = 64
_MULTIPROCESSORS = 128
_MOST_SPLITS = 5


class Tiling(NamedTuple):
    outputs: int
    inputs: int
    splits: int
    stages: int


@triton.jit
def _tile(
    inputs,
    weight,
    down,
    up,
    outputs,
    scale,
    tile,
    rows,
    depth,
    width,
    down_stride,
    output_stride,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """One tile of one layer's outputs, from one span of the inputs.

    Each tile makes the update's narrow product anew, which costs less than a launch of its own.
    """
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rank = tl.arange(0, BLOCK_RANK)
    in_rows, in_width = (row < rows)[:, None], (column < width)[None, :]
    span = tl.cdiv(tl.cdiv(depth, tl.num_programs(2)), BLOCK_IN) * BLOCK_IN
    begin = tl.program_id(2) * span

    total = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    narrow = tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32)
    for start in range(begin, tl.minimum(begin + span, depth), BLOCK_IN):
        channel = start + tl.arange(0, BLOCK_IN)
        across, along = channel[None, :], channel[:, None]
        states = tl.load(inputs + row[:, None] * depth + across, in_rows & (across < depth), 0.0)
        part = tl.load(weight + column[None, :] * depth + along, in_width & (along < depth), 0.0)
        total = tl.dot(states, part, total, input_precision="ieee")
        if RANK > 0:
            inside = (rank < RANK)[None, :] & (along < depth)
            part = tl.load(down + rank[None, :] * down_stride + along, inside, 0.0)
            narrow = tl.dot(states, part, narrow, input_precision="ieee")
    if RANK > 0:
        inside = (rank < RANK)[:, None] & in_width
        part = tl.load(up + column[None, :] * RANK + rank[:, None], inside, 0.0)
        total = tl.dot((narrow * scale).to(part.dtype), part, total, input_precision="ieee")

    places = (tl.program_id(2) * rows + row)[:, None] * output_stride + column[None, :]
    tl.store(outputs + places, total.to(outputs.dtype.element_ty), in_rows & in_width)


@triton.jit(do_not_specialize=["rows"])
def _products(
    inputs,
    weights,
    downs,
    ups,
    outputs,
    scales,
    rows,
    depth,
    widths,
    down_strides,
    output_stride,
    RANKS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """The layers' tiles are numbered end to end."""
    tile = tl.program_id(1)
    for layer in tl.static_range(len(weights)):
        tiles = tl.cdiv(widths[layer], BLOCK_OUT)
        if (tile >= 0) & (tile < tiles):
            _tile(
                inputs,
                weights[layer],
                downs[layer],
                ups[layer],
                outputs,
                scales[layer],
                tile,
                rows,
                depth,
                widths[layer],
                down_strides[layer],
                output_stride,
                RANKS[layer],
                BLOCK_RANK,
                BLOCK_ROWS,
                BLOCK_OUT,
                BLOCK_IN,
            )
        tile -= tiles
        outputs += widths[layer]


def _tiling(inputs: Tensor, weights: Sequence[Tensor]) -> Tiling:
    """The fastest measured on an H100. A narrow layer fills the GPU by splitting its inputs."""
    width, depth = sum(len(weight) for weight in weights), inputs.shape[1]
    if inputs.element_size() > 2:
        return Tiling(32, 16, 2, 2)
    if width >= 128 * _MULTIPROCESSORS:
        return Tiling(128, 64, 1, 3)
    if max(width, depth) <= 2048:  # too small to gain what the sum over splits would cost
        return Tiling(32, 128, 1, 4)
    splits = 2 * _MULTIPROCESSORS // triton.cdiv(width, 64)
    return Tiling(64, 128, min(splits, _MOST_SPLITS), 3)


@torch.library.custom_op("snugfit::partial_products", mutates_args=[])
def _partial_products(
    inputs: Tensor,
    weights: list[Tensor],
    downs: list[Tensor],
    ups: list[Tensor],
    scales: list[float],
) -> Tensor:
    """[splits, rows, all layers' outputs]. A layer without an update has one of rank 0."""
    tiling, (rows, depth) = _tiling(inputs, weights), inputs.shape
    widths, ranks = (tuple(map(len, matrices)) for matrices in (weights, downs))
    # A shard's slice of `down` is read in place, but a file may have stored it by columns.
    downs = [down if down.stride(1) == 1 else down.contiguous() for down in downs]
    outputs = _empty_outputs(inputs, weights)
    tiles = sum(triton.cdiv(width, tiling.outputs) for width in widths)
    block_rank = dot_size(max(ranks))
    stage_bytes = (_ROWS + tiling.outputs + block_rank) * tiling.inputs * inputs.element_size()
    _products[triton.cdiv(rows, _ROWS), tiles, tiling.splits](
        inputs.contiguous(),
        tuple(weight.contiguous() for weight in weights),
        tuple(downs),
        tuple(up.contiguous() for up in ups),
        outputs,
        tuple(scales),
        rows,
        depth,
        widths,
        tuple(down.stride(0) for down in downs),
        sum(widths),
        RANKS=ranks,
        BLOCK_RANK=block_rank,
        BLOCK_ROWS=_ROWS,
        BLOCK_OUT=tiling.outputs,
        BLOCK_IN=tiling.inputs,
        num_stages=min(tiling.stages, shared_memory(inputs.device) // stage_bytes),
    )
    return outputs


@_partial_products.register_fake
def _empty_outputs(inputs: Tensor, weights: list[Tensor], *_: object) -> Tensor:
    splits = _tiling(inputs, weights).splits
    shape = (splits, inputs.shape[0], sum(len(weight) for weight in weights))
    return inputs.new_empty(shape, dtype=inputs.dtype if splits == 1 else torch.float32)


def products(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights | None]
) -> list[Tensor]:
    filled = [
        LoRAWeights(weight[:0], weight[:, :0], 0.0) if update is None else update
        for weight, update in zip(weights, updates, strict=True)
    ]
    partials = _partial_products(inputs, list(weights), *map(list, zip(*filled, strict=True)))
    # Written as plain additions, the sum over splits is compiled into whatever reads it.
    return [
        sum(layer[1:].unbind(), layer[0]).to(inputs.dtype)
        for layer in partials.split([len(weight) for weight in weights], 2)
    ]
