"""Paged decode attention. `attention.decode_attention` describes the arguments."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import NOTHING, dot, is_hopper
from snugfit.kernels.fp8_cache_triton import quantised, scale_for, weighted_codes, widened
from snugfit.kernels.paged_triton import PAGE, capped, head_settings, load_channels, slot_of
from snugfit.kernels.prefix_attention_triton import attend_prefixes
from snugfit.kernels.splits import OWN_COLUMNS, Launch, heads_a_program

FP8_LAUNCH = {"num_warps": 2, "num_stages": 5}
"""Codes leave half the time for each key. Fewer warps repeat less of the work of finding it, and
with these stages one tile arrives while another is used."""
FEW_PROGRAMS = 384
"""So many fit a Hopper at once with a second tile each, and are too few to hide a wait for one."""
_MOST_FOR_TWO_WARPS = 16 * 128
"""The numbers of a result that fit their registers."""
_OWN_COLUMNS = tl.constexpr(OWN_COLUMNS)
_MERGED_AT_ONCE = tl.constexpr(16)
_CHANNELS_A_WARP = 128


@triton.jit(do_not_specialize=["page_stride", "slots"])
def _attend(
    new_states,
    key_cache,
    value_cache,
    cache_scales,
    page_table,
    shared_counts,
    positions,
    split_table,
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
    STAGGERED: tl.constexpr,
):
    """One row, one key head with a block of the query heads that share it, and one span of keys."""
    BLOCKS: tl.constexpr = (GROUP + BLOCK_GROUP - 1) // BLOCK_GROUP
    PAIRED: tl.constexpr = cache_scales is not None and BLOCK_ROTARY is None
    kv_head = tl.program_id(1) // BLOCKS
    if split_table is None:
        row, part = tl.program_id(0), tl.program_id(0)
        split, splits, skipped = tl.full([], 0, tl.int32), 1, 0
    else:
        line = split_table + tl.program_id(0) * _OWN_COLUMNS
        row, split, splits = tl.load(line), tl.load(line + 1), tl.load(line + 2)
        skipped, part = tl.load(line + 3), tl.load(line + 4)
    if splits == 0:
        return
    # A row whose bundle reads its prefix is here a row without one.
    pages = page_table + row * page_stride + (skipped + PAGE - 1) // PAGE
    shared = tl.load(shared_counts + row).to(tl.int32) - skipped
    newest = tl.load(positions + row).to(tl.int32) - skipped

    member = tl.program_id(1) % BLOCKS * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)
    channel = tl.arange(0, BLOCK_DIM)
    in_dim, in_group = channel < DIM, member < GROUP
    value_channel = channel
    if PAIRED:  # in the order of `weighted_codes`
        value_channel = channel % (BLOCK_DIM // 2) * 2 + channel // (BLOCK_DIM // 2)
    in_value = value_channel < DIM
    STORED: tl.constexpr = 2 if BLOCK_ROTARY is None else 1
    queries = new_states + row * (KV_HEADS * (GROUP + STORED) * KEY_DIM)
    new_keys = queries + KV_HEADS * GROUP * KEY_DIM
    new_values = new_keys + KV_HEADS * KEY_DIM
    head = kv_head * GROUP + member
    query = load_channels(queries + head * KEY_DIM, in_group, 0, DIM, BLOCK_DIM)

    # The first split starts from the new token and stores it, so no program reads that slot.
    first = split == 0
    new = kv_head * KEY_DIM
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
    steps, later = tl.cdiv(end - begin, BLOCK_KEYS), 0
    # The L2 cache serves a shared prefix. Odd rows read it last, so that memory never idles.
    if STAGGERED:
        later = row % 2 * tl.minimum(tl.maximum(shared - begin, 0) // BLOCK_KEYS, steps)
    for step in range(later, later + steps):
        tile = tl.where(step < steps, step, step - steps) if STAGGERED else step
        position = begin + tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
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
    place = part * (KV_HEADS * GROUP) + head
    output = (output / row_sum[:, None]).to(outputs.dtype.element_ty)
    in_output = in_group[:, None] & in_value[None, :]
    tl.store(outputs + place[:, None] * DIM + value_channel[None, :], output, mask=in_output)
    if lse is not None:
        tl.store(lse + place, row_max + tl.log(row_sum), mask=in_group)


@triton.jit
def _merge(partials, lse, row_parts, outputs, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Weigh the parts of one head of one row by their shares of the softmax."""
    head, heads, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    first, count = tl.load(row_parts + 2 * row), tl.load(row_parts + 2 * row + 1)
    largest, total = tl.full([], NOTHING, tl.float32), tl.full([], 0.0, tl.float32)
    output = tl.zeros([BLOCK_DIM], tl.float32)
    for start in range(0, count, _MERGED_AT_ONCE):
        part = start + tl.arange(0, _MERGED_AT_ONCE)
        place = (first + part) * heads + head
        part_lse = tl.load(lse + place, part < count, -float("inf"))
        partial = load_channels(partials + place * DIM, part < count, 0, DIM, BLOCK_DIM)
        new_largest = tl.maximum(largest, tl.max(part_lse, 0))
        weights, decay = tl.exp(part_lse - new_largest), tl.exp(largest - new_largest)
        output = output * decay + tl.sum(partial * weights[:, None], 0)
        total = total * decay + tl.sum(weights, 0)
        largest = new_largest
    output /= tl.maximum(total, 1.0)  # only a filler row, which has no parts, has less
    channel, output = tl.arange(0, BLOCK_DIM), output.to(outputs.dtype.element_ty)
    tl.store(outputs + (row * heads + head) * DIM + channel, output, channel < DIM)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, *rest: Any
) -> Tensor:
    # As one tensor, the compiler makes all three in one launch, with their biases and rotations.
    states = torch.cat((query, key, value)[: 1 + cache.shape[0]], 1)
    return _decode_attention(states, value.shape[2], cache, *rest)


