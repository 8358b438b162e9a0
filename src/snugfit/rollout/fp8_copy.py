"""The blocks' matrices rounded to FP8, for the length of one rollout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from snugfit.models.backbone import Backbone
from snugfit.models.linear import LoRALinear


class FP8Copy:
    """Those layers of a second skeleton that are quantised where their source's are not, if any.

    Adapters stay apart, since rounding would swallow their small updates.
    """

    def __init__(self, backbone: Backbone, source: Backbone) -> None:
        pairs = zip(backbone.linears(), source.linears(), strict=True)
        self._layers = [(a, b) for (_, a), (_, b) in pairs if a.format.name != b.format.name]
        self._rounded = {tensor for layer, _ in self._layers for tensor in layer.stored()}
        sources, tensors = source.base_tensors(), backbone.base_tensors().items()
        self.unrounded = [(t, sources[name]) for name, t in tensors if t not in self._rounded]
        """The skeleton's other tensors, each with its source."""

    @contextmanager
    def made_from(self, read: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """`read` gives the part of a source's weight that this rank generates from."""
        try:
            for layer, source in self._layers:
                _fill(layer, read(source.weight))
            yield
        finally:
            for tensor in self._rounded:
                tensor.data = tensor.new_empty(0)


def _fill(layer: LoRALinear, weight: Tensor) -> None:
    packed = layer.format.pack(weight, weight.shape[-1])
    for tensor, values in zip(layer.stored(), packed, strict=True):
        tensor.data = values
