"""Recording the experts that sampling chose, so that training can take the same ones.

Rounding tips a router's close calls, and a token that then meets other experts in the update gets
the gradient of a model that never sampled it (Ma et al. 2025, rollout routing replay).
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from snugfit.models.backbone import Backbone
from snugfit.models.routers import FREE
from snugfit.rollout.scheduler import Prefix, Request


class RoutingRecorder:
    """Writes each pass's choices to the `experts` of its prefixes and requests."""

    def __init__(self, backbone: Backbone, is_on: bool) -> None:
        self._routings = list(backbone.routings.values()) if is_on else []
        self.width = sum(routing.active for routing in self._routings)
        """How many experts a token has in all layers. Zero if nothing is recorded."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        for routing in self._routings:
            routing.records, routing.forced = True, None
        try:
            yield
        finally:
            for routing in self._routings:
                routing.records = False

    def chosen(self, tokens: Tensor) -> Tensor:
        """[tokens, width], of the pass that has just run over `tokens`."""
        layers = []
        for routing in self._routings:
            chosen, routing.chosen = routing.chosen, None
            shape = len(tokens), routing.active
            layers.append(tokens.new_full(shape, FREE) if chosen is None else chosen)
        return torch.cat(layers, 1).short()

    def after_pass(
        self, tokens: Tensor, owners: Iterable[tuple[Prefix | Request | None, int, int]]
    ) -> None:
        """`owners` say, for each run of `tokens`, whose it is, where it starts there, its size."""
        if self.width:
            chosen, end = self.chosen(tokens).cpu().numpy(), 0
            for owner, start, size in owners:
                end += size
                if owner is not None:
                    _write(owner, start, chosen[end - size : end])

    def after_sequence(self, tokens: Tensor, requests: Iterable[Request]) -> None:
        """The pass ran all the `tokens` that these requests have, prefix and all."""
        if self.width:
            chosen = self.chosen(tokens).cpu().numpy()
            for request in requests:
                shared = len(request.prefix.tokens)
                _write(request.prefix, 0, chosen[:shared])
                _write(request, 0, chosen[shared:])

    def after_steps(self, requests: Iterable[Request], chosen: Tensor) -> None:
        """`chosen` is [steps, requests, width]. Call before the requests get their new tokens."""
        for request, own in zip(requests, chosen.cpu().numpy().swapaxes(0, 1), strict=True):
            _write(request, len(request.tokens), own)


def _write(owner: Prefix | Request, start: int, chosen: np.ndarray) -> None:
    """What lay past `start` is dropped: a row may have decoded beyond its stop."""
    owner.experts[start * chosen.shape[1] * chosen.itemsize :] = chosen.tobytes()
