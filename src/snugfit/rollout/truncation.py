"""Top-k and top-p, as a floor under each row's logits."""

from typing import NamedTuple

from torch import Tensor

from snugfit.kernels.logits import LogitTransform


class Drawing(NamedTuple):
    """How tokens are drawn, and which end a completion. A `top_k` of 1 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()


def truncation_floors(raw: Tensor, transform: LogitTransform, drawing: Drawing) -> Tensor | None:
    """The least raw logit that may be drawn in each row; None if any may. Top-k comes first."""
    if drawing.top_k:
        likeliest = raw.topk(min(drawing.top_k, raw.shape[1])).values
    elif drawing.top_p < 1:
        likeliest = raw.sort(descending=True).values
    else:
        return None
    if drawing.top_p == 1:
        return likeliest[:, -1].float().contiguous()
    cumulative = transform.apply(likeliest).softmax(-1).cumsum(-1)
    last = (cumulative[:, :-1] < drawing.top_p).sum(-1, keepdim=True)
    return likeliest.gather(1, last)[:, 0].float()
