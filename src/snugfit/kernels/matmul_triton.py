"""`matmul.lora_matmul` in one launch, for the few rows of a decode step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import dot_size
from snugfit.kernels.common_triton import constants
from snugfit.kernels.decode_tiles import split_count, tiling_for
from snugfit.kernels.matmul import LoRAWeights


class Block(NamedTuple):
    rows: int
    outputs: int
    tail: int
    inputs: int
    rank: int


@triton.jit
def _weights(matrix, line, lines, stride, channel, depth):
    """[channels, lines]"""
    inside = (line < lines)[None, :] & (channel < depth)[:, None]
    return tl.load(matrix + line[None, :] * stride + channel[:, None], inside, 0.0)


@triton.jit
def _store(total, lora_hidden, lora_B, lines, in_rows, column, width, RANK: tl.constexpr):
    """Add the update to some columns, and write them to `lines`."""
    if RANK > 0:
        part = _weights(lora_B, column, width, RANK, tl.arange(0, lora_hidden.shape[1]), RANK)
        total = tl.dot(lora_hidden.to(part.dtype), part, total, input_precision="ieee")
    tl.store(lines + column[None, :], total, in_rows & (column < width)[None, :])


@triton.jit
def _tile(
    inputs,
    layer,
    outputs,
    output_stride,
    tile,
    rows,
    depth,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One tile of one layer's outputs, from one span of the inputs.

    Each tile makes LoRA's hidden states anew, which costs less than a launch of its own.
    """
    weight, lora_A, lora_B, scale, width, lora_A_stride = layer
    row = tl.program_id(0) * BLOCK.rows + tl.arange(0, BLOCK.rows)
    first = tile * (BLOCK.outputs + BLOCK.tail)
    column, rank = first + tl.arange(0, BLOCK.outputs), tl.arange(0, BLOCK.rank)
    in_rows = (row < rows)[:, None]
    span = tl.cdiv(tl.cdiv(depth, tl.num_programs(2)), BLOCK.inputs) * BLOCK.inputs
    begin = tl.program_id(2) * span

    total = tl.zeros([BLOCK.rows, BLOCK.outputs], tl.float32)
    lora_hidden = tl.zeros([BLOCK.rows, BLOCK.rank], tl.float32)
    if BLOCK.tail > 0:
        tail_column = first + BLOCK.outputs + tl.arange(0, BLOCK.tail)
        tail = tl.zeros([BLOCK.rows, BLOCK.tail], tl.float32)
    for start in range(begin, tl.minimum(begin + span, depth), BLOCK.inputs):
        channel = start + tl.arange(0, BLOCK.inputs)
        across = channel[None, :]
        states = tl.load(inputs + row[:, None] * depth + across, in_rows & (across < depth), 0.0)
        part = _weights(weight, column, width, depth, channel, depth)
        total = tl.dot(states, part, total, input_precision="ieee")
        if BLOCK.tail > 0:
            part = _weights(weight, tail_column, width, depth, channel, depth)
            tail = tl.dot(states, part, tail, input_precision="ieee")
        if RANK > 0:
            part = _weights(lora_A, rank, RANK, lora_A_stride, channel, depth)
            lora_hidden = tl.dot(states, part, lora_hidden, input_precision="ieee")

    lines = outputs + (tl.program_id(2) * rows + row)[:, None] * output_stride
    _store(total, lora_hidden * scale, lora_B, lines, in_rows, column, width, RANK)
    if BLOCK.tail > 0:
        _store(tail, lora_hidden * scale, lora_B, lines, in_rows, tail_column, width, RANK)


@triton.jit(do_not_specialize=["rows"])
def _lora_matmul(
    inputs,
    weights,
    lora_As,
    lora_Bs,
    outputs,
    scales,
    rows,
    depth,
    widths,
    lora_A_strides,
    output_stride,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The layers' tiles are numbered end to end."""
    tile = tl.program_id(1)
    for i in tl.static_range(len(weights)):
        tiles = tl.cdiv(widths[i], BLOCK.outputs + BLOCK.tail)
        if (tile >= 0) & (tile < tiles):
            layer = weights[i], lora_As[i], lora_Bs[i], scales[i], widths[i], lora_A_strides[i]
            _tile(inputs, layer, outputs, output_stride, tile, rows, depth, RANKS[i], BLOCK)
        tile -= tiles
        outputs += widths[i]


@torch.library.custom_op("snugfit::partial_matmuls", mutates_args=[])
def _partial_matmuls(
    inputs: Tensor,
    weights: list[Tensor],
    lora_As: list[Tensor],
    lora_Bs: list[Tensor],
    scales: list[float],
) -> Tensor:
    """[splits, rows, all layers' outputs]. A layer without an update has one of rank 0."""
    rows, depth = inputs.shape
    widths, ranks = (tuple(map(len, matrices)) for matrices in (weights, lora_As))
    # A shard's slice of `lora_A` is read in place, but a file may have stored it by columns.
    lora_As = [lora_A if lora_A.stride(1) == 1 else lora_A.contiguous() for lora_A in lora_As]
    outputs = _empty_outputs(inputs, weights)
    rank = dot_size(max(ranks))
    tiling = tiling_for(inputs, widths, len(outputs), rank)
    block = Block(tiling.rows, tiling.outputs, tiling.tail, tiling.inputs, rank)
    _lora_matmul[triton.cdiv(rows, tiling.rows), tiling.across(widths), len(outputs)](
        inputs.contiguous(),
        tuple(weight.contiguous() for weight in weights),
        tuple(lora_As),
        tuple(lora_B.contiguous() for lora_B in lora_Bs),
        outputs,
        tuple(scales),
        rows,
        depth,
        widths,
        tuple(lora_A.stride(0) for lora_A in lora_As),
        sum(widths),
        RANKS=ranks,
        BLOCK=constants(block),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return outputs


@_partial_matmuls.register_fake
def _empty_outputs(inputs: Tensor, weights: list[Tensor], *_: object) -> Tensor:
    width = sum(len(weight) for weight in weights)
    splits = split_count(inputs, width)
    shape = (splits, inputs.shape[0], width)
    return inputs.new_empty(shape, dtype=inputs.dtype if splits == 1 else torch.float32)


def lora_matmul(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights | None]
) -> list[Tensor]:
    filled = [
        LoRAWeights(weight[:0], weight[:, :0], 0.0) if update is None else update
        for weight, update in zip(weights, updates, strict=True)
    ]
    partials = _partial_matmuls(inputs, list(weights), *map(list, zip(*filled, strict=True)))
    # Written as plain additions, the sum over splits is compiled into whatever reads it.
    return [
        sum(layer[1:].unbind(), layer[0]).to(inputs.dtype)
        for layer in partials.split([len(weight) for weight in weights], 2)
    ]
