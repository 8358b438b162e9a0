"""Gemma-4, gpt-oss and latent attention on the tuned path, held to the portable one."""

from itertools import cycle

import numpy as np
import pytest
import torch

from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Prefix, Request

from support.compiling import compiled_or_not
from support.jobs import PLAIN_STEP, assert_same_online_steps, build_trainer
from support.mixers import MIXERS, write_family

pytestmark = pytest.mark.gpu


def second_turn(sampler):
    """Its log-probabilities, after enough tokens to go round a window's ring."""
    uniforms = np.random.default_rng(0).random(48)
    request = Request(Prefix([5, 6, 7]), 8, uniforms, turn_tokens=4)
    with sampler.engine(SamplingParams(), resumes=True) as engine:
        engine.add([request])
        while not engine.step():
            pass
        engine.resume(request, list(range(3, 43)))
        while not engine.step():
            pass
    return torch.tensor(request.logprobs[-4:])


@compiled_or_not
@pytest.mark.parametrize(("name", "lora_rank"), [*zip(MIXERS, cycle([0, 4]))])
def test_steps_and_later_turns_are_those_of_the_portable_path(name, lora_rank, compiling, tmp_path):
    alike = {"first_k_dense_replace": 0} if "kv_lora_rank" in MIXERS[name] else {}
    folder = write_family(tmp_path / "model", name, **alike)  # each kind of block compiles apart
    options = {**PLAIN_STEP, "lr": 0.1, "lora_rank": lora_rank, "max_response_tokens": 48}
    tuned, portable = (
        build_trainer("grpo", folder, tmp_path, pin=pins, **options)
        for pins in (["attention=tuned", compiling], ["attention=portable"])
    )
    assert tuned.plan.choices.graphs
    assert_same_online_steps(tuned, portable)
    turns = (second_turn(trainer.sampler) for trainer in (tuned, portable))
    torch.testing.assert_close(*turns, atol=1e-3, rtol=0)
