"""A gated MLP with frozen weights and LoRA, whose updates never pass over a wide tensor alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from snugfit.kernels.products import LoRAWeights, sum_of_products

HIGHEST_GATE_RANK = 32
"""Above this, the kernel's gradient overflows the registers, and separate matmuls are faster."""
GATE_TILE_WIDTH = 64
GATE_SPAN = 1024
_SMALLEST_PADDED_RANK = 16
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def padded_rank(rank: int) -> int:
    """A power of two that a tile's matmul takes."""
    return max(_SMALLEST_PADDED_RANK, 1 << (rank - 1).bit_length())


def adapted_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    updates: Sequence[LoRAWeights | None],
    gate: Callable[..., tuple[Tensor, Tensor]],
    activation: str,
) -> Tensor:
    """`inputs` [rows, in] through the layers that make gates and values, and the last one."""
    rank = padded_rank(max(len(update.down) for update in updates if update is not None))
    downs, ups = zip(*map(_factors, weights, updates, [rank] * 3), strict=True)
    narrow, gates, values = _Opening.apply(inputs, torch.cat(downs[:2]), weights[0], weights[1])
    wide = torch.stack((ups[0], ups[1], downs[2].T))
    states, narrow = gate(gates, values, narrow, wide, activation)
    return _Closing.apply(narrow, states, ups[2], weights[2])


def unadapted_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    gate: Callable[..., tuple[Tensor, Tensor]],
    activation: str,
) -> Tensor:
    """Rounds as `adapted_mlp` does, so that a new adapter starts equal to its reference."""
    rank, width = padded_rank(1), len(weights[0])
    nothing = inputs.new_zeros(inputs.shape[0], 2 * rank), inputs.new_zeros(3, width, rank)
    states, _ = gate(inputs @ weights[0].T, inputs @ weights[1].T, *nothing, activation)
    return states @ weights[2].T


def _factors(weight: Tensor, update: LoRAWeights | None, rank: int) -> tuple[Tensor, Tensor]:
    """The scaled `down` and the `up`, filled with zeros to that rank."""
    if update is None:
        return weight.new_zeros(rank, weight.shape[1]), weight.new_zeros(len(weight), rank)
    missing = rank - len(update.down)
    return pad(update.down * update.scale, (0, 0, 0, missing)), pad(update.up, (0, missing))


class _Opening(torch.autograd.Function):
    """Three products with one input, whose gradient is summed inside the products."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, down: Tensor, gate_weight: Tensor, value_weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(inputs, down, gate_weight, value_weight)
        return inputs @ down.T, inputs @ gate_weight.T, inputs @ value_weight.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *matrices = ctx.saved_tensors
        return sum_of_products(list(grads), matrices), grads[0].T @ inputs, None, None


class _Closing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, narrow: Tensor, states: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, up, weight)
        return sum_of_products([narrow, states], [up.T, weight.T])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        narrow, up, weight = ctx.saved_tensors
        return grad @ up, grad @ weight, grad.T @ narrow, None


def gate(
    gates: Tensor, values: Tensor, narrow: Tensor, wide: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The MLP's states [rows, width], and the narrow product [rows, rank] of the last update.

    `gates` and `values` [rows, width] lack their updates, whose narrow products lie side by side in
    `narrow` [rows, 2 · rank]. `wide` [3, width, rank] holds their `up`, then the last one's `down`.
    """
    for_gates, for_values = narrow.chunk(2, 1)
    gates, values = gates + for_gates @ wide[0].T, values + for_values @ wide[1].T
    states = ACTIVATIONS[activation](gates) * values
    return states, states @ wide[2]
