"""`mlp.gate` and its gradient, each in one pass over the wide tensors.

A sum that spans programs is stored in shares and added afterwards, since atomic sums would vary in
their order. The gradient computes the states again, so they are not kept.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import ceil_div
from snugfit.kernels.common_triton import LOG2E, constants, dot, is_hopper
from snugfit.kernels.mlp import GATE_SPAN, GATE_TILE_WIDTH

# GELU's tanh form is x · sigmoid(x · (linear + cubic · x²)).
_GELU_LINEAR = tl.constexpr(1.5957691216057308)
_GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


@triton.jit
def _sigmoid(x):
    # These are one instruction each, where `tl.sigmoid`'s exp and division take eleven.
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2E))
    return root * root


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The activation and its derivative."""
    if ACTIVATION == "silu":
        opened, growth = _sigmoid(x), x
    else:
        opened = _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
        growth = x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)
    return x * opened, opened * (1 + growth * (1 - opened))


@triton.jit
def _wide_tile(first, start, rows, SHAPE: tl.constexpr, TILE: tl.constexpr):
    """In [rows, width]: a tile's corner, each offset from there, and which are real."""
    row, column = tl.arange(0, TILE.rows)[:, None], tl.arange(0, TILE.columns)[None, :]
    real = row < rows - first
    if SHAPE.width % TILE.columns:
        real &= column < SHAPE.width - start
    return tl.cast(first, tl.int64) * SHAPE.width + start, row * SHAPE.width + column, real


@triton.jit
def _store_wide(matrix, tile, numbers):
    corner, offsets, real = tile
    tl.store(matrix + corner + offsets, numbers, real)


@triton.jit
def _lora_places(matrix, first, stop, SIZE: tl.constexpr, RANK: tl.constexpr, STRIDE):
    line = first + tl.arange(0, SIZE)[:, None]
    return matrix + line * STRIDE + tl.arange(0, RANK)[None, :], line < stop


@triton.jit
def _load_rows(matrix, first, rows, PARTS: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr):
    """From one part of [rows, PARTS · rank]."""
    places, real = _lora_places(matrix, first, rows, TILE.rows, SHAPE.rank, PARTS * SHAPE.rank)
    return tl.load(places, real, 0.0)


@triton.jit
def _store_rows(matrix, tile, first, rows, PARTS: tl.constexpr):
    RANK: tl.constexpr = tile.shape[1]
    places, real = _lora_places(matrix, first, rows, tile.shape[0], RANK, PARTS * RANK)
    tl.store(places, tile, real)


@triton.jit
def _load_columns(lora_weights, part, start, SHAPE: tl.constexpr, TILE: tl.constexpr):
    matrix = lora_weights + part * SHAPE.width * SHAPE.rank
    places, real = _lora_places(matrix, start, SHAPE.width, TILE.columns, SHAPE.rank, SHAPE.rank)
    return tl.load(places, real, 0.0)


@triton.jit
def _updated(matrix, tile, by_row, by_column):
    corner, offsets, real = tile
    numbers = tl.load(matrix + corner + offsets, real, 0.0)
    return dot(by_row, tl.trans(by_column), numbers.to(tl.float32))


@triton.jit
def _steps(span, extent, STEP: tl.constexpr, TILE: tl.constexpr):
    # Unless the compiler can see that a loop runs, it makes the products wait for one another.
    return tl.maximum(tl.cdiv(tl.minimum(extent - span * TILE.span, TILE.span), STEP), 1)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gates,
    ups,
    lora_hidden,
    lora_weights,
    states,
    hidden_shares,
    rows,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
):
    """One tile of rows, over a span of the columns."""
    span, first = tl.program_id(0), tl.program_id(1) * TILE.rows
    gate_hidden = _load_rows(lora_hidden, first, rows, 2, SHAPE, TILE)
    up_hidden = _load_rows(lora_hidden + SHAPE.rank, first, rows, 2, SHAPE, TILE)

    share = tl.zeros([TILE.rows, SHAPE.rank], tl.float32)
    for step in tl.range(_steps(span, SHAPE.width, TILE.columns, TILE), num_stages=TILE.stages):
        start = span * TILE.span + step * TILE.columns
        tile = _wide_tile(first, start, rows, SHAPE, TILE)
        gate = _updated(
            gates, tile, gate_hidden, _load_columns(lora_weights, 0, start, SHAPE, TILE)
        )
        up = _updated(ups, tile, up_hidden, _load_columns(lora_weights, 1, start, SHAPE, TILE))
        state = (activate(gate, ACTIVATION)[0] * up).to(gate_hidden.dtype)
        _store_wide(states, tile, state)
        share = dot(state, _load_columns(lora_weights, 2, start, SHAPE, TILE), share)
    _store_rows(hidden_shares + span.to(tl.int64) * rows * SHAPE.rank, share, first, rows, 1)


