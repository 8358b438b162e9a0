"""The general path on several ranks gives one rank's samples and gradients."""

import pytest

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, job_options, relative_error, step_gradients
from support.runs import trainer_on


def step(ranks, options):
    figures, gradients = step_gradients(trainer_on(ranks, "ppo", options))
    return figures["reward"], gradients


@pytest.mark.parametrize(
    ("family", "shards", "lora_rank"), [("mamba", 2, 0), ("bloom", 2, 2), ("bloom", 1, 0)]
)
def test_two_ranks_take_the_step_of_one(family, shards, lora_rank, tiny, tmp_path):
    sizes = {"batch_size": 3, "samples_per_prompt": 1, "lora_rank": lora_rank}  # one rank idles
    options = job_options("ppo", tiny(family), tmp_path, **PLAIN_STEP, **sizes)
    ((expected, expected_gradients),) = on_ranks(1, step, options)
    for reward, gradients in on_ranks(2, step, options | {"pin": [f"shards={shards}"]}):
        assert reward == pytest.approx(expected)
        assert relative_error(gradients, expected_gradients) < 1e-4
