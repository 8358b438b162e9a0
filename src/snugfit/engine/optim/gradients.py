"""Summing a model's gradients over packs and ranks, in fp32 so that they lose no digits."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from snugfit.engine.optim.pieces import Pieces, Span
from snugfit.engine.optim.placement import PlacedArray
from snugfit.engine.optim.staging import Backlog, Staging
from snugfit.engine.trunk import Trunk
from snugfit.planner.sizes import StateLayout


class Gradients:
    """A model's gradient totals, which take memory from a first backward pass until `discard`."""

    def __init__(self, pieces: Pieces, layout: StateLayout, trunk: Trunk, staging: Staging) -> None:
        self._pieces, self._host_share, self._ranks = pieces, layout.on_host.gradients, trunk.ranks
        self._accumulate = trunk.kernels.accumulate
        self._staging, self._backlog = staging, Backlog(layout.backlog_bytes, trunk.device)
        self._totals: PlacedArray | None = None
        self._begun: set[str] = set()
        """The weights whose totals hold something. The others are neither cleared nor uploaded."""
        self._norms: dict[int, dict[str, Tensor]] = {}
        """Of the host's pieces, by weight. Taken in passing, they save a trip over the link."""

    def allocate(self) -> PlacedArray:
        """Call ahead of a backward pass, whose hooks may run on another stream."""
        if self._totals is None:
            share, pool = self._host_share, self._staging.pool
            self._totals = PlacedArray(self._pieces, torch.float32, share, pool, by_group=False)
        return self._totals

    def add(self, name: str, gradient: Tensor, factor: float) -> None:
        """`gradient` is flat. Call `settle` after a backward pass's last."""
        totals, first = self.allocate(), name not in self._begun
        self._begun.add(name)
        spans = self._pieces.spans[name]
        for span in spans:
            if not totals.on_host[span.piece]:
                self._accumulate(totals.span(span).tensor, gradient[span.in_weight], factor, first)
        if staged := [span for span in spans if totals.on_host[span.piece]]:
            with self._backlog.reading(gradient):
                for span in staged:
                    work = partial(self._add_staged, span, gradient[span.in_weight], factor, first)
                    self._staging.run(work, {"total": totals.span(span, read=not first)})

    def settle(self) -> None:
        if self._host_share:
            self._backlog.finish()
            self._staging.finish()

    def reduce(self) -> float:
        """Sum over the ranks. Returns the norm of the whole model's gradient, the same on all."""
        totals, ranks = self.allocate(), self._ranks
        for name in self._pieces.spans.keys() - self._begun:
            for span in self._pieces.spans[name]:
                self._staging.run(torch.zero_, {"input": totals.span(span, read=False)})
        self._staging.finish()

        measured: dict[bool, list[Tensor]] = {True: [], False: []}
        for index, piece in enumerate(self._pieces):
            total, found = totals.piece(index), measured[piece.sharded]
            if ranks.copies(piece.sharded) > 1:
                self._staging.run(partial(self._sum, piece.sharded, found), {"total": total})
            else:
                found += self._norms.get(index, {}).values() if total.on_host else [total.tensor]
        self._staging.finish()

        sharded, whole = (float(get_total_norm(measured[kind])) ** 2 for kind in (True, False))
        # Every rank takes the first team's figures, so all clip and skip alike.
        squares = ranks.gather(sharded + (whole if ranks.leads else 0.0))
        return math.sqrt(sum(squares[: ranks.shards]))

    def discard(self) -> None:
        self.settle()
        if self._totals is not None and self._totals.host is not None:
            self._staging.pool.give_back(self._totals.host)
        self._totals = None
        self._begun.clear()
        self._norms.clear()

    def _add_staged(
        self, span: Span, gradient: Tensor, factor: float, first: bool, total: Tensor
    ) -> None:
        self._accumulate(total, gradient, factor, first)
        self._norms.setdefault(span.piece, {})[span.name] = torch.linalg.vector_norm(total)

    def _sum(self, sharded: bool, norms: list[Tensor], total: Tensor) -> None:
        self._ranks.sum_over_copies(total, sharded)
        norms.append(torch.linalg.vector_norm(total))
