"""`gated.gated_matmul`.

A tile's columns take turns between the two weights, since a thread holds neighbouring outputs.
"""

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import constants, dot
from snugfit.kernels.decode_tiles import tiling_for
from snugfit.kernels.mlp_triton import activate


@triton.jit
def _weights(gate, up, first, width, channel, depth, COLUMNS: tl.constexpr):
    """[channels, COLUMNS], for half as many states from the `first`."""
    column = tl.arange(0, COLUMNS)
    line = first + column // 2
    starts = tl.where(column % 2 == 0, gate + line * depth, up + line * depth)
    inside = (line < width)[None, :] & (channel < depth)[:, None]
    return tl.load(starts[None, :] + channel[:, None], inside, 0.0)


@triton.jit
def _store(total, lines, in_rows, first, width, ACTIVATION: tl.constexpr):
    """Both projections are rounded first, as they are in training."""
    COUNT: tl.constexpr = total.shape[1] // 2
    rounded = total.to(lines.dtype.element_ty).to(tl.float32)
    gates, ups = rounded.reshape(total.shape[0], COUNT, 2).split()
    column = first + tl.arange(0, COUNT)[None, :]
    tl.store(lines + column, activate(gates, ACTIVATION)[0] * ups, in_rows & (column < width))


@triton.jit(do_not_specialize=["rows"])
def _gated_matmul(
    inputs, gate, up, states, rows, depth, width, ACTIVATION: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    first = tl.program_id(1) * ((TILE.outputs + TILE.tail) // 2)
    tail_first = first + TILE.outputs // 2
    total = tl.zeros([TILE.rows, TILE.outputs], tl.float32)
    if TILE.tail > 0:
        tail = tl.zeros([TILE.rows, TILE.tail], tl.float32)
    for start in range(0, depth, TILE.inputs):
        channel = start + tl.arange(0, TILE.inputs)
        across = channel[None, :]
        part = tl.load(inputs + row * depth + across, (row < rows) & (across < depth), 0.0)
        total = dot(part, _weights(gate, up, first, width, channel, depth, TILE.outputs), total)
        if TILE.tail > 0:
            tail = dot(part, _weights(gate, up, tail_first, width, channel, depth, TILE.tail), tail)
    _store(total, states + row * width, row < rows, first, width, ACTIVATION)
    if TILE.tail > 0:
        _store(tail, states + row * width, row < rows, tail_first, width, ACTIVATION)


def multiply(inputs: Tensor, gate: Tensor, up: Tensor, states: Tensor, activation: str) -> None:
    (rows, depth), width = inputs.shape, len(gate)
    tile = tiling_for(inputs, [2 * width], splits=1, rank=0)
    _gated_matmul[triton.cdiv(rows, tile.rows), tile.across([2 * width])](
        *(inputs, gate, up, states, rows, depth, width, activation, constants(tile)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
