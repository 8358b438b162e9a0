"""Several linear layers, with their LoRA adapters, on one input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

HIGHEST_FUSED_RANK = 64
"""Above this, an adapter is too much work to repeat in every tile of the decode kernel."""


class LoRAWeights(NamedTuple):
    """The update `scale · lora_B @ lora_A`, with `lora_A` [rank, in] and `lora_B` [out, rank]."""

    lora_A: Tensor
    lora_B: Tensor
    scale: float

    def apply(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs, self.lora_A) * self.scale, self.lora_B)


def lora_matmul(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights | None]
) -> list[Tensor]:
    """For each weight [out, in] and its update, the outputs [rows, out] of `inputs` [rows, in]."""
    return [
        linear(inputs, weight) + (0 if update is None else update.apply(inputs))
        for weight, update in zip(weights, updates, strict=True)
    ]


def fused_lora_matmul(
    inputs: Tensor, weights: Sequence[Tensor], updates: Sequence[LoRAWeights]
) -> Sequence[Tensor]:
    """`lora_matmul` for many rows and frozen weights, where the updates' cost is memory traffic.

    All updates read the input at once, and every sum happens inside a large matmul.
    """
    lora_A = torch.cat([update.lora_A * update.scale for update in updates])
    lora_Bs = [update.lora_B for update in updates]
    if not torch.is_grad_enabled():  # where torch 2.11 miscounts a function's arguments
        return _expand(inputs, inputs @ lora_A.T, weights, lora_Bs)
    return _FusedLoRAMatmul.apply(inputs, lora_A, *weights, *lora_Bs)


def with_updates(
    inputs: Tensor, outputs: Sequence[Tensor], updates: Sequence[LoRAWeights]
) -> list[Tensor]:
    """The `outputs` of several layers plus their updates, which all read the input at once."""
    lora_A = torch.cat([update.lora_A * update.scale for update in updates])
    parts = (inputs @ lora_A.T).split([len(update.lora_A) for update in updates], 1)
    return [
        output + part @ update.lora_B.T
        for output, part, update in zip(outputs, parts, updates, strict=True)
    ]


def _expand(
    inputs: Tensor, lora_hidden: Tensor, weights: Sequence[Tensor], lora_Bs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    parts = lora_hidden.split([lora_B.shape[1] for lora_B in lora_Bs], 1)
    return tuple(
        sum_of_matmuls([part, inputs], [lora_B.T, weight.T])
        for part, lora_B, weight in zip(parts, lora_Bs, weights, strict=True)
    )


class _FusedLoRAMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, lora_A: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        lora_hidden = inputs @ lora_A.T
        ctx.save_for_backward(inputs, lora_A, lora_hidden, *matrices)
        return _expand(inputs, lora_hidden, *_halves(matrices))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, lora_A, lora_hidden, *matrices = ctx.saved_tensors
        weights, lora_Bs = _halves(matrices)
        parts = lora_hidden.split([lora_B.shape[1] for lora_B in lora_Bs], 1)
        hidden_grad = torch.cat(
            [grad @ lora_B for grad, lora_B in zip(grads, lora_Bs, strict=True)], 1
        )
        lora_B_grads = [grad.T @ part for grad, part in zip(grads, parts, strict=True)]
        inputs_grad = sum_of_matmuls([hidden_grad, *grads], [lora_A, *weights])
        return inputs_grad, hidden_grad.T @ inputs, *[None] * len(weights), *lora_B_grads


def _halves(matrices: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]


# An opaque operator, since the compiler would copy the running sum for each matmul.
@torch.library.custom_op("snugfit::sum_of_matmuls", mutates_args=[])
def sum_of_matmuls(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


@sum_of_matmuls.register_fake
def _(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    return lefts[0].new_empty((lefts[0].shape[0], rights[0].shape[1]))
