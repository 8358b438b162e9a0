"""`updates` in one pass: each number of the state is read once and written once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels import updates
from snugfit.kernels.updates import State, Step

BLOCK = tl.constexpr(1024)
_FEWEST_ACCUMULATED = 1 << 20
"""Below this, PyTorch's quicker launch outweighs its narrower loads."""
_TINY = tl.constexpr(updates.TINY)
_RMSPROP_DECAY = tl.constexpr(updates.RMSPROP_DECAY)
_RMSPROP_EPSILON = tl.constexpr(updates.RMSPROP_EPSILON)


@triton.jit
def _read_master(weights, remainders, masters, place, inside):
    if remainders is not None:
        upper = tl.load(weights + place, mask=inside, other=0.0).to(tl.int16, bitcast=True)
        lower = tl.load(remainders + place, mask=inside, other=0)
        master = ((upper.to(tl.int32) << 16) + lower.to(tl.int32)).to(tl.float32, bitcast=True)
    elif masters is not None:
        master = tl.load(masters + place, mask=inside, other=0.0)
    else:
        master = tl.load(weights + place, mask=inside, other=0.0)
    return master


@triton.jit
def _write_master(master, weights, remainders, masters, place, inside):
    if remainders is not None:
        bits = tl.where(master == master, master.to(tl.int32, bitcast=True), 0x7FC00000)
        upper = ((bits + 0x8000) >> 16).to(tl.int16)
        tl.store(weights + place, upper.to(tl.bfloat16, bitcast=True), mask=inside)
        tl.store(remainders + place, bits.to(tl.int16), mask=inside)
    else:
        tl.store(weights + place, master.to(weights.dtype.element_ty), mask=inside)
        if masters is not None:
            tl.store(masters + place, master, mask=inside)


@triton.jit
def _decode(first_codes, second_codes, first_peaks, second_peaks, place, inside, GROUP):
    code = tl.load(first_codes + place, mask=inside, other=0).to(tl.float32)
    peak = tl.load(first_peaks + place // GROUP, mask=inside, other=0.0)
    first = code * tl.abs(code) * (peak / (127.0 * 127.0))
    code = tl.load(second_codes + place, mask=inside, other=0).to(tl.float32) / 255.0
    peak = tl.load(second_peaks + place // GROUP, mask=inside, other=0.0)
    return first, (code * code) * (code * code) * peak


@triton.jit
def _shares_of_peak(values, peaks, size, GROUP: tl.constexpr):
    """Stores each group's largest value, and returns the values over it."""
    grouped = tl.reshape(values, (BLOCK // GROUP, GROUP))
    peak = tl.max(grouped, 1)
    group = tl.program_id(0) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    tl.store(peaks + group, peak, mask=group * GROUP < size)
    return tl.reshape(grouped / (peak[:, None] + _TINY), (BLOCK,))


@triton.jit
def _update(
    weights,
    gradients,
    remainders,
    masters,
    averages,
    firsts,
    seconds,
    first_peaks,
    second_peaks,
    size,
    gradient_scale,
    lr,
    weight_decay,
    first_rate,
    second_rate,
    first_correction,
    second_correction,
    eps,
    dither,
    average_rate,
    RULE: tl.constexpr,
    GROUP: tl.constexpr,
):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    master = _read_master(weights, remainders, masters, place, inside)
    gradient = tl.load(gradients + place, mask=inside, other=0.0) * gradient_scale

    if RULE == "sgd":
        master -= lr * (gradient + weight_decay * master)
    elif RULE == "rmsprop":
        gradient += weight_decay * master
        second = tl.load(seconds + place, mask=inside, other=0.0)
        second = _RMSPROP_DECAY * second + (1 - _RMSPROP_DECAY) * gradient * gradient
        tl.store(seconds + place, second, mask=inside)
        master -= lr * gradient / (tl.sqrt(second) + _RMSPROP_EPSILON)
    else:
        if RULE == "adamw":
            first = tl.load(firsts + place, mask=inside, other=0.0)
            second = tl.load(seconds + place, mask=inside, other=0.0)
        else:
            first, second = _decode(
                firsts, seconds, first_peaks, second_peaks, place, inside, GROUP
            )
        first += first_rate * (gradient - first)
        second += second_rate * (gradient * gradient - second)
        master -= lr * weight_decay * master
        master -= lr * first_correction * first / (tl.sqrt(second) * second_correction + eps)
        if RULE == "adamw8bit":
            share = _shares_of_peak(tl.abs(first), first_peaks, size, GROUP)
            code = tl.minimum(tl.sqrt(share) * 127 + dither, 127)
            first = tl.where(first < 0, -code, code)
            share = _shares_of_peak(second, second_peaks, size, GROUP)
            second = tl.minimum(tl.maximum(tl.sqrt(tl.sqrt(share)) * 255 + dither, 1), 255)
        tl.store(firsts + place, first.to(firsts.dtype.element_ty), mask=inside)
        tl.store(seconds + place, second.to(seconds.dtype.element_ty), mask=inside)

    _write_master(master, weights, remainders, masters, place, inside)
    if averages is not None:
        average = tl.load(averages + place, mask=inside, other=0.0)
        tl.store(averages + place, average + average_rate * (master - average), mask=inside)


def update(step: Step, weight: Tensor, gradient: Tensor, state: State) -> None:
    def any_of(*kinds: str) -> Tensor | None:
        return next((state[kind] for kind in kinds if kind in state), None)

    (beta1, beta2), size = step.betas, len(weight)
    _update[(triton.cdiv(size, BLOCK.value),)](
        weight,
        gradient,
        *map(state.get, ("remainder", "master", "average")),
        any_of("exp_avg", "first_codes"),
        any_of("exp_avg_sq", "square_avg", "second_codes"),
        *map(state.get, ("first_peaks", "second_peaks")),
        size,
        *map(float, (step.gradient_scale, step.lr, step.weight_decay, 1 - beta1, 1 - beta2)),
        1 / (1 - beta1**step.number),
        1 / math.sqrt(1 - beta2**step.number),
        *map(float, (step.eps, step.dither, 1 - step.average_decay)),
        RULE=step.rule,
        GROUP=size // len(state.get("first_peaks", weight)),
    )


@triton.jit
def _accumulate(totals, gradients, size, factor, FIRST: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(gradients + place, mask=place < size).to(tl.float32) * factor
    if not FIRST:
        total += tl.load(totals + place, mask=place < size)
    tl.store(totals + place, total, mask=place < size)


def accumulate(total: Tensor, gradient: Tensor, factor: float, first: bool) -> None:
    size = len(total)
    if size < _FEWEST_ACCUMULATED:
        updates.accumulate(total, gradient, factor, first)
    else:
        grid = (triton.cdiv(size, BLOCK.value),)
        _accumulate[grid](total, gradient, size, float(factor), FIRST=first)
