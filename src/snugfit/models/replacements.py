"""Weights that an adapter has in place of its base's: a whole module's, or some tokens' rows.

These are PEFT's `modules_to_save` and trainable tokens. The base stays as it is, so other roles
can share it.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

ROWS = "token_adapter.trainable_tokens_delta"

# A new row has a long way to go, and Adam moves its logit in proportion to its width. So that a few
# dozen steps do at any width, its learning rate is multiplied by about this over the width.
# Checkpoints hold rows divided by their gains, so these two numbers are part of the format.
_GAIN_TIMES_WIDTH = 8192
_MOST_GAIN = 16


@dataclass(frozen=True, eq=False)
class Part:
    """A module that an adapter replaces, whole or in some tokens' rows."""

    modules: tuple[str, ...]
    """One, or the embedding and a head that stays tied to it."""
    shapes: Mapping[str, tuple[int, ...]]
    """By the names of the first module's parameters."""
    ids: tuple[int, ...] | None = None
    """The tokens whose rows are replaced; None for the whole module."""
    new_rows: Tensor | None = None
    """Where the last of those start, if the adapter's file does not have them."""

    @property
    def gains(self) -> Tensor:
        """[ids, 1], by which rows are divided while they train. Powers of two lose no digit."""
        count, width = self.shapes["weight"]
        gains = torch.ones(count, 1)
        if self.new_rows is not None:
            gain = 2 ** round(math.log2(_GAIN_TIMES_WIDTH / width))
            gains[-len(self.new_rows) :] = min(max(gain, 1), _MOST_GAIN)
        return gains

    def stored_name(self, parameter: str) -> str:
        """In a PEFT checkpoint, less its prefix. Despite their name, rows are stored whole."""
        return f"{self.modules[0]}.{parameter if self.ids is None else ROWS}"


class Replacement(nn.Module):
    """A module with an adapter's weights. If the part has ids, "weight" holds only their rows."""

    def __init__(self, module: Any, part: Part, weights: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self.stored = {part.stored_name(key): weight for key, weight in weights.items()}
        self.ids: Tensor | None = None
        # The stock class does the arithmetic, since some embeddings scale what they look up.
        self.twin: Any = copy.copy(module)
        self.twin._parameters = module._parameters | dict(weights)
        if part.ids is not None:
            self.gains = part.gains.to(weights["weight"])
            self.ids = torch.tensor(part.ids, device=self.gains.device)
            self.twin.padding_idx = None

    def forward(self, base_output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stock_forward = type(self.twin).forward
        if self.ids is None:
            return stock_forward(self.twin, *args, **kwargs)
        is_own, slots = (args[0][..., None] == self.ids).max(-1)
        own = amplified(stock_forward(self.twin, slots), self.gains[slots])
        return torch.where(is_own[..., None], own, base_output)


def amplified(values: Tensor, gains: Tensor) -> Tensor:
    """Their product, with its gradient handed back unscaled: a learning rate times the gain."""
    return values.detach() * gains + (values - values.detach())
