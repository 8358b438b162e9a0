"""Scoring completions with one function, outside a run."""

import torch

from snugfit.chat.examples import Example
from snugfit.distributed.ranks import Ranks
from snugfit.rewards.completions import Completion
from snugfit.rewards.functions import RewardFunction


def completions_of(row, *texts, **columns):
    example = Example([3], (), row, {"prompt": "w3"} | columns)
    return [Completion(example, [4], text) for text in texts]


def wrapped(function, timeout=5.0):
    return RewardFunction(function, timeout, Ranks(torch.device("cpu")))
