"""Passes that leave out the responses which add nothing to a loss, as with an advantage of zero."""

from typing import Any

import torch
from torch import Tensor

from snugfit.engine.batch import Batch
from snugfit.engine.model import LanguageModel, Loss


def logprobs_where(needed: Tensor, model: LanguageModel, batch: Batch) -> Tensor:
    """[responses, width], and zero for the responses that are not `needed`."""
    logprobs, rows = torch.zeros(batch.mask.shape), _rows(needed | bool(model.balance))
    logprobs[rows] = model.logprobs(batch.select(rows))
    return logprobs


def backward_where(
    needed: Tensor, model: LanguageModel, batch: Batch, loss: Loss, /, **arguments: Any
) -> None:
    """`model.backward` on the `needed` responses. Denominators come with the arguments."""
    needed = needed | bool(model.balance)  # every response has a part in the routers' loss
    rows = _rows(needed)
    own = {k: v[rows] if isinstance(v, Tensor) else v for k, v in arguments.items()}
    with model.measuring(not needed.any(), as_update=True):
        model.backward(batch.select(rows), loss, **own)


def _rows(needed: Tensor) -> Tensor:
    """If none is needed, the first is still measured, so that the step has its metrics."""
    return needed.nonzero()[:, 0] if needed.any() else torch.arange(1)
