"""Paged decode attention. `attention.decode_attention` describes the arguments."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.kernels.common_triton import dot, dot_size, tanh

# A row's keys are split among programs until there are about this many, to fill the GPU.
WANTED_PROGRAMS = 256
MOST_SPLITS = tl.constexpr(16)
PAGE = tl.constexpr(PAGE_TOKENS)
_LARGEST_OUTPUT = 16 * 512
"""The numbers of a result that one program holds in its registers."""


@triton.jit
def slot_of(pages, shared, position, mask, RING: tl.constexpr):
    index = position + tl.where(position >= shared, (PAGE - shared % PAGE) % PAGE, 0)
    place = index // PAGE
    if RING is not None:
        first = tl.where(position >= shared, tl.cdiv(shared, PAGE), 0)
        place = first + (place - first) % RING
    page = tl.load(pages + place, mask=mask, other=0)
    return page.to(tl.int64) * PAGE + index % PAGE


@triton.jit
def load_channels(vectors, real, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr):
    """[vectors, BLOCK], from the addresses at which the vectors begin."""
    channel = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(vectors[:, None] + channel, real[:, None] & (channel < STOP), 0.0)


@triton.jit
def capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP is not None:
        scores = SOFTCAP * tanh(scores / SOFTCAP)
    return scores


@triton.jit(do_not_specialize=["page_stride"])
def _attend(
    queries,
    new_keys,
    new_values,
    key_cache,
    value_cache,
    page_table,
    shared_counts,
    positions,
    sinks,
    outputs,
    lse,
    page_stride,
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
    BLOCK_GROUP: tl.constexpr,
):
    """One row, one key head with a block of the query heads that share it, and one span of keys."""
    BLOCKS: tl.constexpr = (GROUP + BLOCK_GROUP - 1) // BLOCK_GROUP
    row, kv_head, split = tl.program_id(0), tl.program_id(1) // BLOCKS, tl.program_id(2)
    splits = tl.num_programs(2)
    pages = page_table + row * page_stride
    shared = tl.load(shared_counts + row).to(tl.int32)
    newest = tl.load(positions + row).to(tl.int32)

    member = tl.program_id(1) % BLOCKS * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)
    channel = tl.arange(0, BLOCK_DIM)
    in_dim, in_group = channel < DIM, member < GROUP
    head = (row * KV_HEADS + kv_head) * GROUP + member
    query = load_channels(queries + head * KEY_DIM, in_group, 0, DIM, BLOCK_DIM)

    # The first split starts from the new token and stores it, so no program reads that slot.
    first = split == 0
    new = (row * KV_HEADS + kv_head) * KEY_DIM
    new_key = tl.load(new_keys + new + channel, mask=in_dim, other=0.0)
    own_score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1)
    if BLOCK_ROTARY is None:
        new_value = tl.load(new_values + new + channel, mask=in_dim, other=0.0)
    else:
        new_value, rotary = new_key, DIM + tl.arange(0, BLOCK_ROTARY)
        new_rotary = tl.load(new_keys + new + rotary, mask=rotary < KEY_DIM, other=0.0)
        query_rotary = load_channels(queries + head * KEY_DIM, in_group, DIM, KEY_DIM, BLOCK_ROTARY)
        own_score += tl.sum(query_rotary.to(tl.float32) * new_rotary.to(tl.float32)[None, :], 1)
    if first:
        target = (slot_of(pages, shared, newest, first, RING) * KV_HEADS + kv_head) * KEY_DIM
        tl.store(key_cache + target + channel, new_key, mask=in_dim)
        if BLOCK_ROTARY is None:
            tl.store(value_cache + target + channel, new_value, mask=in_dim)
        else:
            tl.store(key_cache + target + rotary, new_rotary, mask=rotary < KEY_DIM)

    row_max = capped(own_score * scale, SOFTCAP)
    own_weight = tl.zeros([BLOCK_GROUP], tl.float32) + tl.where(first, 1.0, 0.0)
    row_sum = own_weight
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + member, mask=in_group, other=0.0).to(tl.float32)
        own_weight *= tl.exp(tl.minimum(row_max - sink, 0.0))
        row_sum *= 1 + tl.exp(-tl.abs(row_max - sink))
        row_max = tl.maximum(row_max, sink)
    row_max = tl.where(first, row_max, -float("inf"))
    output = own_weight[:, None] * new_value.to(tl.float32)[None, :]

    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(newest - WINDOW + 1, 0)
    span = tl.cdiv(tl.cdiv(newest - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * span
    end = tl.minimum(begin + span, newest)
    for start in range(begin, end, BLOCK_KEYS):
        position = start + tl.arange(0, BLOCK_KEYS)
        in_span = position < end
        source = (slot_of(pages, shared, position, in_span, RING) * KV_HEADS + kv_head) * KEY_DIM
        key = load_channels(key_cache + source, in_span, 0, DIM, BLOCK_DIM)
        if BLOCK_ROTARY is None:
            value = load_channels(value_cache + source, in_span, 0, DIM, BLOCK_DIM)
            scores = dot(query, tl.trans(key))
        else:
            key_rotary = load_channels(key_cache + source, in_span, DIM, KEY_DIM, BLOCK_ROTARY)
            value, scores = key, dot(query, tl.trans(key), dot(query_rotary, tl.trans(key_rotary)))

        scores = tl.where(in_span[None, :], capped(scores * scale, SOFTCAP), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        decay = tl.exp(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        output = output * decay[:, None]
        output += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1.0)  # only a split without keys has less
    place = head * splits + split
    output = (output / row_sum[:, None]).to(outputs.dtype.element_ty)
    in_output = in_group[:, None] & in_dim[None, :]
    tl.store(outputs + place[:, None] * DIM + channel[None, :], output, mask=in_output)
    tl.store(lse + place, row_max + tl.log(row_sum), mask=in_group)


@triton.jit
def _merge(partials, lse, outputs, splits, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Weigh one head's splits by their shares of the softmax."""
    head = tl.program_id(0)
    split, channel = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_DIM)
    place = head * splits + split
    split_lse = tl.load(lse + place, mask=split < splits, other=-float("inf"))
    weights = tl.exp(split_lse - tl.max(split_lse, 0))
    mask = (split < splits)[:, None] & (channel < DIM)[None, :]
    partial = tl.load(partials + place[:, None] * DIM + channel[None, :], mask=mask, other=0.0)
    output = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    output = output.to(outputs.dtype.element_ty)
    tl.store(outputs + head * DIM + channel, output, mask=channel < DIM)


