"""Playing rank 0 of many in one process. Every other rank answers as this one does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.distributed.ranks import Ranks

_BACKEND = "phantom"
_c10d: Any = torch._C._distributed_c10d  # its stubs describe only the newest signatures


@contextmanager
def phantom_ranks(device: torch.device, size: int, per_machine: int) -> Iterator[Ranks]:
    """Memory and arithmetic are those of the real job, and the results mean nothing."""
    if size == 1:
        yield Ranks(device)
        return
    dist.Backend.register_backend(_BACKEND, _Echo, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=size)
    try:
        yield _Alone(device, 0, size, per_machine)
    finally:
        dist.destroy_process_group()


class _Alone(Ranks):
    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def all_to_all(self, parts: Sequence[Any], counts: list[int]) -> Any:
        return parts[0]


def _done(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _c10d._create_work_from_future(future)


class _Echo(_c10d.ProcessGroup):
    """PyTorch's own fake group leaves outputs unwritten, and a NaN there would skip the update."""

    def __init__(self, options: Any, _: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name = options.group_id

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return _BACKEND

    def allreduce(self, tensors: Any, *_: Any, **__: Any) -> Any:
        return _done(tensors)

    def all_gather_single(self, output: Tensor, own: Tensor, *_: Any, **__: Any) -> Any:
        output.view(self.size(), -1)[1:] = own.view(1, -1)
        output.view(self.size(), -1)[0] = own.view(-1)
        return _done(output)

    def all_gather_single_coalesced(self, outputs: Any, parts: Any, *_: Any, **__: Any) -> Any:
        for output, own in zip(outputs, parts, strict=True):
            self.all_gather_single(output, own)
        return _done(outputs)

    def reduce_scatter_single(self, output: Tensor, entire: Tensor, *_: Any, **__: Any) -> Any:
        output.view(-1).copy_(entire.view(self.size(), -1)[0])
        return _done(output)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
