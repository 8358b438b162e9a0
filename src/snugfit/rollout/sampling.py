"""Sampling parameters, with top-k and top-p as a threshold under each row's logits."""

from typing import NamedTuple

from torch import Tensor

from snugfit.kernels.logits import LogitTransform


class SamplingParams(NamedTuple):
    """How tokens are drawn, and which end a completion. A `top_k` of 1 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()


def logit_thresholds(
    logits: Tensor, transform: LogitTransform, params: SamplingParams
) -> Tensor | None:
    """The least raw logit that may be drawn in each row; None if any may. Top-k comes first."""
    if params.top_k:
        likeliest = logits.topk(min(params.top_k, logits.shape[1])).values
    elif params.top_p < 1:
        likeliest = logits.sort(descending=True).values
    else:
        return None
    if params.top_p == 1:
        return likeliest[:, -1].float().contiguous()
    cumulative = transform.apply(likeliest).softmax(-1).cumsum(-1)
    last = (cumulative[:, :-1] < params.top_p).sum(-1, keepdim=True)
    return likeliest.gather(1, last)[:, 0].float()
