"""From the head's logits, [tokens, vocabulary], to log-probabilities, gradients and samples."""

from typing import NamedTuple

import torch
from torch import Tensor

_CPU_PIECE = 1 << 19


class LogitTransform(NamedTuple):
    """cap · tanh(scale · logits / cap) / temperature, or without the tanh if no cap."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def apply(self, logits: Tensor) -> Tensor:
        """In fp32. May be `logits` itself."""
        if self.cap is not None:
            squashed = torch.tanh(logits.float() * (self.scale / self.cap))
            return squashed * (self.cap / self.temperature)
        factor = self.scale / self.temperature
        return logits.float() if factor == 1 else logits.float() * factor


def target_logprobs(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and each row's log-sum-exp."""
    logprobs = torch.empty_like(targets, dtype=torch.float32)
    lse = torch.empty_like(logprobs)
    for rows in _pieces(logits):
        scaled = transform.apply(logits[rows])
        lse[rows] = scaled.logsumexp(-1)
        logprobs[rows] = scaled.gather(1, targets[rows, None])[:, 0] - lse[rows]
    return logprobs, lse


def logprob_backward_(
    logits: Tensor, targets: Tensor, lse: Tensor, weights: Tensor, transform: LogitTransform
) -> None:
    """Overwrite `logits` with weights · d logprob(target) / d logits.

    `logits` may be a span of the vocabulary, with targets counted from the start of that span.
    """
    places = targets.clamp(0, logits.shape[1] - 1)
    for rows in _pieces(logits):
        scaled = transform.apply(logits[rows])
        grads = (scaled - lse[rows, None]).exp_().neg_()
        grads.scatter_add_(1, places[rows, None], (places[rows] == targets[rows]).float()[:, None])
        if transform.cap is not None:
            grads *= 1 - (scaled * (transform.temperature / transform.cap)).square_()
        logits[rows] = grads.mul_(weights[rows, None] * (transform.scale / transform.temperature))


def _pieces(logits: Tensor) -> list[slice]:
    """On a CPU, a few rows at a time: large temporaries miss the cache, and fault in pages."""
    if not logits.is_cpu:
        return [slice(None)]
    rows = max(1, _CPU_PIECE // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def top_p_thresholds(logits: Tensor, top_p: float, transform: LogitTransform) -> Tensor:
    """In fp32, each row's highest logit at and above which lies `top_p` of the probability."""
    likeliest = logits.sort(descending=True).values
    cumulative = transform.apply(likeliest).softmax(-1).cumsum(-1)
    last = (cumulative[:, :-1] < top_p).sum(-1, keepdim=True)
    return likeliest.gather(1, last)[:, 0].float()


def sample(
    logits: Tensor, uniforms: Tensor, thresholds: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    """The token at which each row's cumulative probability passes its number from [0, 1).

    Tokens whose logit is below the row's threshold are left out of the draw. Returns the tokens,
    and under the whole softmax their log-probabilities and each row's entropy.
    """
    logprobs = transform.apply(logits).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1)
    if thresholds is not None:
        probabilities.masked_fill_(logits < thresholds[:, None], 0)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=logits.shape[1] - 1)  # reached only by a row of NaN
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], entropies
