"""The routers' balance loss (Fedus et al. 2021), as transformers gives it for one sequence.

    experts · Σ_e (the share of tokens that pick e) · (the mean probability of e)

Both factors are taken over all of a sequence's tokens in all layers. No sequence counts another's
tokens, so the loss is the same however a step is packed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.models.backbone import Backbone
from snugfit.models.routers import Routing
from snugfit.models.rows import PackedSequence


def balance_coefficient(config: Any) -> float:
    """Zero unless the model's config asks for the loss."""
    text = config.get_text_config()
    is_asked = getattr(text, "output_router_logits", False)
    return getattr(text, "router_aux_loss_coef", 0.0) if is_asked else 0.0


class BalanceLoss:
    """Sums the routers' scores over a pass with gradients, from `begin` until `finish`."""

    def __init__(self, backbone: Backbone) -> None:
        self._layers = len(backbone.routings)
        self._row: PackedSequence | None = None
        self._sums: Any = 0
        for index, routing in backbone.routings.items():
            block, routing.keeps_scores = backbone.blocks[index], True
            block.forward = partial(self._run, block.forward, routing)

    def begin(self, row: PackedSequence) -> None:
        self._row, self._sums = row, 0

    def finish(self) -> Tensor:
        """The sum of the losses of the row's sequences."""
        row, sums, self._row, self._sums = self._row, self._sums, None, 0
        assert row is not None
        starts = row.branch_starts
        roots, prefixes, stops = row.roots[starts], row.depths[starts], row.visible_until[starts]
        bounds = torch.from_numpy(np.stack((roots, roots + prefixes, starts, stops)))
        root, stem, start, stop = bounds.to(sums.device, non_blocking=True)
        before = pad(sums.double().cumsum(1), (0, 0, 1, 0))
        totals = before[:, stem] - before[:, root] + before[:, stop] - before[:, start]
        picks, probabilities = totals / (self._layers * (stem - root + stop - start))[:, None]
        return (sums.shape[-1] * (picks * probabilities).sum()).float()

    def _run(self, forward: Callable[..., Any], routing: Routing, *args: Any, **kwargs: Any) -> Any:
        try:
            output = forward(*args, **kwargs)
        finally:  # left there, a recomputed block's scores would keep all its activations
            scores, routing.scores = routing.scores, None
        if self._row is not None and scores is not None:
            best = scores.detach().topk(routing.active).indices
            picks = torch.zeros_like(scores).scatter_(1, best, 1.0)
            self._sums = self._sums + torch.stack((picks, scores))
        return output
