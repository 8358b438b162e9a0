"""Attention in plain PyTorch: over a packed sequence, and for a decode step over a paged cache."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from snugfit.kernels import round_up

PAGE_TOKENS = 16
TUNED_TILE_TOKENS = 128
PORTABLE_TILE_TOKENS = 256
_FEW_KEY_HEADS = 4


def padded_length(tokens: int) -> int:
    """Whole tiles, and two at least: the compiler treats a size of one as a case of its own."""
    return max(2 * TUNED_TILE_TOKENS, round_up(tokens, TUNED_TILE_TOKENS))


def key_gradient_copies(heads: int, kv_heads: int) -> int:
    """A few key heads cannot keep a GPU busy, so each query head then makes its own share."""
    return heads // kv_heads if kv_heads < _FEW_KEY_HEADS else 1


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """Attention where `visible` [batch, queries, keys] allows it.

    The query and the result are [batch, heads, queries, dim]; key and value are
    [batch, kv_heads, keys, dim].
    """
    batch, heads, queries, dim = query.shape
    group = heads // key.shape[1]
    # Heads that share a key stand in as further queries, so keys are never repeated.
    query = query.reshape(batch, -1, group * queries, dim)
    visible = visible.repeat(1, group, 1)[:, None]
    if softcap is None:
        output = scaled_dot_product_attention(query, key, value, visible, scale=scale)
    else:
        scores = softcap * torch.tanh(query.float() @ key.float().mT * (scale / softcap))
        output = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value
    return output.reshape(batch, heads, queries, dim)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    pages: Tensor,
    shared: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Store each row's new key and value, and attend over all of the row's tokens.

    The query and the result are [rows, heads, dim]; key and value [rows, kv_heads, dim]; the
    cache [2, slots, kv_heads, dim]. `positions` [rows] is where the new token stands. `pages`
    [rows, width] lists the pages of the row's first `shared` tokens, then its own. Own tokens
    start on a fresh page, so a shared page is never written. With pages of four, and six shared:

        position   0 1 2 3 | 4 5 . . | 6 7 8 .
        pages      shared  | shared  | own
    """
    position = torch.arange(int(positions.max()) + 1, device=query.device)
    visible = position <= positions[:, None]
    if window is not None:
        visible &= position > positions[:, None] - window

    # Beyond its end a row points at its newest token again: unwritten slots may hold NaN.
    held = torch.minimum(position, positions[:, None])
    index = held + (held >= shared[:, None]) * (-shared[:, None] % PAGE_TOKENS)
    slots = pages.gather(1, index // PAGE_TOKENS).long() * PAGE_TOKENS + index % PAGE_TOKENS
    cache[:, slots[:, -1]] = torch.stack((key, value))

    keys, values = cache[:, slots].transpose(2, 3)
    output = masked_attention(query[:, :, None], keys, values, visible[:, None], scale, softcap)
    return output[:, :, 0]


def row_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_info: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Attention over a `PackedSequence`, in whole tiles. This reference is quadratic in memory.

    The query and the result are [tokens, heads, dim]; key and value [tokens, kv_heads, dim].
    `mask_info` [5, tokens] holds the sequence's `visible_until`, `depths`, `starts` and `roots`.
    Its last line begins with the tiles' numbers, those that are visible for longest first.
    """
    visible_until, depths = mask_info[:2]
    index = torch.arange(len(query), device=query.device)
    visible = (index <= index[:, None]) & (index[:, None] < visible_until)
    if window is not None:
        visible &= depths[:, None] - depths < window
    states = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return masked_attention(*states, visible[None], scale, softcap)[0].transpose(0, 1)  # type: ignore[call-arg, arg-type]
