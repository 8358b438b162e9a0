"""Choosing between the kernels and their references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from snugfit.kernels import attention, logits, quantised


class Kernels(NamedTuple):
    decode_attention: Callable[..., Tensor]
    target_logprobs: Callable[..., tuple[Tensor, Tensor]]
    write_slopes: Callable[..., None]
    sample: Callable[..., tuple[Tensor, Tensor]]
    dequantise: Callable[..., Tensor]


PORTABLE = Kernels(
    attention.decode_attention,
    logits.target_logprobs,
    logits.write_slopes,
    logits.sample,
    quantised.dequantise,
)


def select_kernels(tuned: bool) -> Kernels:
    if not tuned:
        return PORTABLE
    from snugfit.kernels import attention_triton, logits_triton, quantised_triton

    return Kernels(
        attention_triton.decode_attention,
        logits_triton.target_logprobs,
        logits_triton.write_slopes,
        logits_triton.sample,
        quantised_triton.dequantise,
    )
