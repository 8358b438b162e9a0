"""Shards change nothing in FP8: a row keeps one scale, however its columns are divided."""

import pytest

from support.fp8 import rest_in_fp32
from support.groups import on_ranks
from support.jobs import PLAIN_STEP, job_options, relative_error, step_gradients
from support.moe import tiny_moe
from support.runs import trainer_on


def first_step(ranks, options):
    with rest_in_fp32():
        figures, gradients = step_gradients(trainer_on(ranks, "rloo", options))
    return figures["reward"], figures["logprob_gap"], gradients


@pytest.mark.parametrize(
    ("generate", "changes"),
    [
        ("shards", {"precision": "fp8", "lora_rank": 4, "rollout_precision": "fp8"}),
        pytest.param("shards", {"rollout_precision": "fp8"}, marks=pytest.mark.slow),
        pytest.param("replica", {"precision": "fp8"}, marks=pytest.mark.slow),
    ],
)
def test_two_shards_take_one_ranks_step(generate, changes, tiny, tmp_path):
    folder = tiny_moe(tiny, "glm4_moe", head_dim=64, intermediate_size=256)
    options = job_options("rloo", folder, tmp_path, **PLAIN_STEP, **changes, beta=0)
    ((reward, gap, expected),) = on_ranks(1, first_step, options)
    pins = ["shards=2", f"generate={generate}"]
    for *figures, gradients in on_ranks(2, first_step, options | {"pin": pins}):
        assert figures == pytest.approx([reward, gap], rel=0.02)
        assert relative_error(gradients, expected) < 0.02  # now and then a code tips over
