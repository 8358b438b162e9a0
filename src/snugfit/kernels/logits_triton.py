"""The functions of `logits`, without a second tensor the size of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import NOTHING, tanh
from snugfit.kernels.logits import LogitTransform

BLOCK = tl.constexpr(4096)


@triton.jit
def _transform(logits, scale, temperature, CAP: tl.constexpr):
    scaled = logits.to(tl.float32) * scale
    if CAP is not None:
        if logits.dtype == tl.float32:
            scaled = CAP * tanh(scaled * (1 / CAP))
        else:  # the closed form is quicker, and its error is far below that of 16 bits
            scaled = 2 * CAP * tl.sigmoid(scaled * (2 / CAP)) - CAP
    return scaled * (1 / temperature)


@triton.jit
def _target_logprobs(
    logits_ptr, targets, logprobs, lse, width, scale, temperature, CAP: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    row = logits_ptr + index * width
    row_max = tl.full([], NOTHING, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        scaled = _transform(tl.load(row + token, token < width, 0.0), scale, temperature, CAP)
        scaled = tl.where(token < width, scaled, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scaled, 0))
        totals = totals * tl.exp(row_max - new_max) + tl.exp(scaled - new_max)
        row_max = new_max
    row_lse = row_max + tl.log(tl.sum(totals, 0))
    logit = _transform(tl.load(row + tl.load(targets + index)), scale, temperature, CAP)
    tl.store(logprobs + index, logit - row_lse)
    tl.store(lse + index, row_lse)


@triton.jit
def _logprob_backward(
    logits_ptr, targets, lse, weights, width, scale, temperature, CAP: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = logits_ptr + index * width + token
    scaled = _transform(tl.load(places, mask=token < width, other=0.0), scale, temperature, CAP)
    is_target = tl.where(token == tl.load(targets + index), 1.0, 0.0)
    grads = is_target - tl.exp(scaled - tl.load(lse + index))
    if CAP is not None:
        squashed = scaled * (temperature / CAP)
        grads *= 1 - squashed * squashed
    grads *= tl.load(weights + index) * (scale / temperature)
    tl.store(places, grads.to(logits_ptr.dtype.element_ty), mask=token < width)


@triton.jit
def _nth_float(place):
    """The fp32 number at that place among all 2³², from the most negative on."""
    bits = (place - 2**31).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _probability_from(row, least, lse, width, scale, temperature, CAP: tl.constexpr):
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logits = tl.load(row + token, token < width, 0.0)
        probabilities = tl.exp(_transform(logits, scale, temperature, CAP) - lse)
        totals += tl.where((token < width) & (logits.to(tl.float32) >= least), probabilities, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _top_p_thresholds(
    logits_ptr, lse, thresholds, top_p, width, scale, temperature, CAP: tl.constexpr
):
    """Bisects the numbers that a logit can be, one pass over the row for each of their bits."""
    BITS: tl.constexpr = 9 + logits_ptr.dtype.element_ty.fp_mantissa_width
    index = tl.program_id(0).to(tl.int64)
    row, row_lse = logits_ptr + index * width, tl.load(lse + index)
    # Summed as the others are, so that some threshold surely reaches it.
    total = _probability_from(row, -float("inf"), row_lse, width, scale, temperature, CAP)
    place, stride = tl.full([], 0, tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(BITS):
        least = _nth_float(place + stride)
        kept = _probability_from(row, least, row_lse, width, scale, temperature, CAP)
        place += tl.where(kept >= top_p * total, stride, 0)
        stride >>= 1
    tl.store(thresholds + index, _nth_float(place))


@triton.jit
def _logsumexp(logs):
    row_max = tl.maximum(tl.max(logs, 0), NOTHING)
    return row_max + tl.log(tl.sum(tl.exp(logs - row_max), 0))


@triton.jit
def _pick(shares, number, SIZE: tl.constexpr):
    """The last place that has any share and starts at or before `number`, and the rest of that.

    Rounding can then never pick a place that was left out.
    """
    place = tl.arange(0, SIZE)
    starts = tl.cumsum(shares, 0) - shares
    earliest = tl.min(tl.where(shares > 0, place, SIZE), 0) % SIZE
    chosen = tl.max(tl.where((shares > 0) & (starts <= number), place, earliest), 0)
    return chosen, number - tl.sum(tl.where(place == chosen, starts, 0.0), 0)


@triton.jit
def _block_logits(logits_ptr, thresholds, block, width, scale, temperature, CAP: tl.constexpr):
    """One block of this program's row: all of its logits, and those that may be drawn."""
    index = tl.program_id(0).to(tl.int64)
    token = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + index * width + token, token < width, 0.0)
    scaled = tl.where(token < width, _transform(logits, scale, temperature, CAP), -float("inf"))
    kept = scaled
    if thresholds is not None:
        kept = tl.where(logits < tl.load(thresholds + index), -float("inf"), scaled)
    return scaled, kept


