"""`matmul.lora_matmul` in one launch, for the few rows of a decode step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import dot_size
from snugfit.kernels.common_triton import constants, multiprocessors, shared_memory
from snugfit.kernels.matmul import LoRAWeights

_WANTED_PROGRAMS = 128
_MOST_SPLITS = 5
_SHALLOW = 2048
"""Up to this many inputs, more than two splits cost more to add up than they save."""


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4


_ALONE = (
    Tiling(64, 32, 128, 4),
    Tiling(64, 64, 128, 4),
    Tiling(64, 128, 64, 6),
    Tiling(128, 128, 64, 6, warps=8),
)
"""For a program that has a multiprocessor to itself, and so must keep many loads in flight."""


class Block(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    rank: int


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
    column = tile * BLOCK.outputs + tl.arange(0, BLOCK.outputs)
    rank = tl.arange(0, BLOCK.rank)
    in_rows, in_width = (row < rows)[:, None], (column < width)[None, :]
    span = tl.cdiv(tl.cdiv(depth, tl.num_programs(2)), BLOCK.inputs) * BLOCK.inputs
    begin = tl.program_id(2) * span

    total = tl.zeros([BLOCK.rows, BLOCK.outputs], tl.float32)
    lora_hidden = tl.zeros([BLOCK.rows, BLOCK.rank], tl.float32)
    for start in range(begin, tl.minimum(begin + span, depth), BLOCK.inputs):
        channel = start + tl.arange(0, BLOCK.inputs)
        across, along = channel[None, :], channel[:, None]
        states = tl.load(inputs + row[:, None] * depth + across, in_rows & (across < depth), 0.0)
        part = tl.load(weight + column[None, :] * depth + along, in_width & (along < depth), 0.0)
        total = tl.dot(states, part, total, input_precision="ieee")
        if RANK > 0:
            inside = (rank < RANK)[None, :] & (along < depth)
            part = tl.load(lora_A + rank[None, :] * lora_A_stride + along, inside, 0.0)
            lora_hidden = tl.dot(states, part, lora_hidden, input_precision="ieee")
    if RANK > 0:
        inside = (rank < RANK)[:, None] & in_width
        part = tl.load(lora_B + column[None, :] * RANK + rank[:, None], inside, 0.0)
        total = tl.dot((lora_hidden * scale).to(part.dtype), part, total, input_precision="ieee")

    places = (tl.program_id(2) * rows + row)[:, None] * output_stride + column[None, :]
    tl.store(outputs + places, total.to(outputs.dtype.element_ty), in_rows & in_width)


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
        tiles = tl.cdiv(widths[i], BLOCK.outputs)
        if (tile >= 0) & (tile < tiles):
            layer = weights[i], lora_As[i], lora_Bs[i], scales[i], widths[i], lora_A_strides[i]
            _tile(inputs, layer, outputs, output_stride, tile, rows, depth, RANKS[i], BLOCK)
        tile -= tiles
        outputs += widths[i]


def _split_count(inputs: Tensor, width: int) -> int:
    """A narrow layer fills the GPU by splitting its inputs.

    Rows have no say in it, since a compiled block's shapes cannot depend on them.
    """
    if inputs.element_size() > 2:
        return 2
    most = _MOST_SPLITS if inputs.shape[1] > _SHALLOW else 2
    tiles = triton.cdiv(max(width, 1), 64)  # a shard may be empty
    return max(1, min(most, _WANTED_PROGRAMS // tiles))


def _tiling(inputs: Tensor, widths: Sequence[int], splits: int) -> Tiling:
    """The fastest measured on an H100: the smallest tile of which no multiprocessor gets two."""
    if inputs.element_size() > 2:
        return Tiling(64, 32, 16, 2)

    def programs(tiling: Tiling) -> float:
        """For each multiprocessor."""
        count = triton.cdiv(len(inputs), tiling.rows) * _tiles(widths, tiling) * splits
        return count / multiprocessors(inputs.device)

    for tiling in _ALONE:
        if programs(tiling) <= 1:
            return tiling
    # Fewer stages leave room for more programs at a time.
    crowded = Tiling(64, 128, 64, 3)
    if programs(crowded) <= 2:
        return crowded._replace(stages=4)
    # Taller tiles read the weights less often, where they are still enough to fill the GPU.
    return crowded._replace(rows=128) if len(inputs) > 64 and programs(crowded) > 2.5 else crowded


def _tiles(widths: Sequence[int], tiling: Tiling) -> int:
    return sum(triton.cdiv(width, tiling.outputs) for width in widths)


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
    tiling = _tiling(inputs, widths, len(outputs))
    block_rank = dot_size(max(ranks))
    stage_bytes = (
        (tiling.rows + tiling.outputs + block_rank) * tiling.inputs * inputs.element_size()
    )
    _lora_matmul[triton.cdiv(rows, tiling.rows), _tiles(widths, tiling), len(outputs)](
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
        BLOCK=constants(Block(tiling.rows, tiling.outputs, tiling.inputs, block_rank)),
        num_warps=tiling.warps,
        num_stages=min(tiling.stages, shared_memory(inputs.device) // stage_bytes),
    )
    return outputs


@_partial_matmuls.register_fake
def _empty_outputs(inputs: Tensor, weights: list[Tensor], *_: object) -> Tensor:
    width = sum(len(weight) for weight in weights)
    splits = _split_count(inputs, width)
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