@triton.jit(do_not_specialize=["rows"])
def _gate_gradients(
    gates,
    ups,
    lora_hidden,
    lora_weights,
    state_grads,
    last_grads,
    gate_grads,
    up_grads,
    hidden_shares,
    weight_shares,
    rows,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
):
    """One tile of columns, over a span of the rows."""
    start, span = tl.program_id(0) * TILE.columns, tl.program_id(1)
    gate_B = _load_columns(lora_weights, 0, start, SHAPE, TILE)
    up_B = _load_columns(lora_weights, 1, start, SHAPE, TILE)
    down_A = _load_columns(lora_weights, 2, start, SHAPE, TILE)
    hidden_shares += tl.program_id(0).to(tl.int64) * rows * (2 * SHAPE.rank)

    gate_share = tl.zeros([TILE.columns, SHAPE.rank], tl.float32)
    up_share, down_share = tl.zeros_like(gate_share), tl.zeros_like(gate_share)
    for step in tl.range(_steps(span, rows, TILE.rows, TILE), num_stages=TILE.stages):
        first = span * TILE.span + step * TILE.rows
        tile = _wide_tile(first, start, rows, SHAPE, TILE)
        gate_hidden = _load_rows(lora_hidden, first, rows, 2, SHAPE, TILE)
        up_hidden = _load_rows(lora_hidden + SHAPE.rank, first, rows, 2, SHAPE, TILE)
        last_grad = _load_rows(last_grads, first, rows, 1, SHAPE, TILE)
        active, derivative = activate(_updated(gates, tile, gate_hidden, gate_B), ACTIVATION)
        up = _updated(ups, tile, up_hidden, up_B)
        state_grad = _updated(state_grads, tile, last_grad, down_A)

        state = (active * up).to(gate_B.dtype)
        gate_grad = (state_grad * up * derivative).to(gate_B.dtype)
        up_grad = (state_grad * active).to(gate_B.dtype)
        _store_wide(gate_grads, tile, gate_grad)
        _store_wide(up_grads, tile, up_grad)
        gate_share = dot(tl.trans(gate_grad), gate_hidden, gate_share)
        up_share = dot(tl.trans(up_grad), up_hidden, up_share)
        down_share = dot(tl.trans(state), last_grad, down_share)
        _store_rows(hidden_shares, dot(gate_grad, gate_B), first, rows, 2)
        _store_rows(hidden_shares + SHAPE.rank, dot(up_grad, up_B), first, rows, 2)

    PART: tl.constexpr = SHAPE.width * SHAPE.rank
    weight_shares += span.to(tl.int64) * (3 * PART)
    _store_rows(weight_shares, gate_share, start, SHAPE.width, 1)
    _store_rows(weight_shares + PART, up_share, start, SHAPE.width, 1)
    _store_rows(weight_shares + 2 * PART, down_share, start, SHAPE.width, 1)


class Shape(NamedTuple):
    width: int
    rank: int


class Tile(NamedTuple):
    rows: int
    columns: int
    span: int
    """How far one program goes, along the side that it takes tile by tile."""
    stages: int


def _tile_for(gates: Tensor) -> Tile:
    """The fastest measured on an H100, or what fits the shared memory of other cards."""
    if gates.element_size() > 2:
        return Tile(16, GATE_TILE_WIDTH, GATE_SPAN, 1)
    return Tile(64, GATE_TILE_WIDTH, GATE_SPAN, 3 if is_hopper(gates.device) else 2)


def forward(
    gates: Tensor, ups: Tensor, lora_hidden: Tensor, lora_weights: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    (rows, width), tile = gates.shape, _tile_for(gates)
    inputs = [tensor.contiguous() for tensor in (gates, ups, lora_hidden, lora_weights)]
    grid = ceil_div(width, tile.span), ceil_div(rows, tile.rows)
    states, shape = gates.new_empty(rows, width), Shape(*lora_weights.shape[1:])
    shares = gates.new_empty(grid[0], rows, shape.rank)
    _gate[grid](*inputs, states, shares, rows, activation, constants(shape), constants(tile))
    return states, shares.sum(0)


def backward(tensors: list[Tensor], activation: str) -> list[Tensor]:
    gates, _, lora_hidden, lora_weights = tensors[:4]
    (rows, width), tile = gates.shape, _tile_for(gates)
    grid = ceil_div(width, tile.columns), ceil_div(rows, tile.span)
    grads = [gates.new_empty(rows, width) for _ in range(2)]
    shares = (
        gates.new_empty(grid[0], *lora_hidden.shape),
        gates.new_empty(grid[1], *lora_weights.shape),
    )
    inputs = [tensor.contiguous() for tensor in tensors]
    shape = constants(Shape(*lora_weights.shape[1:]))
    _gate_gradients[grid](*inputs, *grads, *shares, rows, activation, shape, constants(tile))
    return [*grads, *(each.sum(0) for each in shares)]
