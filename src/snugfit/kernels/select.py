"""Choosing between the kernels and their references."""

import os
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from snugfit.kernels import attention, logits, matmul, ops, steps, updates


class Kernels(NamedTuple):
    row_attention: Callable[..., Tensor]
    decode_attention: Callable[..., Tensor]
    extend_attention: Callable[..., Tensor]
    target_logprobs: Callable[..., tuple[Tensor, Tensor]]
    logprob_backward_: Callable[..., None]
    top_p_thresholds: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, Tensor, Tensor]]
    advance: Callable[..., None]
    lora_matmul: Callable[..., list[Tensor]]
    accumulate: Callable[..., None]
    update: Callable[..., None]


PORTABLE = Kernels(
    attention.row_attention,
    attention.decode_attention,
    attention.extend_attention,
    logits.target_logprobs,
    logits.logprob_backward_,
    logits.top_p_thresholds,
    logits.sample,
    steps.advance,
    matmul.lora_matmul,
    updates.accumulate,
    updates.update,
)


def select_kernels(triton: bool) -> Kernels:
    if not triton:
        return PORTABLE
    from triton import knobs

    from snugfit.kernels import (
        attention_triton,
        extend_attention_triton,
        logits_triton,
        matmul_triton,
        steps_triton,
        updates_triton,
    )

    # Left unset, the compiler moves Triton's cache when it builds a block, but not when it finds
    # one built. A job's second run would then build our kernels again.
    os.environ.setdefault("TRITON_CACHE_DIR", knobs.cache.dir)
    return Kernels(
        ops.row_attention,
        attention_triton.decode_attention,
        extend_attention_triton.extend_attention,
        logits_triton.target_logprobs,
        logits_triton.logprob_backward_,
        logits_triton.top_p_thresholds,
        logits_triton.sample,
        steps_triton.advance,
        matmul_triton.lora_matmul,
        updates_triton.accumulate,
        updates_triton.update,
    )
