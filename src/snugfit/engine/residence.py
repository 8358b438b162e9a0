"""Which weights are on the device now, for models that are parked or streamed."""

from collections.abc import Callable
from typing import Any

import torch

from snugfit.engine.host import CopyStream, Movable


class Residence:
    """One for all of a job's trunks: using any of them sends the others' movable weights away."""

    def __init__(self, device: torch.device) -> None:
        self._stream = CopyStream(device)
        self._user: object = None
        self._present: dict[Movable, bool] = {}
        """Whether each may have changed since it came."""

    def enter(self, user: object, parked: Movable | None, trained: bool) -> None:
        if user is not self._user:
            self._keep_only()
            self._user = user
        if parked is not None:
            self._fetch(parked, trained)
            self._stream.finish()

    def streaming(
        self, blocks: list[Movable], index: int, forward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Wrap a block's forward, so that it finds its weights and the next are on their way."""

        def run(*args: Any, **kwargs: Any) -> Any:
            # A block that runs during the backward pass is being recomputed, last to first.
            following = index + (1 if torch._C._current_graph_task_id() < 0 else -1)
            upcoming = blocks[following % len(blocks)]
            self._keep_only(blocks[index], upcoming)
            self._fetch(blocks[index], False)
            self._stream.finish()
            self._fetch(upcoming, False)
            return forward(*args, **kwargs)

        return run

    def _fetch(self, weights: Movable, trained: bool) -> None:
        weights.fetch(self._stream)
        self._present[weights] = trained

    def _keep_only(self, *kept: Movable) -> None:
        self._stream.finish()
        for weights in [weights for weights in self._present if weights not in kept]:
            weights.release(changed=self._present.pop(weights))
