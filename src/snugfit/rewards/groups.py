"""Comparing the rewards within each prompt's group. A missing reward is NaN, and is left out."""

import numpy as np
import torch
from torch import Tensor

from snugfit.engine.trajectories import Indices


def best_of_groups(rewards: Tensor, owners: Indices) -> Tensor:
    """[prompts], from [responses] and the prompt that owns each."""
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    return torch.from_numpy(np.fmax.reduceat(rewards.numpy(), starts))


def equal_groups(rewards: Tensor, owners: Indices) -> Tensor:
    """[prompts]: whether no reward of the group is above another."""
    return ~(best_of_groups(rewards, owners) > -best_of_groups(-rewards, owners))
