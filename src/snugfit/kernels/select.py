"""Choosing between the kernels and their references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from snugfit.kernels import (
    attention,
    gating,
    logits,
    ops,
    products,
    quantised,
    row_attention,
    updates,
)


class Kernels(NamedTuple):
    row_attention: Callable[..., Tensor]
    decode_attention: Callable[..., Tensor]
    target_logprobs: Callable[..., tuple[Tensor, Tensor]]
    logprob_backward_: Callable[..., None]
    sample: Callable[..., tuple[Tensor, Tensor]]
    dequantise: Callable[..., Tensor]
    products: Callable[..., list[Tensor]]
    gate: Callable[..., tuple[Tensor, Tensor]]
    accumulate: Callable[..., None]
    update: Callable[..., None]


PORTABLE = Kernels(
    row_attention.row_attention,
    attention.decode_attention,
    logits.target_logprobs,
    logits.logprob_backward_,
    logits.sample,
    quantised.dequantise,
    products.products,
    gating.gate,
    updates.accumulate,
    updates.update,
)


def select_kernels(tuned: bool) -> Kernels:
    if not tuned:
        return PORTABLE
    from snugfit.kernels import (
        attention_triton,
        logits_triton,
        products_triton,
        quantised_triton,
        updates_triton,
    )

    return Kernels(
        ops.row_attention,
        attention_triton.decode_attention,
        logits_triton.target_logprobs,
        logits_triton.logprob_backward_,
        logits_triton.sample,
        quantised_triton.dequantise,
        products_triton.products,
        ops.gate,
        updates_triton.accumulate,
        updates_triton.update,
    )
