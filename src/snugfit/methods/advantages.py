"""From rewards to advantages. A missing reward is NaN: it gets no advantage and moves no other."""

from typing import Literal

import torch
from torch import Tensor

_STD_FLOOR = 1e-4
_VARIANCE_FLOOR = 1e-8


def leave_one_out(rewards: Tensor) -> Tensor:
    """[prompts, samples]: each reward less the mean of its prompt's others."""
    others = rewards.isfinite().sum(1, keepdim=True) - 1
    return _centred(rewards) * (others + 1) / others.clamp(min=1)


def group_relative(rewards: Tensor, scale: Literal["group", "batch", "none"]) -> Tensor:
    """[prompts, samples]: each reward less its prompt's mean, over a standard deviation."""
    if scale == "none":
        return _centred(rewards)
    population = rewards if scale == "group" else rewards.reshape(1, -1)
    degrees = (population.isfinite().sum(1, keepdim=True) - 1).clamp(min=1)
    deviation = (_centred(population).square().sum(1, keepdim=True) / degrees).sqrt()
    return _centred(rewards) / (deviation + _STD_FLOOR)


def generalised_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> Tensor:
    """[responses, width]: GAE (Schulman et al. 2015). Only a trained token is a time step."""
    steps = torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True)
    rewards, values = (
        torch.zeros_like(x).masked_scatter(steps, x[mask]) for x in (rewards, values)
    )
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return torch.zeros_like(advantages).masked_scatter(mask, advantages[steps])


def whiten(values: Tensor, mask: Tensor, *, keep_mean: bool = False) -> Tensor:
    """Give the masked values variance 1, and mean 0 unless it is kept."""
    present = values[mask]
    variance = present.var() if len(present) > 1 else present.new_zeros(())
    whitened = (values - present.mean()) / (variance + _VARIANCE_FLOOR).sqrt()
    return (whitened + present.mean() * keep_mean) * mask


def _centred(rewards: Tensor) -> Tensor:
    # In double precision, so that equal rewards leave exactly nothing for the scale to blow up.
    exact = rewards.double()
    return (exact - exact.nanmean(1, keepdim=True)).nan_to_num().to(rewards.dtype)
