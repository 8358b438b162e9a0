"""`direct.direct_matmul`: several quantised linear layers on one input."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import ceil_div
from snugfit.kernels.common_triton import constants, dot_size
from snugfit.kernels.direct import TILE_OUTPUTS
from snugfit.kernels.formats.codebook_triton import coding_of
from snugfit.kernels.matmul import LoRAWeights
from snugfit.kernels.tile_triton import Tile, fitted, layer_of, multiply_tile, rank_of


@triton.jit(do_not_specialize=["rows"])
def _direct_matmuls(
    inputs,
    layers,
    levels,
    partials,
    rows,
    width,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    CODING: tl.constexpr,
    TILE: tl.constexpr,
):
    """The layers' tiles are numbered end to end."""
    first, tile, split = tl.program_id(0) * TILE.rows, tl.program_id(1), tl.program_id(2)
    count, splits = tl.cdiv(DEPTH, TILE.inputs), tl.num_programs(2)
    steps = count * split // splits, count * (split + 1) // splits
    inputs += first * DEPTH
    partials += (split * rows + first) * width
    for i in tl.static_range(len(layers)):
        tiles = tl.cdiv(layers[i].width, TILE.outputs)
        if (tile >= 0) & (tile < tiles):
            operands, column = (inputs, partials, width, levels), tile * TILE.outputs
            multiply_tile(
                operands, layers[i], 0, rows - first, column, steps, DEPTH, RANKS[i], CODING, TILE
            )
        tile -= tiles
        partials += layers[i].width


def tile_for(rows: int) -> Tile:
    if rows > 64:
        return Tile(128, TILE_OUTPUTS, 128, 8, 3)
    return Tile(dot_size(rows), TILE_OUTPUTS, 128, 4, 3)


def multiply(
    inputs: Tensor,
    name: str,
    stored: Sequence[Sequence[Tensor]],
    updates: Sequence[LoRAWeights | None],
    partials: Tensor,
) -> None:
    (splits, rows, width), depth = partials.shape, inputs.shape[1]
    layers, ranks = tuple(map(layer_of, stored, updates)), tuple(map(rank_of, updates))
    tile = fitted(tile_for(rows), inputs, max(layers, key=lambda layer: layer.width), max(ranks))
    levels, coding = coding_of(name, stored[0], inputs)
    tiles = sum(ceil_div(layer.width, tile.outputs) for layer in layers)
    _direct_matmuls[ceil_div(rows, tile.rows), tiles, splits](
        *(inputs, layers, levels, partials, rows, width),
        *(depth, ranks, constants(coding), constants(tile)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
