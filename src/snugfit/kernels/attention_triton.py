"""Paged decode attention. `attention.decode_attention` describes the arguments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.kernels.common_triton import dot_size, tanh

# A row's keys are split among programs until there are about this many, to fill the GPU.
WANTED_PROGRAMS = 256
MOST_SPLITS = tl.constexpr(16)
PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def _slot(pages, shared, position, mask):
    index = position + tl.where(position >= shared, (PAGE - shared % PAGE) % PAGE, 0)
    page = tl.load(pages + index // PAGE, mask=mask, other=0)
    return page.to(tl.int64) * PAGE + index % PAGE


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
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
    outputs,
    lse,
    page_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """One row, one key head with the query heads that share it, and one span of the keys."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    pages = page_table + row * page_stride
    shared = tl.load(shared_counts + row).to(tl.int32)
    newest = tl.load(positions + row).to(tl.int32)

    member, channel = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)
    in_dim = channel < DIM
    in_query = (member < GROUP)[:, None] & in_dim[None, :]
    head = (row * KV_HEADS + kv_head) * GROUP + member
    query = tl.load(queries + head[:, None] * DIM + channel[None, :], mask=in_query, other=0.0)

    # The first split starts from the new token and stores it, so no program reads that slot.
    first = split == 0
    new = (row * KV_HEADS + kv_head) * DIM + channel
    new_key = tl.load(new_keys + new, mask=in_dim, other=0.0)
    new_value = tl.load(new_values + new, mask=in_dim, other=0.0)
    if first:
        target = (_slot(pages, shared, newest, first) * KV_HEADS + kv_head) * DIM + channel
        tl.store(key_cache + target, new_key, mask=in_dim)
        tl.store(value_cache + target, new_value, mask=in_dim)

    own_score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    row_max = tl.where(first, _capped(own_score, SOFTCAP), -float("inf"))
    row_sum = tl.zeros([BLOCK_GROUP], tl.float32) + tl.where(first, 1.0, 0.0)
    output = row_sum[:, None] * new_value.to(tl.float32)[None, :]

    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(newest - WINDOW + 1, 0)
    span = tl.cdiv(tl.cdiv(newest - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * span
    end = tl.minimum(begin + span, newest)
    for start in range(begin, end, BLOCK_KEYS):
        position = start + tl.arange(0, BLOCK_KEYS)
        in_span = position < end
        slot = _slot(pages, shared, position, in_span)
        source = (slot[:, None] * KV_HEADS + kv_head) * DIM + channel[None, :]
        in_block = in_span[:, None] & in_dim[None, :]
        key = tl.load(key_cache + source, mask=in_block, other=0.0)
        value = tl.load(value_cache + source, mask=in_block, other=0.0)

        scores = _capped(tl.dot(query, tl.trans(key), input_precision="ieee") * scale, SOFTCAP)
        scores = tl.where(in_span[None, :], scores, -float("inf"))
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
    tl.store(outputs + place[:, None] * DIM + channel[None, :], output, mask=in_query)
    tl.store(lse + place, row_max + tl.log(row_sum), mask=member < GROUP)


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
) -> Tensor:
    rows, heads, dim = query.shape
    kv_heads = key.shape[1]
    splits = min(MOST_SPLITS.value, triton.cdiv(WANTED_PROGRAMS, rows * kv_heads))
    block_dim = dot_size(dim)
    output = query.new_empty(query.shape)
    lse = query.new_empty((rows, heads, splits), dtype=torch.float32)
    partials = output if splits == 1 else lse.new_empty((rows, heads, splits, dim))
    _attend[rows, kv_heads, splits](
        *(states.contiguous() for states in (query, key, value)),
        *cache,
        pages,
        shared,
        positions,
        partials,
        lse,
        pages.stride(0),
        scale,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        WINDOW=window,
        SOFTCAP=softcap,
        BLOCK_GROUP=dot_size(heads // kv_heads),
        BLOCK_DIM=block_dim,
        BLOCK_KEYS=64 if block_dim * query.element_size() <= 256 else 32,
    )
    if splits > 1:
        _merge[(rows * heads,)](partials, lse, output, splits, dim, block_dim)
    return output


@decode_attention.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)
