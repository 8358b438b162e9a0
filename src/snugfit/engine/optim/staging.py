"""Working on host tensors with the device's arithmetic.

upload    | 1 | 2 | 3 | 4 |
work          | 1 | 2 | 3 | 4 |        Each part has a slot of its own from first to last,
download          | 1 | 2 | 3 | 4 |    so the link carries data both ways at once.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.engine.host import CopyStream, HostPool
from snugfit.kernels import round_up
from snugfit.planner.sizes import STAGING_SLOTS

_ALIGNMENT = 128


class Operand(NamedTuple):
    tensor: Tensor
    """Flat. Each operand of one call has as many numbers as the others, or one to a group."""
    on_host: bool = False
    read: bool = True
    written: bool = True


class Staging:
    """A ring of slots on the device, and a pool of host memory. A job's optimizers share one."""

    def __init__(self, slot_bytes: int, device: torch.device) -> None:
        self._module: Any = torch.get_device_module(device)
        self._slot_bytes, self.pool = slot_bytes, HostPool(device)
        memory = torch.empty(STAGING_SLOTS, slot_bytes, dtype=torch.uint8, device=device)
        self._slots = cycle([(slot, self._module.Event()) for slot in memory])
        self._upload, self._download = self._module.Stream(), CopyStream(device)
        # The slots' memory may have had another use, which is still queued.
        self._upload.wait_stream(self._module.current_stream())

    def run(self, work: Callable[..., Any], operands: Mapping[str, Operand]) -> None:
        """Call `work(**tensors)` with all of them on the device, in as many parts as that takes."""
        staged = [operand.tensor for operand in operands.values() if operand.on_host]
        if not staged:
            work(**{name: operand.tensor for name, operand in operands.items()})
            return
        rows = min(len(operand.tensor) for operand in operands.values())
        room = self._slot_bytes - _ALIGNMENT * (len(staged) - 1)
        most = room * rows // sum(tensor.nbytes for tensor in staged)
        # A power of two keeps every part aligned for the kernels' wide loads.
        step = rows if most >= rows else 1 << int(math.log2(most))
        parts = [o.tensor.split(step * len(o.tensor) // rows) for o in operands.values()]
        for tensors in zip(*parts, strict=True):
            cut = (o._replace(tensor=t) for o, t in zip(operands.values(), tensors, strict=True))
            self._run_in_slot(work, dict(zip(operands, cut, strict=True)))

    def finish(self) -> None:
        """Later work on the device, uploads too, finds all that has been written."""
        for stream in (self._upload, self._module.current_stream()):
            stream.wait_stream(self._download.stream)

    def _run_in_slot(self, work: Callable[..., Any], operands: Mapping[str, Operand]) -> None:
        module, (slot, vacated) = self._module, next(self._slots)
        tensors, start = {}, 0
        for name, (tensor, on_host, _, _) in operands.items():
            if on_host:
                tensor = slot[start : start + tensor.nbytes].view(tensor.dtype)
                start = round_up(start + tensor.nbytes, _ALIGNMENT)
            tensors[name] = tensor
        staged = [(tensors[name], operand) for name, operand in operands.items() if operand.on_host]

        vacated.wait(self._upload)
        with module.stream(self._upload):
            for copy, operand in staged:
                if operand.read:
                    copy.copy_(operand.tensor, non_blocking=True)
        module.current_stream().wait_stream(self._upload)
        work(**tensors)
        with self._download.copying():
            for copy, operand in staged:
                if operand.written:
                    operand.tensor.copy_(copy, non_blocking=True)
        vacated.record(self._download.stream)


class Backlog(CopyStream):
    """Work that waits for the host link on a stream of its own, while the backward pass goes on."""

    def __init__(self, limit: int, device: torch.device) -> None:
        """The backward pass does wait once the tensors that the work reads pass `limit` bytes."""
        super().__init__(device, priority=-1)
        self._limit = limit
        self._held: deque[tuple[Tensor, Any, Any]] = deque()
        """A tensor, the stream that may reuse its memory, and the event after which it may."""

    @contextmanager
    def reading(self, tensor: Tensor) -> Iterator[None]:
        owner, done = self._module.current_stream(), self._module.Event()
        with self.copying():
            yield
        done.record(self.stream)
        self._held.append((tensor, owner, done))
        while len(self._held) > 1 and sum(held[0].nbytes for held in self._held) > self._limit:
            self._let_go()

    def finish(self) -> None:
        super().finish()
        while self._held:
            self._let_go()

    def _let_go(self) -> None:
        _, owner, done = self._held.popleft()
        done.wait(owner)
