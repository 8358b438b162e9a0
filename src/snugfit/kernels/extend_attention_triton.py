"""`attention.extend_attention`: several new tokens of each sequence, over a paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import NOTHING, dot
from snugfit.kernels.fp8_cache_triton import widened
from snugfit.kernels.paged_triton import capped, empty_output, head_settings, load_channels, slot_of


@triton.jit(do_not_specialize=["tokens", "page_stride", "slots"])
def _extend(
    queries,
    new_keys,
    new_values,
    key_cache,
    value_cache,
    cache_scales,
    page_table,
    spans,
    owners,
    sinks,
    outputs,
    tokens,
    page_stride,
    slots,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    RING: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
):
    """One key head, and a tile of its queries: all heads of a token, then those of the next."""
    kv_head, tile = tl.program_id(1), tl.program_id(0) * BLOCK_QUERIES
    place = tile + tl.arange(0, BLOCK_QUERIES)
    token, head = place // GROUP, kv_head * GROUP + place % GROUP
    place, real = token.to(tl.int64) * KV_HEADS * GROUP + head, token < tokens
    query = load_channels(queries + place * KEY_DIM, real, 0, DIM, BLOCK_DIM)
    if BLOCK_ROTARY is not None:
        query_rotary = load_channels(queries + place * KEY_DIM, real, DIM, KEY_DIM, BLOCK_ROTARY)

    row_max = tl.full([BLOCK_QUERIES], NOTHING, tl.float32)
    row_sum = tl.zeros([BLOCK_QUERIES], tl.float32)
    if sinks is not None:
        row_max, row_sum = tl.load(sinks + head).to(tl.float32), row_sum + 1
    output = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)

    first_token = tile // GROUP
    last_token = tl.minimum((tile + BLOCK_QUERIES - 1) // GROUP, tokens - 1)
    for span in range(tl.load(owners + first_token), tl.load(owners + last_token) + 1):
        first, stop = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
        cached, shared = tl.load(spans + 4 * span + 2), tl.load(spans + 4 * span + 3)
        shift = cached - first  # from a token's place in the row to its position
        newest = tl.where((token >= first) & (token < stop), token + shift, -1)[:, None]
        oldest = 0
        if WINDOW is not None:
            oldest = tl.maximum(tl.maximum(first_token, first) + shift - WINDOW + 1, 0)
        pages = page_table + span * page_stride
        for IS_NEW in tl.static_range(2):
            if IS_NEW:
                begin, end = tl.maximum(oldest, cached), tl.minimum(last_token + 1, stop) + shift
                keys, values = new_keys, new_values
            else:
                begin, end, keys, values = oldest, cached, key_cache, value_cache
            for start in range(begin, end, BLOCK_KEYS):
                position = start + tl.arange(0, BLOCK_KEYS)
                held = position < end
                slot = position - shift if IS_NEW else slot_of(pages, shared, position, held, RING)
                source = (slot.to(tl.int64) * KV_HEADS + kv_head) * KEY_DIM
                key = widened(load_channels(keys + source, held, 0, DIM, BLOCK_DIM), query.dtype)
                scores = dot(query, tl.trans(key))
                if BLOCK_ROTARY is None:
                    value = load_channels(values + source, held, 0, DIM, BLOCK_DIM)
                    value = widened(value, query.dtype)
                else:
                    key_rotary = load_channels(keys + source, held, DIM, KEY_DIM, BLOCK_ROTARY)
                    key_rotary = widened(key_rotary, query.dtype)
                    scores, value = dot(query_rotary, tl.trans(key_rotary), scores), key
                if cache_scales is not None and not IS_NEW:
                    scales = cache_scales + kv_head * slots.to(tl.int64) + slot
                    scores *= tl.load(scales, held, 0.0)[None, :]

                visible = held[None, :] & (position[None, :] <= newest)
                if WINDOW is not None:
                    visible &= position[None, :] > newest - WINDOW
                scores = tl.where(visible, capped(scores * scale, SOFTCAP), -float("inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
                row_sum = row_sum * decay + tl.sum(weights, 1)
                if cache_scales is not None and not IS_NEW:
                    scales += (KV_HEADS if BLOCK_ROTARY is None else 0) * slots.to(tl.int64)
                    weights *= tl.load(scales, held, 0.0)[None, :]
                output = dot(weights, value, output * decay[:, None])
                row_max = new_max

    output /= tl.maximum(row_sum, 1.0)[:, None]  # only a place past the last token has less
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    output = output.to(outputs.dtype.element_ty)
    tl.store(outputs + place[:, None] * DIM + channel, output, real[:, None] & (channel < DIM))


@torch.library.custom_op("snugfit::extend_attention", mutates_args=[])
def extend_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    pages: Tensor,
    spans: Tensor,
    owners: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    ring: int | None,
    cache_scales: Tensor | None,
) -> Tensor:
    output, settings = empty_output(query, key, value), head_settings(query, value, cache)
    (tokens, kv_heads, _), block = value.shape, settings["BLOCK_KEYS"]
    _extend[triton.cdiv(tokens * settings["GROUP"], block), kv_heads](
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        cache[0],
        cache[-1],
        cache_scales,
        pages,
        spans,
        owners,
        sinks,
        output,
        tokens,
        pages.stride(0),
        cache.shape[1],
        scale,
        WINDOW=window,
        SOFTCAP=softcap,
        RING=ring,
        BLOCK_QUERIES=block,
        **settings | {"num_stages": min(2, settings["num_stages"])},  # its tiles are larger
    )
    return output


extend_attention.register_fake(empty_output)
