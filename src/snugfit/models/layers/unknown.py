"""The layers of a model on the general path, of which nothing is known and nothing is swapped."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from snugfit.models.layers import FeedForward, LayerSpec, Mixer, signature


@dataclass(frozen=True)
class Unknown(Mixer, FeedForward):
    """Stands for both halves of a block. It recognises none itself."""

    static = False

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> None:
        return None

    def cache_shape(self, *sizes: int, **named: int) -> tuple[int, ...]:
        raise NotImplementedError("The stock model keeps its own cache.")


def unknown_layer(name: str, block: nn.Module, config: Any) -> LayerSpec:
    index = int(name.rpartition(".")[2])
    # A trace runs one block of each kind, so one that leaves keys for later ones is a kind too.
    flags = [item for m in block.modules() for item in vars(m).items() if type(item[1]) is bool]
    return LayerSpec(Unknown(), Unknown(), (*signature(block, config, index), *flags))
