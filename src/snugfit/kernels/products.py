"""Several linear layers, with their LoRA adapters, on one input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

HIGHEST_FUSED_RANK = 64
"""Above this, an adapter is too much work to repeat in every tile of the decode kernel."""


class LoRAWeights(NamedTuple):
    """The update `scale · up @ down`, with `down` [rank, in] and `up` [out, rank]."""

    down: Tensor
    up: Tensor
    scale: float

    def apply(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs, self.down) * self.scale, self.up)


def products(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights | None]
) -> list[Tensor]:
    """For each weight [out, in] and its update, the outputs [rows, out] of `inputs` [rows, in]."""
    return [
        linear(inputs, weight) + (0 if update is None else update.apply(inputs))
        for weight, update in zip(weights, updates, strict=True)
    ]


def adapted_products(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights]
) -> Sequence[Tensor]:
    """`products` for many rows and frozen weights, where the updates' cost is memory traffic.

    All updates read the input at once, and every sum happens inside a large product.
    """
    down = torch.cat([update.down * update.scale for update in updates])
    ups = [update.up for update in updates]
    if not torch.is_grad_enabled():  # where torch 2.11 miscounts a function's arguments
        return _widened(inputs, inputs @ down.T, weights, ups)
    return _AdaptedProducts.apply(inputs, down, *weights, *ups)


def _widened(
    inputs: Tensor, narrow: Tensor, weights: Sequence[Tensor], ups: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    parts = narrow.split([up.shape[1] for up in ups], 1)
    return tuple(
        sum_of_products([part, inputs], [up.T, weight.T])
        for part, up, weight in zip(parts, ups, weights, strict=True)
    )


class _AdaptedProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, down: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        narrow = inputs @ down.T
        ctx.save_for_backward(inputs, down, narrow, *matrices)
        return _widened(inputs, narrow, *_halves(matrices))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, narrow, *matrices = ctx.saved_tensors
        weights, ups = _halves(matrices)
        parts = narrow.split([up.shape[1] for up in ups], 1)
        narrow_grad = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], 1)
        up_grads = [grad.T @ part for grad, part in zip(grads, parts, strict=True)]
        inputs_grad = sum_of_products([narrow_grad, *grads], [down, *weights])
        return inputs_grad, narrow_grad.T @ inputs, *[None] * len(weights), *up_grads


def _halves(matrices: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]


# An opaque operator, since the compiler would copy the running sum for each product.
@torch.library.custom_op("snugfit::sum_of_products", mutates_args=[])
def sum_of_products(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


@sum_of_products.register_fake
def _(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    return lefts[0].new_empty((lefts[0].shape[0], rights[0].shape[1]))