@torch.library.custom_op("snugfit::decode_attention", mutates_args=["cache", "cache_scales"])
def _decode_attention(
    states: Tensor,
    dim: int,
    cache: Tensor,
    pages: Tensor,
    shared: Tensor,
    positions: Tensor,
    splits: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    ring: int | None,
    cache_scales: Tensor | None,
) -> Tensor:
    states, output = states.contiguous(), _empty_output(states, dim, cache)
    rows, heads, _ = output.shape
    query = states[:, :heads]
    settings = head_settings(query, cache[-1, ..., :dim], cache)
    group = settings["GROUP"]
    launch = Launch(*splits[0].tolist()) if splits else Launch()
    if launch.prefix_splits and window is not None:  # which the layer's description left out
        launch = Launch()
    own, partials, lse = None, output, None
    if launch.parts:
        _, own, prefixes, row_parts = splits
        lse = query.new_empty((launch.parts, heads), dtype=torch.float32)
        partials = lse.new_empty((launch.parts, heads, dim))
        if launch.prefix_splits:
            tables, results = (pages, prefixes[: launch.prefix_splits], row_parts), (partials, lse)
            scoring = scale, softcap
            attend_prefixes(query, (cache, cache_scales), tables, results, scoring, settings)

    block_group = heads_a_program(group, dim)
    grid = launch.own_splits or rows, cache.shape[2] * triton.cdiv(group, block_group)
    if len(cache) == 2 and query.element_size() == 2:
        if cache_scales is not None:
            settings |= FP8_LAUNCH
        elif grid[0] * grid[1] <= FEW_PROGRAMS and is_hopper(query.device):
            is_small = block_group * settings["BLOCK_DIM"] <= _MOST_FOR_TWO_WARPS
            settings |= {"num_warps": 2 if is_small else 4, "num_stages": 5}
    _attend[grid](
        states,
        cache[0],
        cache[-1],
        cache_scales,
        pages,
        shared,
        positions,
        own,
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
        # With four warps, its registers would leave room for fewer programs at a time.
        STAGGERED=settings.get("num_warps") == 2,
        **settings,
    )
    if launch.parts:
        block_dim = settings["BLOCK_DIM"]
        warps = triton.cdiv(block_dim, _CHANNELS_A_WARP)
        _merge[heads, rows](partials, lse, row_parts, output, dim, block_dim, num_warps=warps)
    return output


@_decode_attention.register_fake
def _empty_output(states: Tensor, dim: int, cache: Tensor, *_: object) -> Tensor:
    heads = states.shape[1] - cache.shape[0] * cache.shape[2]
    return states.new_empty((states.shape[0], heads, dim))
