"""The Triton kernels of a training pass as PyTorch operators: shapes, gradients and workspaces.

Triton is imported only when one runs, so the planner can trace them where it is not installed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import ceil_div
from snugfit.kernels.attention import key_gradient_copies
from snugfit.kernels.fp8 import product_workspace
from snugfit.kernels.mlp import GATE_SPAN, GATE_TILE_WIDTH

WORKSPACES: dict[str, Callable[..., list[int]]] = {}
"""By operator: from its arguments, the bytes of each buffer that it holds only while it runs."""


def row_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """Takes the arguments of `attention.row_attention`."""
    return _attention(query.contiguous(), key.contiguous(), value.contiguous(), *rest)[0]


@torch.library.custom_op("snugfit::row_attention", mutates_args=[])
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_info: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    from snugfit.kernels.row_attention_triton import forward

    results = _empty_attention(query)
    forward((query, key, value, mask_info, sinks), results, (scale, window, softcap))
    return results


@_attention.register_fake
def _empty_attention(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads = query.shape[:2]
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


@torch.library.custom_op("snugfit::row_attention_backward", mutates_args=[])
def _attention_backward(
    tensors: list[Tensor], scale: float, window: int | None, softcap: float | None
) -> list[Tensor]:
    """Of the query, key and value, given the tensors of `_attention` and its output's gradient.

    A key head's gradient may come in several shares, side by side. Last come the deltas,
    [heads, tokens]: each output times its gradient, summed.
    """
    from snugfit.kernels.row_attention_triton import backward

    grads = _empty_attention_grads(tensors)
    backward(tensors, grads, (scale, window, softcap))
    return grads


@_attention_backward.register_fake
def _empty_attention_grads(tensors: list[Tensor], *_: object) -> list[Tensor]:
    query, key = tensors[:2]
    tokens, kv_heads, dim = key.shape
    shape = (tokens, kv_heads * key_gradient_copies(query.shape[1], kv_heads), dim)
    deltas = tensors[5].new_empty(tensors[5].shape)
    return [query.new_empty(query.shape), key.new_empty(shape), key.new_empty(shape), deltas]


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, inputs[7])
    ctx.params = inputs[4:7]


def _attention_grads(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sinks = ctx.saved_tensors
    query_grad, *shares, deltas = _attention_backward([*saved, grad.contiguous()], *ctx.params)
    summed = [each.unflatten(1, (saved[1].shape[1], -1)).sum(2) for each in shares]
    sink_grad = None
    if sinks is not None and ctx.needs_input_grad[7]:
        weights = torch.exp(sinks.float()[:, None] - saved[5] * math.log(2))  # which is in base 2
        sink_grad = -(weights * deltas).sum(1).to(sinks.dtype)
    return query_grad, *summed, None, None, None, None, sink_grad


_attention.register_autograd(_attention_grads, setup_context=_save_attention)


@torch.library.custom_op("snugfit::gate", mutates_args=[])
def gate(
    gates: Tensor, ups: Tensor, lora_hidden: Tensor, lora_weights: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """`mlp.gate`. The rank must be a power of two, and 16 at least."""
    from snugfit.kernels.mlp_triton import forward

    return forward(gates, ups, lora_hidden, lora_weights, activation)


@gate.register_fake
def _(
    gates: Tensor, ups: Tensor, lora_hidden: Tensor, lora_weights: Tensor, _: str
) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), gates.new_empty(gates.shape[0], lora_weights.shape[2])


@torch.library.custom_op("snugfit::gate_backward", mutates_args=[])
def _gate_backward(tensors: list[Tensor], activation: str) -> list[Tensor]:
    """Of the four inputs of `gate`, given those and the gradients of its two outputs."""
    from snugfit.kernels.mlp_triton import backward

    return backward(tensors, activation)


@_gate_backward.register_fake
def _(tensors: list[Tensor], activation: str) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:4]]


def _save_gate(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _gate_grads(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return *_gate_backward([*ctx.saved_tensors, *grads], ctx.activation), None


gate.register_autograd(_gate_grads, setup_context=_save_gate)
# Each is the partial sums that programs store before they are added.
WORKSPACES["snugfit::gate"] = lambda gates, _, lora_hidden, *__: [
    ceil_div(gates.shape[1], GATE_SPAN) * lora_hidden.nbytes // 2
]
WORKSPACES["snugfit::gate_backward"] = lambda tensors, _: [
    ceil_div(tensors[0].shape[1], GATE_TILE_WIDTH) * tensors[2].nbytes,
    len(tensors[0]) * ceil_div(tensors[3].nbytes, GATE_SPAN),
    tensors[3].nbytes,  # for a last span that is not whole
]
WORKSPACES["snugfit::fp8_product"] = product_workspace
