"""A model's tensors as its input held them: under the same names, and with all that it held too."""

from collections.abc import Mapping

import torch
from torch import Tensor

from snugfit.export.shards import Read
from snugfit.models.conversions import Conversion
from snugfit.models.weights import Checkpoint


class HubTensors:
    """Turns the model's tensors, which `templates` describe and `read` gives, into stored ones."""

    def __init__(self, base: Checkpoint, templates: Mapping[str, Tensor], read: Read) -> None:
        self._base, self._read = base, read
        self._own = dict(zip(map(base.nesting.outer, templates), templates, strict=True))
        """The names that `read` takes, by those of the stock model."""
        self._conversions: dict[str, Conversion] = {}
        self._held: dict[str, Tensor] = {}
        self.templates: dict[str, Tensor] = {}
        """What is written, in the order that reads each of the model's tensors once."""

        # Such as a new score head, or a head that is no longer tied.
        added = (name for name in self._own if name not in base.conversions)
        new = [Conversion(name, name, templates[self._own[name]].shape, False) for name in added]
        self._own = {alias: self._own[first] for alias, first in base.tied.items()} | self._own
        for conversion in dict.fromkeys([*base.conversions.values(), *new]):
            like = templates[self._own[next(iter(conversion.shapes))]]
            for stored in conversion.stored:
                self._conversions[stored] = conversion
                # A lone tensor may have more rows than its base, if an adapter brought tokens.
                is_lone = type(conversion) is Conversion and not conversion.transposed
                shape = like.shape if is_lone else base.files.shapes[stored]
                self.templates[stored] = torch.empty(shape, dtype=like.dtype, device="meta")
        for stored in base.others:
            shape, dtype = base.files.shapes[stored], base.files.dtypes[stored]
            self.templates[stored] = torch.empty(shape, dtype=dtype, device="meta")

    def read(self, stored: str) -> Tensor:
        conversion = self._conversions.get(stored)
        names = conversion.shapes if conversion else {}
        if self._held.keys() != names.keys():
            self._held.clear()
            self._held |= {name: self._read(self._own[name]) for name in names}
        return (
            conversion.revert(stored, self._held) if conversion else self._base.files.read(stored)
        )
