"""The functions of `logits`, without a second tensor the size of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.logits import LogitTransform

BLOCK = 4096
WARPS = 16


@triton.jit
def tanh(x):
    # The closed form cancels near zero, where a large cap puts most values.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _logits(raw, scale, temperature, CAP: tl.constexpr):
    logits = raw.to(tl.float32) * scale
    if CAP is not None:
        logits = CAP * tanh(logits * (1 / CAP))
    return logits * (1 / temperature)


@triton.jit
def _log_total(row, width, floor, scale, temperature, CAP: tl.constexpr, BLOCK: tl.constexpr):
    """The log-sum-exp of those of a row's logits whose raw value reaches the floor."""
    top = tl.full([], -1e30, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        raw = tl.load(row + token, mask=token < width, other=0.0)
        left_out = (token >= width) | (raw < floor)
        logits = tl.where(left_out, -float("inf"), _logits(raw, scale, temperature, CAP))
        new_top = tl.maximum(top, tl.max(logits, 0))
        totals = totals * tl.exp(top - new_top) + tl.exp(logits - new_top)
        top = new_top
    return top + tl.log(tl.sum(totals, 0))


@triton.jit
def _target_logprobs(
    raws,
    targets,
    logprobs,
    log_totals,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = raws + index * width
    log_total = _log_total(row, width, -float("inf"), scale, temperature, CAP, BLOCK)
    logit = _logits(tl.load(row + tl.load(targets + index)), scale, temperature, CAP)
    tl.store(logprobs + index, logit - log_total)
    tl.store(log_totals + index, log_total)


@triton.jit
def _write_slopes(
    raws,
    targets,
    log_totals,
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
    slopes = is_target - tl.exp(logits - tl.load(log_totals + index))
    if CAP is not None:
        squashed = logits * (temperature / CAP)
        slopes *= 1 - squashed * squashed
    slopes *= tl.load(weights + index) * (scale / temperature)
    tl.store(places, slopes.to(raws.dtype.element_ty), mask=token < width)


@triton.jit
def _sample(
    raws,
    uniforms,
    floors,
    tokens,
    logprobs,
    width,
    scale,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = raws + index * width
    floor = -float("inf")
    log_total = _log_total(row, width, floor, scale, temperature, CAP, BLOCK)
    log_kept = log_total
    if floors is not None:
        floor = tl.load(floors + index)
        log_kept = _log_total(row, width, floor, scale, temperature, CAP, BLOCK)

    # Take the last block, then the last token, that has any probability and starts at or before
    # the drawn number. Rounding can then never pick a token that was left out.
    left = tl.load(uniforms + index)
    chosen_start, left_in_block = 0, left
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        raw = tl.load(row + token, mask=token < width, other=0.0)
        shares = tl.exp(_logits(raw, scale, temperature, CAP) - log_kept)
        share = tl.sum(tl.where((token < width) & (raw >= floor), shares, 0.0), 0)
        reached = (share > 0) & (left >= 0)
        chosen_start = tl.where(reached, start, chosen_start)
        left_in_block = tl.where(reached, left, left_in_block)
        left -= share

    token = chosen_start + tl.arange(0, BLOCK)
    raw = tl.load(row + token, mask=token < width, other=0.0)
    shares = tl.exp(_logits(raw, scale, temperature, CAP) - log_kept)
    shares = tl.where((token < width) & (raw >= floor), shares, 0.0)
    earliest = tl.min(tl.where(shares > 0, token, width - 1), 0)
    reached_tokens = (shares > 0) & (tl.cumsum(shares, 0) - shares <= left_in_block)
    chosen = tl.max(tl.where(reached_tokens, token, earliest), 0)
    tl.store(tokens + index, chosen)
    tl.store(logprobs + index, _logits(tl.load(row + chosen), scale, temperature, CAP) - log_total)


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
    log_totals = torch.empty_like(logprobs)
    arguments = _shared_arguments(raw, transform)
    _target_logprobs[(len(raw),)](raw, targets, logprobs, log_totals, **arguments)
    return logprobs, log_totals


def write_slopes(
    raw: Tensor, targets: Tensor, log_totals: Tensor, weights: Tensor, transform: LogitTransform
) -> None:
    grid = (len(raw), triton.cdiv(raw.shape[1], BLOCK))
    _write_slopes[grid](raw, targets, log_totals, weights, **_shared_arguments(raw, transform))


def sample(
    raw: Tensor, uniforms: Tensor, floors: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    tokens = torch.empty_like(uniforms, dtype=torch.int64)
    logprobs = torch.empty_like(uniforms)
    arguments = _shared_arguments(raw, transform)
    _sample[(len(raw),)](raw, uniforms, floors, tokens, logprobs, **arguments)
    return tokens, logprobs
