"""A mixture of experts, which runs as transformers wrote it."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from snugfit.models.layers import FeedForward


@dataclass(frozen=True)
class Experts(FeedForward):
    static = False
    count: int
    active: int
    """How many each token is routed to."""

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> Self | None:
        stacks = [p for name, p in block.named_parameters() if p.ndim > 2 and "conv1d" not in name]
        return cls(len(stacks[0]), getattr(config, "num_experts_per_tok", 1)) if stacks else None
