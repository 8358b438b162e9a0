"""Weights that an adapter has in place of its base's: a whole module's, or some tokens' rows.

These are PEFT's `modules_to_save` and trainable tokens. The base stays as it is, so other roles
can share it.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.models.linear import ForwardContext


def stored_name(module: str, parameter: str, is_rows: bool) -> str:
    """In a PEFT checkpoint, less its prefix. Despite their name, rows are stored whole."""
    return f"{module}.{'token_adapter.trainable_tokens_delta' if is_rows else parameter}"


class TokenRows(NamedTuple):
    ids: Tensor
    gains: Tensor
    """[ids, 1]: how much faster each learns. Its parameter is the row divided by this."""


class Replacement(nn.Module):
    """With `rows`, the module is an embedding or a head, and "weight" holds those tokens' rows."""

    def __init__(
        self,
        module: nn.Module,
        owner: str,
        weights: Mapping[str, nn.Parameter],
        rows: TokenRows | None,
    ) -> None:
        """`owner` is the module's name, or the embedding's for a head that is tied to it."""
        super().__init__()
        self.rows = rows
        self.stored = {stored_name(owner, k, rows is not None): v for k, v in weights.items()}
        # The stock class does the arithmetic, since some embeddings scale what they look up.
        twin = copy.copy(module)
        twin._parameters = module._parameters | dict(weights)
        if rows is not None and isinstance(twin, nn.Embedding):
            twin.padding_idx = None
        self.twin: Any = twin

    def forward(self, base_output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stock_forward = type(self.twin).forward
        if self.rows is None:
            return stock_forward(self.twin, *args, **kwargs)
        is_own, slots = (args[0][..., None] == self.rows.ids).max(-1)
        own = amplified(stock_forward(self.twin, slots), self.rows.gains[slots])
        return torch.where(is_own[..., None], own, base_output)


def amplified(values: Tensor, gains: Tensor) -> Tensor:
    """Their product, with its gradient handed back unscaled: a learning rate times the gain."""
    return values.detach() * gains + (values - values.detach())


def replace_output(
    context: ForwardContext,
    by_adapter: Mapping[str | None, Replacement],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: Tensor,
) -> Tensor:
    """A forward hook."""
    own = by_adapter.get(context.adapter)
    return output if own is None else own(output, *args, **kwargs)
