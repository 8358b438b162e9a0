"""AdamW with both moments in one byte each, after Dettmers et al. 2022."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from snugfit.planner.storage import group_size

_PIECE = {"cuda": 1 << 24, "cpu": 1 << 20}  # small enough for a processor's cache
_GOLDEN = (math.sqrt(5) - 1) / 2
_TINY = torch.finfo(torch.float32).tiny


class AdamW8bit(torch.optim.Optimizer):
    """A moment is stored as a code and its group's largest value. Groups run along the last axis,
    so state shards as its weight does.

    The first moment is kept as a signed square root and the second as a fourth root, which spends
    the codes where most values are. Rounding is dithered from step to step, so that a change
    smaller than one code still counts on average.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        betas: tuple[float, float],
        eps: float,
        whole_widths: dict[Tensor, int],
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps})
        for weight, width in whole_widths.items():
            peaks = (*weight.shape[:-1], weight.shape[-1] // group_size(width))
            self.state[weight] = {
                "step": torch.zeros(()),
                "first_codes": torch.zeros_like(weight, dtype=torch.int8),
                "first_peaks": weight.new_zeros(peaks),
                "second_codes": torch.zeros_like(weight, dtype=torch.uint8),
                "second_peaks": weight.new_zeros(peaks),
            }

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for settings in self.param_groups:
            for weight in settings["params"]:
                state = self.state[weight]
                step = int(state["step"].add_(1))
                groups = state["first_peaks"].numel()
                if not groups:
                    continue
                tensors = (weight, weight.grad, *(state[key] for key in state if key != "step"))
                rows = _PIECE[weight.device.type] * groups // weight.numel()
                # Made once for a weight: on the host, fresh pages cost more than the arithmetic.
                scratch = weight.new_empty(3, min(rows, groups), weight.numel() // groups)
                for pieces in zip(*(t.view(groups, -1).split(rows) for t in tensors), strict=True):
                    _update(settings, step, scratch[:, : len(pieces[0])], *pieces)
                del scratch


def _update(
    settings: dict[str, Any],
    step: int,
    scratch: Tensor,
    weight: Tensor,
    grad: Tensor,
    first_codes: Tensor,
    first_peaks: Tensor,
    second_codes: Tensor,
    second_peaks: Tensor,
) -> None:
    beta1, beta2 = settings["betas"]
    first, second, spare = scratch
    first.copy_(first_codes).mul_(torch.abs(first, out=spare))
    first.mul_(first_peaks / 127**2).lerp_(grad, 1 - beta1)
    second.copy_(second_codes).square_().square_().mul_(second_peaks * (beta2 / 255**4))
    second.addcmul_(grad, grad, value=1 - beta2)
    second_peaks.copy_(second.amax(1, keepdim=True))
    root = _take_root(second)

    weight.mul_(1 - settings["lr"] * settings["weight_decay"])
    denominator = torch.div(root, math.sqrt(1 - beta2**step), out=spare).add_(settings["eps"])
    weight.addcdiv_(first, denominator, value=-settings["lr"] / (1 - beta1**step))

    dither = step * _GOLDEN % 1
    size = torch.abs(first, out=spare)
    first_peaks.copy_(size.amax(1, keepdim=True))
    _take_root(size.div_(first_peaks + _TINY)).mul_(127).add_(dither).clamp_(max=127)
    first_codes.copy_(size.copysign_(first))
    # Never zero: a first moment over a forgotten second one would be a huge step.
    second_codes.copy_(
        root.div_(second_peaks.sqrt() + _TINY).sqrt_().mul_(255).add_(dither).clamp_(1, 255)
    )


def _take_root(values: Tensor) -> Tensor:
    """In place. A CPU takes five times as long over the root of zero."""
    return values.clamp_(min=_TINY).sqrt_()
