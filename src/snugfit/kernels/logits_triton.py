"""The functions of `logits`, without a second tensor the size of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import NOTHING, tanh
from snugfit.kernels.logits import LogitTransform

BLOCK = 4096
WARPS = 4


@triton.jit
def _logits(raw, scale, temperature, CAP: tl.constexpr):
    logits = raw.to(tl.float32) * scale
    if CAP is not None:
        if raw.dtype == tl.float32:
            logits = CAP * tanh(logits * (1 / CAP))
        else:  # the closed form is quicker, and its error is far below that of 16 bits
            logits = 2 * CAP * tl.sigmoid(logits * (2 / CAP)) - CAP
    return logits * (1 / temperature)


@triton.jit
def _target_logprobs(
    raws,
    targets,
    logprobs,
    lse,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = raws + index * width
    top = tl.full([], NOTHING, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logits = _logits(tl.load(row + token, token < width, 0.0), scale, temperature, CAP)
        logits = tl.where(token < width, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 0))
        totals = totals * tl.exp(top - new_top) + tl.exp(logits - new_top)
        top = new_top
    log_total = top + tl.log(tl.sum(totals, 0))
    logit = _logits(tl.load(row + tl.load(targets + index)), scale, temperature, CAP)
    tl.store(logprobs + index, logit - log_total)
    tl.store(lse + index, log_total)


@triton.jit
def _write_slopes(
    raws,
    targets,
    lse,
    weights,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = raws + index * width + token
    logits = _logits(tl.load(places, mask=token < width, other=0.0), scale, temperature, CAP)
    is_target = tl.where(token == tl.load(targets + index), 1.0, 0.0)
    slopes = is_target - tl.exp(logits - tl.load(lse + index))
    if CAP is not None:
        squashed = logits * (temperature / CAP)
        slopes *= 1 - squashed * squashed
    slopes *= tl.load(weights + index) * (scale / temperature)
    tl.store(places, slopes.to(raws.dtype.element_ty), mask=token < width)


@triton.jit
def _log_sum(logs):
    top = tl.maximum(tl.max(logs, 0), NOTHING)
    return top + tl.log(tl.sum(tl.exp(logs - top), 0))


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
def _block_logits(
    raws, floors, block, width, scale, temperature, CAP: tl.constexpr, BLOCK: tl.constexpr
):
    """One block of this program's row: all of its logits, and those that may be drawn."""
    index = tl.program_id(0).to(tl.int64)
    token = block * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(raws + index * width + token, token < width, 0.0)
    logits = tl.where(token < width, _logits(raw, scale, temperature, CAP), -float("inf"))
    kept = logits
    if floors is not None:
        kept = tl.where(raw < tl.load(floors + index), -float("inf"), logits)
    return logits, kept


@triton.jit
def _weigh_blocks(
    raws,
    floors,
    block_totals,
    kept_totals,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block = tl.program_id(1)
    logits, kept = _block_logits(raws, floors, block, width, scale, temperature, CAP, BLOCK)
    place = tl.program_id(0) * tl.num_programs(1) + block
    tl.store(block_totals + place, _log_sum(logits))
    if floors is not None:
        tl.store(kept_totals + place, _log_sum(kept))


@triton.jit
def _draw(
    raws,
    floors,
    block_totals,
    kept_totals,
    uniforms,
    tokens,
    logprobs,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_BLOCKS: tl.constexpr,
):
    """First a block, by the blocks' log-sum-exps, and then a token in it."""
    index, blocks = tl.program_id(0), tl.cdiv(width, BLOCK)
    each = tl.arange(0, MOST_BLOCKS)
    totals = tl.load(block_totals + index * blocks + each, each < blocks, -float("inf"))
    drawable = tl.load(kept_totals + index * blocks + each, each < blocks, -float("inf"))
    log_kept = _log_sum(drawable)
    block, left = _pick(tl.exp(drawable - log_kept), tl.load(uniforms + index), MOST_BLOCKS)

    logits, kept = _block_logits(raws, floors, block, width, scale, temperature, CAP, BLOCK)
    place, _ = _pick(tl.exp(kept - log_kept), left, BLOCK)
    logit = tl.sum(tl.where(tl.arange(0, BLOCK) == place, logits, 0.0), 0)
    tl.store(tokens + index, block * BLOCK + place)
    tl.store(logprobs + index, logit - _log_sum(totals))


def _shared_arguments(raw: Tensor, transform: LogitTransform) -> dict[str, object]:
    return {
        "width": raw.shape[1],
        "scale": transform.scale,
        "temperature": transform.temperature,
        "CAP": transform.cap,
        "BLOCK": BLOCK,
        "num_warps": WARPS,
    }


def target_logprobs(
    raw: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    logprobs = torch.empty_like(targets, dtype=torch.float32)
    lse = torch.empty_like(logprobs)
    arguments = _shared_arguments(raw, transform)
    _target_logprobs[(len(raw),)](raw, targets, logprobs, lse, **arguments)
    return logprobs, lse


def logprob_backward_(
    raw: Tensor, targets: Tensor, lse: Tensor, weights: Tensor, transform: LogitTransform
) -> None:
    grid = (len(raw), triton.cdiv(raw.shape[1], BLOCK))
    _write_slopes[grid](raw, targets, lse, weights, **_shared_arguments(raw, transform))


def sample(
    raw: Tensor, uniforms: Tensor, floors: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    tokens = torch.empty_like(uniforms, dtype=torch.int64)
    logprobs = torch.empty_like(uniforms)
    arguments = _shared_arguments(raw, transform)
    rows, blocks = len(raw), triton.cdiv(raw.shape[1], BLOCK)
    totals = logprobs.new_empty(rows, blocks)
    shared = (raw, floors, totals, totals if floors is None else torch.empty_like(totals))
    _weigh_blocks[rows, blocks](*shared, **arguments)
    arguments["MOST_BLOCKS"] = triton.next_power_of_2(blocks)
    _draw[(rows,)](*shared, uniforms, tokens, logprobs, **arguments)
    return tokens, logprobs
