"""How a decode step's matmuls by unquantised weights are divided among programs."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from snugfit.kernels import ceil_div
from snugfit.kernels.common_triton import is_hopper, multiprocessors, shared_memory

_WANTED_PROGRAMS = 128
_MOST_SPLITS = 5
_SHALLOW = 2048
"""Up to this many inputs, more than two splits cost more to add up than they save."""


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    tail: int = 0
    """More outputs. Each side of a product is a power of two, but a tile's width need not be."""

    def across(self, widths: Sequence[int]) -> int:
        return sum(ceil_div(width, self.outputs + self.tail) for width in widths)


_ALONE = (
    Tiling(64, 32, 128, 4),
    Tiling(64, 64, 128, 4),
    Tiling(64, 128, 64, 6),
    Tiling(128, 128, 64, 6, warps=8),
)
"""For a program that has a multiprocessor to itself, and so must keep many loads in flight."""
_ALONE_ON_HOPPER = (
    Tiling(64, 128, 128, 4, tail=32),
    Tiling(128, 128, 64, 6, warps=8, tail=32),
    Tiling(128, 128, 64, 6, warps=8, tail=64),
    Tiling(128, 256, 64, 4, warps=8, tail=32),
)
"""Too large for the shared memory of other cards."""


def split_count(inputs: Tensor, width: int) -> int:
    """A narrow layer fills the GPU by splitting its inputs.

    Rows have no say in it, since a compiled block's shapes cannot depend on them.
    """
    if inputs.element_size() > 2:
        return 2
    most = _MOST_SPLITS if inputs.shape[1] > _SHALLOW else 2
    tiles = ceil_div(max(width, 1), 64)  # a shard may be empty
    return max(1, min(most, _WANTED_PROGRAMS // tiles))


def tiling_for(inputs: Tensor, widths: Sequence[int], splits: int, rank: int) -> Tiling:
    """With as many of its stages as fit this card, beside `rank` lines of an adapter."""
    tiling = _fastest(inputs, widths, splits)
    lines = tiling.rows + tiling.outputs + tiling.tail + rank
    room = shared_memory(inputs.device) // (lines * tiling.inputs * inputs.element_size())
    return tiling._replace(stages=min(tiling.stages, room))


def _fastest(inputs: Tensor, widths: Sequence[int], splits: int) -> Tiling:
    """As measured on an H100: the smallest tile of which no multiprocessor gets two."""
    if inputs.element_size() > 2:
        return Tiling(64, 32, 16, 2)

    def programs(tiling: Tiling) -> float:
        """For each multiprocessor."""
        count = ceil_div(len(inputs), tiling.rows) * tiling.across(widths) * splits
        return count / multiprocessors(inputs.device)

    is_tall = len(inputs) > 64
    for tiling in _ALONE + _ALONE_ON_HOPPER * is_hopper(inputs.device):
        if programs(tiling) <= 1 and (is_tall or tiling.rows == 64):
            return tiling
    # Fewer stages leave room for more programs at a time.
    crowded = Tiling(64, 128, 64, 3)
    if programs(crowded) <= 2:
        return crowded._replace(stages=4)
    # Taller tiles read the weights less often, where they are still enough to fill the GPU.
    return crowded._replace(rows=128) if is_tall and programs(crowded) > 2.5 else crowded
