"""Arrays of training state, whose pieces lie on the device or on the host."""

from itertools import compress

import torch
from torch import Tensor

from snugfit.engine.host import HostPool
from snugfit.engine.optim.pieces import Pieces, Span
from snugfit.engine.optim.staging import Operand
from snugfit.kernels import round_up

_ALIGNMENT = 16


class PlacedArray:
    """A number for each trained weight. The device's part starts uninitialised."""

    def __init__(
        self, pieces: Pieces, dtype: torch.dtype, host_share: float, pool: HostPool, by_group: bool
    ) -> None:
        """With `by_group`, there is one number for each group of weights."""
        self.dtype, self.on_host = dtype, _on_host(pieces, host_share)
        self._groups = [piece.group if by_group else 1 for piece in pieces]
        lengths = [piece.size // group for piece, group in zip(pieces, self._groups, strict=True)]
        rooms = [round_up(length * dtype.itemsize, _ALIGNMENT) for length in lengths]
        host_bytes = sum(compress(rooms, self.on_host))
        self.device_bytes = torch.empty(
            sum(rooms) - host_bytes, dtype=torch.uint8, device=pool.device
        )
        self.host = pool.take(host_bytes) if host_bytes else None

        self._tensors: list[Tensor] = []
        used = [0, 0]
        for length, room, on_host in zip(lengths, rooms, self.on_host, strict=True):
            memory = self.host.bytes if self.host and on_host else self.device_bytes
            self._tensors.append(memory[used[on_host] :][: length * dtype.itemsize].view(dtype))
            used[on_host] += room

    def piece(self, index: int, *, written: bool = True) -> Operand:
        return Operand(self._tensors[index], self.on_host[index], written=written)

    def span(self, span: Span, *, read: bool = True) -> Operand:
        group, (start, stop) = self._groups[span.piece], (span.in_piece.start, span.in_piece.stop)
        tensor = self._tensors[span.piece][start // group : stop // group]
        return Operand(tensor, self.on_host[span.piece], read)


def _on_host(pieces: Pieces, share: float) -> list[bool]:
    """Evenly spread, so that transfers are too. The device never gets more than its share."""
    places, seen, kept = [], 0, 0
    for piece in pieces:
        seen += piece.size
        places.append(kept + piece.size > (1 - share) * seen)
        kept += 0 if places[-1] else piece.size
    return places
