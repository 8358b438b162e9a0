"""Moving tensors between the device and the host, beside the computation."""

import mmap
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor


class HostBuffer:
    """Page-locked bytes of an exact size. PyTorch's own are rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        if device.type == "cuda":
            memory.madvise(mmap.MADV_DONTFORK)  # or a reward's worker would copy every locked page
            with suppress(OSError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self.bytes[:: mmap.PAGESIZE] = 0  # on all cores: the driver would fault them in on one
            address = self.bytes.data_ptr()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0))
            weakref.finalize(self, _unlock, self.bytes).atexit = False


def _unlock(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class HostPool:
    """Lends a buffer, and keeps the last that came back. Locking pages anew takes seconds."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._spare: HostBuffer | None = None

    def take(self, size: int) -> HostBuffer:
        spare, self._spare = self._spare, None
        if spare is not None and len(spare.bytes) >= size:
            return spare
        del spare  # first, so that the two never exist together
        return HostBuffer(size, self.device)

    def give_back(self, buffer: HostBuffer) -> None:
        self._spare = buffer


class CopyStream:
    """Copies that overlap the computation on a GPU. On a CPU they simply happen."""

    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self._module: Any = torch.get_device_module(device)
        self.stream = self._module.Stream(priority=priority)

    def copying(self) -> AbstractContextManager[Any]:
        """Copies in here start once the computation so far is done."""
        self.stream.wait_stream(self._module.current_stream())
        return self._module.stream(self.stream)

    def finish(self) -> None:
        """Further computation waits for the copies so far."""
        self._module.current_stream().wait_stream(self.stream)


class Movable:
    """Tensors whose device memory can be given up and taken again. They start on the host.

    Their storage is resized in place, so every alias of them, FSDP2's too, stays valid.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        self._on_device = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            for storage in storages.values()
            if storage.nbytes()
        ]
        sizes = [len(view) for view in self._on_device]
        self._buffer = HostBuffer(sum(sizes), device)
        self._on_host = self._buffer.bytes[: sum(sizes)].split(sizes)
        self.arrival: Any = torch.get_device_module(device).Event()
        """A stream that waits for this may read the tensors."""
        self.present = self.changed = True
        self.release()

    def release(self) -> None:
        if self.present:
            self.arrival.wait()
            for view, copy in zip(self._on_device, self._on_host, strict=True):
                if self.changed:
                    copy.copy_(view, non_blocking=True)
                view.untyped_storage().resize_(0)
            self.present = self.changed = False

    def fetch(self, stream: CopyStream) -> None:
        if not self.present:
            for view in self._on_device:
                view.untyped_storage().resize_(len(view))
            self.present = True
            with stream.copying():
                for view, copy in zip(self._on_device, self._on_host, strict=True):
                    view.copy_(copy, non_blocking=True)
                self.arrival.record()
