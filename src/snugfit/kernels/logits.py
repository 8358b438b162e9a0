"""From the head's raw output, [tokens, vocabulary], to log-probabilities, slopes and samples."""

from typing import NamedTuple

import torch
from torch import Tensor

_CPU_PIECE = 1 << 19


class LogitTransform(NamedTuple):
    """logits = cap · tanh(scale · raw / cap) / temperature, or without the tanh if no cap."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def apply(self, raw: Tensor) -> Tensor:
        """In fp32. May be `raw` itself."""
        if self.cap is not None:
            return torch.tanh(raw.float() * (self.scale / self.cap)) * (self.cap / self.temperature)
        factor = self.scale / self.temperature
        return raw.float() if factor == 1 else raw.float() * factor


def target_logprobs(
    raw: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and each row's log-sum-exp."""
    logprobs = torch.empty_like(targets, dtype=torch.float32)
    lse = torch.empty_like(logprobs)
    for rows in _pieces(raw):
        logits = transform.apply(raw[rows])
        lse[rows] = logits.logsumexp(-1)
        logprobs[rows] = logits.gather(1, targets[rows, None])[:, 0] - lse[rows]
    return logprobs, lse


def logprob_backward_(
    raw: Tensor, targets: Tensor, lse: Tensor, weights: Tensor, transform: LogitTransform
) -> None:
    """Overwrite `raw` with weights · d logprob(target) / d raw.

    `raw` may be a span of the vocabulary, with targets counted from the start of that span.
    """
    places = targets.clamp(0, raw.shape[1] - 1)
    for rows in _pieces(raw):
        logits = transform.apply(raw[rows])
        slopes = (logits - lse[rows, None]).exp_().neg_()
        slopes.scatter_add_(1, places[rows, None], (places[rows] == targets[rows]).float()[:, None])
        if transform.cap is not None:
            slopes *= 1 - (logits * (transform.temperature / transform.cap)).square_()
        raw[rows] = slopes.mul_(weights[rows, None] * (transform.scale / transform.temperature))


def _pieces(raw: Tensor) -> list[slice]:
    """On a CPU, a few rows at a time: large temporaries miss the cache, and fault in pages."""
    if not raw.is_cpu:
        return [slice(None)]
    rows = max(1, _CPU_PIECE // raw.shape[1])
    return [slice(start, start + rows) for start in range(0, len(raw), rows)]


def sample(
    raw: Tensor, uniforms: Tensor, floors: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """The token at which each row's cumulative probability passes its number from [0, 1).

    Tokens whose raw value is below the row's floor are left out of the draw. Returns the tokens
    and their log-probabilities under the whole softmax.
    """
    logprobs = transform.apply(raw).log_softmax(-1)
    probabilities = logprobs.exp()
    if floors is not None:
        probabilities.masked_fill_(raw < floors[:, None], 0)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=raw.shape[1] - 1)  # reached only by a row of NaN
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