def head_settings(query: Tensor, value: Tensor, cache: Tensor) -> dict[str, Any]:
    """A latent is a value and then a rotary part, which is multiplied apart to save padding."""
    (heads, key_dim), (kv_heads, dim) = query.shape[1:], value.shape[1:]
    head_bytes = dot_size(dim) * query.element_size()
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "KEY_DIM": key_dim,
        "BLOCK_DIM": dot_size(dim),
        "BLOCK_ROTARY": dot_size(key_dim - dim) if len(cache) == 1 else None,
        "BLOCK_KEYS": 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16,
        "num_stages": 3 if head_bytes <= 1024 else 1,  # within the shared memory of any card
    }


@torch.library.custom_op("snugfit::decode_attention", mutates_args=["cache"])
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
    sinks: Tensor | None,
    ring: int | None,
) -> Tensor:
    output, settings = empty_output(query, key, value), head_settings(query, value, cache)
    (rows, heads, dim), group, block_dim = output.shape, settings["GROUP"], settings["BLOCK_DIM"]
    block_group = dot_size(min(group, _LARGEST_OUTPUT // block_dim))
    blocks = key.shape[1] * triton.cdiv(group, block_group)
    splits = min(MOST_SPLITS.value, triton.cdiv(WANTED_PROGRAMS, rows * blocks))
    lse = query.new_empty((rows, heads, splits), dtype=torch.float32)
    partials = output if splits == 1 else lse.new_empty((rows, heads, splits, dim))
    _attend[rows, blocks, splits](
        *(states.contiguous() for states in (query, key, value)),
        cache[0],
        cache[-1],
        pages,
        shared,
        positions,
        sinks,
        partials,
        lse,
        pages.stride(0),
        scale,
        WINDOW=window,
        SOFTCAP=softcap,
        RING=ring,
        BLOCK_GROUP=block_group,
        **settings,
    )
    if splits > 1:
        _merge[(rows * heads,)](partials, lse, output, splits, dim, block_dim)
    return output


@decode_attention.register_fake
def empty_output(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:2], value.shape[2]))
