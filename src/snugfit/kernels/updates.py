"""One optimizer step on a run of numbers, in place.

`state` holds flat tensors by kind. Its master is `remainder` beside a bf16 weight, `master` beside
an fp16 one, and otherwise the fp32 weight itself.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

RMSPROP_DECAY, RMSPROP_EPSILON = 0.99, 1e-8
TINY = torch.finfo(torch.float32).tiny
GOLDEN = (math.sqrt(5) - 1) / 2
"""Any first few of its multiples lie evenly apart, modulo 1."""

State = Mapping[str, Tensor]


class Step(NamedTuple):
    rule: str
    number: int
    """1 for the first update."""
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    gradient_scale: float = 1.0
    average_decay: float = 0.0

    @property
    def dither(self) -> float:
        """Varies from step to step, so that a change below one code still counts on average."""
        return self.number * GOLDEN % 1


def update(step: Step, weight: Tensor, gradient: Tensor, state: State) -> None:
    """`gradient` may be overwritten."""
    master = read_master(weight, state)
    if step.gradient_scale != 1:
        gradient *= step.gradient_scale
    _RULES[step.rule](step, master, gradient, state)
    if "average" in state:
        state["average"].lerp_(master, 1 - step.average_decay)
    write_master(master, weight, state)


def read_master(weight: Tensor, state: State) -> Tensor:
    if "remainder" not in state:
        return state.get("master", weight)
    bits = weight.float().view(torch.int32).add_(state["remainder"])
    return bits.view(torch.float32)


def write_master(master: Tensor, weight: Tensor, state: State) -> None:
    """A bf16 weight is the nearest one, and the remainder the signed distance from it in fp32's
    last places. Ties round away from zero: under round-to-even, 16 bits could not hold it."""
    if "remainder" not in state:
        state.get("master", weight).copy_(master)
        weight.copy_(master)
        return
    # A GPU's NaN has all bits set, and rounding that up would wrap around to zero.
    bits = master.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
    state["remainder"].copy_(bits)
    weight.view(torch.int16).copy_(bits.add_(1 << 15).bitwise_right_shift_(16))


def _adamw(step: Step, master: Tensor, gradient: Tensor, state: State) -> None:
    earlier = master.new_full((), step.number - 1)
    adamw(
        params=[master],
        grads=[gradient],
        exp_avgs=[state["exp_avg"]],
        exp_avg_sqs=[state["exp_avg_sq"]],
        max_exp_avg_sqs=[],
        state_steps=[earlier],
        fused=True,
        amsgrad=False,
        beta1=step.betas[0],
        beta2=step.betas[1],
        lr=step.lr,
        weight_decay=step.weight_decay,
        eps=step.eps,
        maximize=False,
    )


def _adamw8bit(step: Step, master: Tensor, gradient: Tensor, state: State) -> None:
    """After Dettmers et al. 2022: a moment is a one-byte code and its group's largest value.

    The first is kept as a signed square root and the second as a fourth root, which spends the
    codes where most values are.
    """
    beta1, beta2 = step.betas
    first_peaks, second_peaks = state["first_peaks"][:, None], state["second_peaks"][:, None]
    master, gradient, first_codes, second_codes = (
        tensor.view(len(first_peaks), -1)
        for tensor in (master, gradient, state["first_codes"], state["second_codes"])
    )
    second = second_codes.float().square_().square_().mul_(second_peaks * (beta2 / 255**4))
    second.addcmul_(gradient, gradient, value=1 - beta2)
    first = first_codes.float().mul_(first_codes).copysign_(first_codes)
    first.mul_(first_peaks / 127**2).lerp_(gradient, 1 - beta1)
    second_peaks.copy_(second.amax(1, keepdim=True))
    root, spare = _take_root(second), gradient

    master.add_(master, alpha=-step.lr * step.weight_decay)
    denominator = torch.div(root, math.sqrt(1 - beta2**step.number), out=spare).add_(step.eps)
    master.addcdiv_(first, denominator, value=-step.lr / (1 - beta1**step.number))

    size = torch.abs(first, out=spare)
    first_peaks.copy_(size.amax(1, keepdim=True))
    _take_root(size.div_(first_peaks + TINY)).mul_(127).add_(step.dither).clamp_(max=127)
    first_codes.copy_(size.copysign_(first))
    # Never zero: a first moment over a forgotten second one would be a huge step.
    root.div_(second_peaks.sqrt() + TINY).sqrt_().mul_(255).add_(step.dither).clamp_(1, 255)
    second_codes.copy_(root)


def _take_root(values: Tensor) -> Tensor:
    """In place. A CPU takes five times as long over the root of zero."""
    return values.clamp_(min=TINY).sqrt_()


def _rmsprop(step: Step, master: Tensor, gradient: Tensor, state: State) -> None:
    gradient.add_(master, alpha=step.weight_decay)
    squares = state["square_avg"].mul_(RMSPROP_DECAY)
    squares.addcmul_(gradient, gradient, value=1 - RMSPROP_DECAY)
    master.addcdiv_(gradient, squares.sqrt().add_(RMSPROP_EPSILON), value=-step.lr)


def _sgd(step: Step, master: Tensor, gradient: Tensor, state: State) -> None:
    master.add_(gradient.add_(master, alpha=step.weight_decay), alpha=-step.lr)


_RULES = {"adamw": _adamw, "adamw8bit": _adamw8bit, "rmsprop": _rmsprop, "sgd": _sgd}


def accumulate(total: Tensor, gradient: Tensor, factor: float, first: bool) -> None:
    """Add `factor` times `gradient` to the fp32 `total`, which holds nothing yet if `first`."""
    if not first:
        total.add_(gradient, alpha=factor)
    elif factor == 1:
        total.copy_(gradient)
    else:
        total.copy_(gradient).mul_(factor)
