"""What an optimizer keeps between steps: masters, moments and averaged weights."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from snugfit.distributed.sharding import local
from snugfit.engine.host import HostPool, Movable
from snugfit.engine.optim.pieces import Pieces, Span
from snugfit.engine.optim.placement import PlacedArray
from snugfit.engine.optim.staging import Operand
from snugfit.engine.trunk import Trunk
from snugfit.kernels import group_size
from snugfit.kernels.updates import read_master, write_master
from snugfit.planner.plan import HostShares

MOMENTS: Mapping[str, Mapping[str, torch.dtype]] = {
    "adamw": {"exp_avg": torch.float32, "exp_avg_sq": torch.float32},
    "adamw8bit": {
        "first_codes": torch.int8,
        "first_peaks": torch.float32,
        "second_codes": torch.uint8,
        "second_peaks": torch.float32,
    },
    "rmsprop": {"square_avg": torch.float32},
    "sgd": {},
}
_BY_GROUP = ("first_peaks", "second_peaks")
_BESIDE_A_WEIGHT: Mapping[torch.dtype, Mapping[str, torch.dtype]] = {
    torch.bfloat16: {"remainder": torch.int16},
    torch.float16: {"master": torch.float32},
    torch.float32: {},
}
"""What makes a weight of each type an fp32 master."""


class TrainingState:
    def __init__(
        self, pieces: Pieces, rule: str, shares: HostShares, averaged: bool, trunk: Trunk
    ) -> None:
        self._weights, self._pieces, self._trunk = pieces.weights, pieces, trunk
        self._beside = _BESIDE_A_WEIGHT[trunk.backbone.dtype]
        self.kinds = ("master", *MOMENTS[rule], *["average"] * averaged)
        """As a checkpoint names them. A master is whole there, however it rests."""
        placed = [(self._beside, shares.masters), (MOMENTS[rule], shares.moments)]
        placed += [({"average": torch.float32}, 1.0)] * averaged
        self._arrays = {
            kind: PlacedArray(pieces, dtype, share, HostPool(trunk.device), kind in _BY_GROUP)
            for kinds, share in placed
            for kind, dtype in kinds.items()
        }
        on_device = [array.device_bytes.zero_() for array in self._arrays.values()]
        self._parked = [Movable(on_device, trunk.device)] if trunk.choices.park_optimizer else []
        self._flat = {name: local(weight).view(-1) for name, weight in pieces.weights.items()}
        self.copies = self._arrays.keys() & {"master", "average"}
        """The kinds that start as copies of the weights."""

    def by_piece(self) -> Iterator[dict[str, Operand]]:
        """Each piece's `weight` and kinds of state, for the caller to change."""
        self._use(writing=True)
        for index, piece in enumerate(self._pieces):
            parts = [self._flat[span.name][span.in_weight] for span in piece.spans]
            weight = parts[0] if len(parts) == 1 else torch.cat(parts)
            state = {kind: array.piece(index) for kind, array in self._arrays.items()}
            yield {"weight": Operand(weight), **state}
            if len(parts) > 1:  # in place: generation and its graphs point at the weights
                torch._foreach_copy_(parts, weight.split([len(part) for part in parts]))

    def blank(self, kind: str, name: str) -> Tensor:
        """A stand-in with the shape and type of `read`'s result, which takes no memory."""
        *rows, columns = local(self._weights[name]).shape
        dtype = torch.float32 if kind == "master" else self._arrays[kind].dtype
        return torch.empty((), dtype=dtype).expand(*rows, columns // self._group(kind, name))

    def read(self, kind: str, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the host of this rank's part."""
        self._use(writing=False)
        blank = self.blank(kind, name)
        values = torch.empty(blank.shape, dtype=dtype or blank.dtype)
        for span, part in self._spans_of(kind, name, values):
            if kind == "master":
                part.copy_(read_master(*self._master_on_device(span)).to(values.dtype))
            else:
                part.copy_(self._arrays[kind].span(span).tensor)
        return values

    def write(self, kind: str, name: str, values: Tensor) -> None:
        """Writing a master also writes its weight."""
        self._use(writing=True)
        for span, part in self._spans_of(kind, name, values.detach().contiguous()):
            if kind == "master":
                weight, beside = self._master_on_device(span)
                write_master(part.to(weight.device, torch.float32), weight, beside)
                for own, tensor in beside.items():
                    self._arrays[own].span(span).tensor.copy_(tensor)
            else:
                self._arrays[kind].span(span).tensor.copy_(part)

    def _spans_of(self, kind: str, name: str, values: Tensor) -> list[tuple[Span, Tensor]]:
        # The host is about to touch memory that queued copies may still read or write.
        torch.get_device_module(self._trunk.device).synchronize()
        spans, group = self._pieces.spans[name], self._group(kind, name)
        lengths = [(span.in_weight.stop - span.in_weight.start) // group for span in spans]
        return list(zip(spans, values.view(-1).split(lengths), strict=True))

    def _group(self, kind: str, name: str) -> int:
        """How many weights share each number of this kind."""
        return group_size(self._weights[name].shape[-1]) if kind in _BY_GROUP else 1

    def _master_on_device(self, span: Span) -> tuple[Tensor, dict[str, Tensor]]:
        weight = self._flat[span.name][span.in_weight]
        beside = {kind: self._arrays[kind].span(span).tensor for kind in self._beside}
        return weight, {kind: tensor.to(weight.device) for kind, tensor in beside.items()}

    def _use(self, writing: bool) -> None:
        self._trunk.use(writing=writing)
        for state in self._parked:
            self._trunk.residence.fetch(state, until_generation=True).wait()
            state.changed |= writing
