"""Dynamic sampling (Yu et al. 2025): replacing the groups whose rewards are all equal."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.engine.batch import Batch
from snugfit.methods.base import Method
from snugfit.rewards.groups import equal_groups


def scored_groups(method: Method[Any], examples: Sequence[Example]) -> tuple[Batch, Tensor]:
    """A rollout and its rewards. With dynamic sampling it may have fewer groups, or none."""
    if not method.options.dynamic_sampling:
        batch = method.sample(examples)
        return batch, method.score(batch)

    parts, rewards = [], []
    prompts, tried, found, wanted = examples, 0, 0, len(examples)
    spare = _spare_prompts(method)
    for _ in range(method.options.dynamic_sampling_rounds):
        batch = method.sample(prompts)
        scores = method.score(batch)
        useful = (~equal_groups(scores, batch.owners)).nonzero()[: wanted - found, 0]
        rows = batch.by_prompt(torch.arange(len(batch)))[useful].flatten()
        parts.append(batch.select(rows))
        rewards.append(scores[rows])
        tried, found = tried + len(prompts), found + len(useful)
        if found == wanted:
            break
        # As many as should fill the step at the rate so far, and no more than the plan is for.
        count = min(wanted, math.ceil((wanted - found) * tried / max(found, 1)))
        prompts = [next(spare) for _ in range(count)]
    return Batch.joined(parts), torch.cat(rewards)


def _spare_prompts(method: Method[Any]) -> Iterator[Example]:
    """Other steps' rows, at random. The data's order stays, so a resumed run draws the same."""
    training = method.context.training
    rows = np.arange(len(training.examples))
    others = np.delete(rows, training.rows(method.step_number))
    for row in cycle(method.rng.permutation(others if len(others) else rows)):
        yield training.examples[int(row)]
