"""Which weights are on the device now, for models that are parked or streamed."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.engine.host import CopyStream, Movable
from snugfit.models.backbone import Backbone
from snugfit.planner.plan import StreamedCounts, streaming_order


class Residence:
    """One for all of a job's trunks: using any of them sends the others' movable weights away."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, CopyStream(device)
        self._fetched: dict[Movable, bool] = {}
        """Whether each stays until the next generation, whichever trunk is used."""

    def hold(
        self, needed: Collection[Movable], spared: Collection[Movable], generating: bool
    ) -> None:
        """Bring what is needed, once all else that is not spared has left."""
        for tensors, stays in list(self._fetched.items()):
            if (generating or not stays) and tensors not in needed and tensors not in spared:
                tensors.release()
                del self._fetched[tensors]
        for tensors in needed:
            if not tensors.present:
                self.fetch(tensors).wait()

    def fetch(self, tensors: Movable, *, until_generation: bool = False) -> Any:
        """Returns the event of their arrival."""
        tensors.fetch(self._stream)
        self._fetched[tensors] = until_generation
        return tensors.arrival


class BlockStream:
    """A trunk's streamed blocks. While one runs, the next is on its way and the rest are away."""

    def __init__(self, residence: Residence, layers: int, counts: StreamedCounts) -> None:
        self._residence, self._counts = residence, counts
        self.movable = streaming_order(layers)[: max(counts)]
        self.weights: dict[int, Movable] = {}
        self._streamed: list[int] = []

    def begin(self, parked: Collection[Movable], generating: bool) -> None:
        """Bring `parked`, and the blocks that stay through a phase. Its first two may stay too."""
        count = self._counts.generation if generating else self._counts.packs
        streamed = self._streamed = sorted(self.movable[:count])
        staying = [weights for index, weights in self.weights.items() if index not in streamed]
        first = [weights for index, weights in self.weights.items() if index in streamed[:2]]
        self._residence.hold([*parked, *staying], first, generating)

    def feed(self, backbone: Backbone) -> None:
        """Make a backbone's blocks wait for their weights, in both passes."""
        for index in self.movable:
            block = backbone.blocks[index]
            block.register_forward_pre_hook(partial(self._await, index))
            block.register_forward_hook(partial(self._await_in_backward, index))

    def reach(self, index: int) -> Any:
        """A block is about to be read. Returns the event of its arrival, if it is streamed."""
        streamed = self._streamed
        if index not in streamed:
            return None
        place = streamed.index(index)
        if torch._C._current_graph_task_id() >= 0:  # in a backward pass, with a forward one to come
            following = abs(place - 1)
        elif place == len(streamed) - 1 and torch.is_grad_enabled():
            following = place - 1
        else:
            following = place + 1
        upcoming = streamed[following % len(streamed)]
        for other in set(streamed) - {index, upcoming}:
            self.weights[other].release()
        arrival = self._residence.fetch(self.weights[index])
        self._residence.fetch(self.weights[upcoming])
        return arrival

    def _await(self, index: int, *_: Any) -> None:
        if (arrival := self.reach(index)) is not None:
            arrival.wait()

    def _await_in_backward(self, index: int, block: Any, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(partial(self._await, index))
