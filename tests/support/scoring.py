"""Scoring completions with one function, outside a run."""

import re

import torch

from snugfit.chat.examples import Example
from snugfit.distributed.ranks import Ranks
from snugfit.rewards.answers import answer
from snugfit.rewards.completions import Completion
from snugfit.rewards.functions import RewardFunction


def completions_of(row, *texts, **columns):
    example = Example([3], (), row, {"prompt": "w3"} | columns)
    return [Completion(example, [4], text) for text in texts]


def rewarded_numbers(text, number):
    """Of `number`, 0 and the text's runs of digits, those for which `answer` rewards the text."""
    offered = {number or 0, 0, *map(int, re.findall(r"\d{1,50}", text))}
    return [one for one in offered if answer([text], [str(one)]) == [1]]


def wrapped(function, timeout=5.0):
    return RewardFunction(function, timeout, Ranks(torch.device("cpu")))
