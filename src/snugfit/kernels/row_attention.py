"""Attention over a row of trees, which `models.rows.Row` describes."""

import torch
from torch import Tensor

from snugfit.kernels.attention import masked_attention


def row_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sight: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """The query and the result are [tokens, heads, dim]; key and value [tokens, kv_heads, dim].

    Tokens come in whole tiles. `sight` [5, tokens] holds the row's `reach`, `positions`, `starts`
    and `roots`. Its last line begins with the tiles' numbers, those with the longest reach first.
    This reference needs only the first two lines, and is quadratic in memory.
    """
    reach, positions = sight[:2]
    index = torch.arange(len(query), device=query.device)
    visible = (index <= index[:, None]) & (index[:, None] < reach)
    if window is not None:
        visible &= positions[:, None] - positions < window
    states = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return masked_attention(*states, visible[None], scale, softcap)[0].transpose(0, 1)  # type: ignore[call-arg, arg-type]
