"""`direct.direct_matmul`: several quantised linear layers on one input."""

from collections.abc import Sequence
from itertools import repeat

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import ceil_div, dot_size
from snugfit.kernels.common_triton import constants, multiprocessors
from snugfit.kernels.direct import TILE_OUTPUTS
from snugfit.kernels.formats.codebook_triton import Coding, coding_of
from snugfit.kernels.matmul import LoRAWeights
from snugfit.kernels.tile_triton import Tile, describe, fitted, multiply_tile


@triton.jit(do_not_specialize=["rows"])
def _direct_matmuls(
    inputs,
    layers,
    levels,
    partials,
    rows,
    width,
    SHAPES: tl.constexpr,
    CODING: tl.constexpr,
    TILE: tl.constexpr,
):
    """The layers' tiles are numbered end to end."""
    first, tile, split = tl.program_id(0) * TILE.rows, tl.program_id(1), tl.program_id(2)
    count, splits = tl.cdiv(SHAPES[0].depth, TILE.inputs), tl.num_programs(2)
    steps = count * split // splits, count * (split + 1) // splits
    inputs += first * SHAPES[0].depth
    partials += (split * rows + first) * width
    for i in tl.static_range(len(layers)):
        tiles = tl.cdiv(SHAPES[i].width, TILE.outputs)
        if (tile >= 0) & (tile < tiles):
            SHAPE: tl.constexpr = SHAPES[i]
            operands, column = (inputs, partials, width, levels), tile * TILE.outputs
            multiply_tile(operands, layers[i], 0, rows - first, column, steps, SHAPE, CODING, TILE)
        tile -= tiles
        partials += SHAPES[i].width


def tile_for(rows: int, coding: Coding, crowded: bool) -> Tile:
    """`crowded` is whether some multiprocessors get several programs."""
    if rows > 64:
        return Tile(128, TILE_OUTPUTS, 128, 8, 3)
    if coding.method == "native":  # Four warps with spans of 128 would run out of registers.
        return Tile(dot_size(rows), TILE_OUTPUTS, *(64, 4) if crowded else (128, 8), 3)
    return Tile(dot_size(rows), TILE_OUTPUTS, 128, 4, 3)


def multiply(
    inputs: Tensor,
    name: str,
    stored: Sequence[Sequence[Tensor]],
    updates: Sequence[LoRAWeights | None],
    partials: Tensor,
) -> None:
    (splits, rows, width), depth = partials.shape, inputs.shape[1]
    layers, shapes = zip(*map(describe, stored, updates, repeat(depth)), strict=True)
    levels, coding = coding_of(name, stored[0], inputs)
    crowded = ceil_div(width, TILE_OUTPUTS) * splits > multiprocessors(inputs.device)
    rank = max(shape.rank.value for shape in shapes)
    tile = fitted(tile_for(rows, coding, crowded), inputs, layers[0], width, rank)
    tiles = sum(ceil_div(shape.width.value, tile.outputs) for shape in shapes)
    _direct_matmuls[ceil_div(rows, tile.rows), tiles, splits](
        *(inputs, layers, levels, partials, rows, width),
        *(shapes, constants(coding), constants(tile)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
