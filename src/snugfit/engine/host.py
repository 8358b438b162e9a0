"""Moving tensors between the device and the host, beside the computation."""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class HostBuffer:
    """Page-locked bytes of an exact size. PyTorch's own are rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        if device.type == "cuda":
            address = self.bytes.data_ptr()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0))
            weakref.finalize(self, _unlock, self.bytes).atexit = False

    def like(self, tensor: Tensor) -> Tensor:
        return self.bytes[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _unlock(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class SpareZeros:
    """Lends fp32 zeros on the host, and keeps the last that came back for the next borrower.

    Faulting in fresh pages for a model's gradients takes much longer than clearing old ones.
    """

    def __init__(self) -> None:
        self._spare = torch.empty(0)

    def take(self, count: int) -> Tensor:
        spare, self._spare = self._spare, torch.empty(0)
        if len(spare) >= count:
            return spare[:count].zero_()
        del spare  # first, so that the two never exist together
        return torch.zeros(count)

    def give_back(self, borrowed: Tensor) -> None:
        self._spare = torch.empty(0).set_(borrowed.untyped_storage())


class CopyStream:
    """Copies that overlap the computation on a GPU. On a CPU they simply happen."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Copies in here start once the computation so far is done."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def finish(self) -> None:
        """Further computation waits for the copies so far."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)


class Movable:
    """Weights whose device memory can be given up and taken again.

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
        self._on_host = self._buffer.bytes.split(sizes)
        self.present = True
        self.release(changed=True)

    def release(self, *, changed: bool = False) -> None:
        if self.present:
            for view, copy in zip(self._on_device, self._on_host, strict=True):
                if changed:
                    copy.copy_(view, non_blocking=True)
                view.untyped_storage().resize_(0)
            self.present = False

    def fetch(self, stream: CopyStream) -> None:
        """Start the copy. The weights may be read after `stream.finish()`."""
        if not self.present:
            for view in self._on_device:
                view.untyped_storage().resize_(len(view))
            self.present = True
            with stream.copying():
                for view, copy in zip(self._on_device, self._on_host, strict=True):
                    view.copy_(copy, non_blocking=True)