@triton.jit
def _weigh_blocks(
    logits_ptr,
    thresholds,
    block_lse,
    kept_lse,
    block_means,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
):
    block = tl.program_id(1)
    scaled, kept = _block_logits(logits_ptr, thresholds, block, width, scale, temperature, CAP)
    place = tl.program_id(0) * tl.num_programs(1) + block
    lse = _logsumexp(scaled)
    tl.store(block_lse + place, lse)
    # The block's mean logit, for the entropy.
    logprobs = tl.where(scaled > -float("inf"), scaled - lse, NOTHING)
    tl.store(block_means + place, tl.maximum(lse, NOTHING) + tl.sum(tl.exp(logprobs) * logprobs, 0))
    if thresholds is not None:
        tl.store(kept_lse + place, _logsumexp(kept))


@triton.jit
def _draw(
    logits_ptr,
    thresholds,
    block_lse,
    kept_lse,
    block_means,
    uniforms,
    tokens,
    logprobs,
    entropies,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    MOST_BLOCKS: tl.constexpr,
):
    """First a block, by the blocks' log-sum-exps, and then a token in it."""
    index, blocks = tl.program_id(0), tl.cdiv(width, BLOCK)
    each = tl.arange(0, MOST_BLOCKS)
    totals = tl.load(block_lse + index * blocks + each, each < blocks, -float("inf"))
    drawable = tl.load(kept_lse + index * blocks + each, each < blocks, -float("inf"))
    log_kept = _logsumexp(drawable)
    block, left = _pick(tl.exp(drawable - log_kept), tl.load(uniforms + index), MOST_BLOCKS)

    scaled, kept = _block_logits(logits_ptr, thresholds, block, width, scale, temperature, CAP)
    place, _ = _pick(tl.exp(kept - log_kept), left, BLOCK)
    logit = tl.sum(tl.where(tl.arange(0, BLOCK) == place, scaled, 0.0), 0)
    tl.store(tokens + index, block * BLOCK + place)
    lse = _logsumexp(totals)
    tl.store(logprobs + index, logit - lse)
    means = tl.load(block_means + index * blocks + each, each < blocks, 0.0)
    tl.store(entropies + index, tl.sum(tl.exp(totals - lse) * (lse - means), 0))


def _shared_arguments(logits: Tensor, transform: LogitTransform) -> dict[str, object]:
    scale, cap, temperature = transform
    return {"width": logits.shape[1], "scale": scale, "temperature": temperature, "CAP": cap}


def target_logprobs(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    logprobs = torch.empty_like(targets, dtype=torch.float32)
    lse = torch.empty_like(logprobs)
    arguments = _shared_arguments(logits, transform)
    _target_logprobs[(len(logits),)](logits, targets, logprobs, lse, **arguments)
    return logprobs, lse


def logprob_backward_(
    logits: Tensor, targets: Tensor, lse: Tensor, weights: Tensor, transform: LogitTransform
) -> None:
    grid = (len(logits), triton.cdiv(logits.shape[1], BLOCK.value))
    _logprob_backward[grid](logits, targets, lse, weights, **_shared_arguments(logits, transform))


def top_p_thresholds(logits: Tensor, top_p: float, transform: LogitTransform) -> Tensor:
    """May lie below the reference's, but by less than the step to the next possible logit."""
    _, lse = target_logprobs(logits, logits.new_zeros(len(logits), dtype=torch.int64), transform)
    thresholds, arguments = torch.empty_like(lse), _shared_arguments(logits, transform)
    _top_p_thresholds[(len(logits),)](logits, lse, thresholds, top_p, **arguments, num_warps=16)
    return thresholds


def sample(
    logits: Tensor, uniforms: Tensor, thresholds: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = torch.empty_like(uniforms, dtype=torch.int64)
    logprobs, entropies = torch.empty_like(uniforms), torch.empty_like(uniforms)
    arguments = _shared_arguments(logits, transform)
    rows, blocks = len(logits), triton.cdiv(logits.shape[1], BLOCK.value)
    totals = logprobs.new_empty(rows, blocks)
    kept = totals if thresholds is None else torch.empty_like(totals)
    shared = logits, thresholds, totals, kept, torch.empty_like(totals)
    _weigh_blocks[rows, blocks](*shared, **arguments)
    arguments["MOST_BLOCKS"] = triton.next_power_of_2(blocks)
    _draw[(rows,)](*shared, uniforms, tokens, logprobs, entropies, **arguments)
    return tokens, logprobs, entropies
