"""Paged decode attention. `attention.decode_attention` describes the arguments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import dot, dot_size
from snugfit.kernels.fp8_cache_triton import quantised, scale_for, weighted_codes, widened
from snugfit.kernels.paged_triton import capped, empty_output, head_settings, load_channels, slot_of

# A row's keys are split among programs until there are about this many, to fill the GPU.
WANTED_PROGRAMS = 256
FP8_LAUNCH = {"num_warps": 2, "num_stages": 5}
"""Codes leave half the time for each key. Fewer warps repeat less of the work of finding it, and
with these stages one tile arrives while another is used."""
MOST_SPLITS = tl.constexpr(16)
_LARGEST_OUTPUT = 16 * 512
"""The numbers of a result that one program holds in its registers."""


@triton.jit(do_not_specialize=["page_stride", "slots"])
def _attend(
    queries,
    new_keys,
    new_values,
    key_cache,
    value_cache,
    cache_scales,
    page_table,
    shared_counts,
    positions,
    sinks,
    outputs,
    lse,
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
    BLOCK_GROUP: tl.constexpr,
):
    """One row, one key head with a block of the query heads that share it, and one span of keys."""
    BLOCKS: tl.constexpr = (GROUP + BLOCK_GROUP - 1) // BLOCK_GROUP
    PAIRED: tl.constexpr = cache_scales is not None and BLOCK_ROTARY is None
    row, kv_head, split = tl.program_id(0), tl.program_id(1) // BLOCKS, tl.program_id(2)
    splits = tl.num_programs(2)
    pages = page_table + row * page_stride
    shared = tl.load(shared_counts + row).to(tl.int32)
    newest = tl.load(positions + row).to(tl.int32)

    member = tl.program_id(1) % BLOCKS * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)
    channel = tl.arange(0, BLOCK_DIM)
    in_dim, in_group = channel < DIM, member < GROUP
    value_channel = channel
    if PAIRED:  # in the order of `weighted_codes`
        value_channel = channel % (BLOCK_DIM // 2) * 2 + channel // (BLOCK_DIM // 2)
    in_value = value_channel < DIM
    head = (row * KV_HEADS + kv_head) * GROUP + member
    query = load_channels(queries + head * KEY_DIM, in_group, 0, DIM, BLOCK_DIM)

    # The first split starts from the new token and stores it, so no program reads that slot.
    first = split == 0
    new = (row * KV_HEADS + kv_head) * KEY_DIM
    new_key = tl.load(new_keys + new + channel, mask=in_dim, other=0.0)
    if BLOCK_ROTARY is None:
        new_rest = tl.load(new_values + new + value_channel, mask=in_value, other=0.0)
    else:
        rotary = DIM + tl.arange(0, BLOCK_ROTARY)
        new_rest = tl.load(new_keys + new + rotary, mask=rotary < KEY_DIM, other=0.0)
        query_rotary = load_channels(queries + head * KEY_DIM, in_group, DIM, KEY_DIM, BLOCK_ROTARY)
    stored_key, stored_rest = new_key, new_rest
    if cache_scales is not None:
        key_scales = cache_scales + kv_head * slots.to(tl.int64)
        value_scales = key_scales + (KV_HEADS if BLOCK_ROTARY is None else 0) * slots.to(tl.int64)
        key_scale = scale_for(tl.max(tl.abs(new_key), 0))
        rest_scale = scale_for(tl.max(tl.abs(new_rest), 0))
        if BLOCK_ROTARY is not None:
            key_scale = tl.maximum(key_scale, rest_scale)
            rest_scale = key_scale
        stored_key, new_key = quantised(new_key, key_scale)
        stored_rest, new_rest = quantised(new_rest, rest_scale)
    if first:
        own_slot = slot_of(pages, shared, newest, first, RING)
        target = (own_slot * KV_HEADS + kv_head) * KEY_DIM
        tl.store(key_cache + target + channel, stored_key, mask=in_dim)
        if BLOCK_ROTARY is None:
            tl.store(value_cache + target + value_channel, stored_rest, mask=in_value)
        else:
            tl.store(key_cache + target + rotary, stored_rest, mask=rotary < KEY_DIM)
        if cache_scales is not None:
            tl.store(key_scales + own_slot, key_scale)
            tl.store(value_scales + own_slot, rest_scale)

    own_score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1)
    new_value = new_rest if BLOCK_ROTARY is None else new_key
    if BLOCK_ROTARY is not None:
        own_score += tl.sum(query_rotary.to(tl.float32) * new_rest.to(tl.float32)[None, :], 1)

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
        slot = slot_of(pages, shared, position, in_span, RING)
        source = (slot * KV_HEADS + kv_head) * KEY_DIM
        key = load_channels(key_cache + source, in_span, 0, DIM, BLOCK_DIM)
        if PAIRED:  # codes become fp16 in a quarter of the instructions that bf16 takes
            key = widened(key, tl.float16 if query.dtype == tl.bfloat16 else query.dtype)
            scores = dot(query, tl.trans(key))
        elif BLOCK_ROTARY is None:
            value = load_channels(value_cache + source, in_span, 0, DIM, BLOCK_DIM)
            scores = dot(query, tl.trans(key))
        else:
            key_rotary = load_channels(key_cache + source, in_span, DIM, KEY_DIM, BLOCK_ROTARY)
            key, key_rotary = widened(key, query.dtype), widened(key_rotary, query.dtype)
            value, scores = key, dot(query, tl.trans(key), dot(query_rotary, tl.trans(key_rotary)))
        if cache_scales is not None:
            scores *= tl.load(key_scales + slot, in_span, 0.0)[None, :]

        scores = tl.where(in_span[None, :], capped(scores * scale, SOFTCAP), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        decay = tl.exp(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        output = output * decay[:, None]
        if cache_scales is not None:
            weights *= tl.load(value_scales + slot, in_span, 0.0)[None, :]
        if PAIRED:
            values = value_cache + source
            output += weighted_codes(weights.to(query.dtype), values, in_span, DIM, BLOCK_DIM)
        else:
            output += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1.0)  # only a split without keys has less
    place = head * splits + split
    output = (output / row_sum[:, None]).to(outputs.dtype.element_ty)
    in_output = in_group[:, None] & in_value[None, :]
    tl.store(outputs + place[:, None] * DIM + value_channel[None, :], output, mask=in_output)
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


@torch.library.custom_op("snugfit::decode_attention", mutates_args=["cache", "cache_scales"])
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
    cache_scales: Tensor | None,
) -> Tensor:
    output, settings = empty_output(query, key, value), head_settings(query, value, cache)
    (rows, heads, dim), group, block_dim = output.shape, settings["GROUP"], settings["BLOCK_DIM"]
    block_group = dot_size(min(group, _LARGEST_OUTPUT // block_dim))
    blocks = key.shape[1] * triton.cdiv(group, block_group)
    wanted = WANTED_PROGRAMS
    if cache_scales is not None and len(cache) == 2 and query.element_size() == 2:
        settings, wanted = settings | FP8_LAUNCH, 2 * wanted
    splits = min(MOST_SPLITS.value, triton.cdiv(wanted, rows * blocks))
    lse = query.new_empty((rows, heads, splits), dtype=torch.float32)
    partials = output if splits == 1 else lse.new_empty((rows, heads, splits, dim))
    _attend[rows, blocks, splits](
        *(states.contiguous() for states in (query, key, value)),
        cache[0],
        cache[-1],
        cache_scales,
        pages,
        shared,
        positions,
        sinks,
        partials,
        lse,
        pages.stride(0),
        cache.shape[1],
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


decode_attention.register_fake(empty_output)
