"""What a plan makes of FP8: where it is refused, what it counts, and when it is suggested."""

from dataclasses import replace

import pytest

import snugfit
from snugfit.errors import InputError
from snugfit.planner.advice import make_plan
from snugfit.planner.hardware import named_hardware
from snugfit.planner.sizes import Sizes
from snugfit.planner.timing import Timing

from support.examples import example_job
from support.moe import tiny_moe

H100 = named_hardware("1xH100")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "hardware": "A100"}, "The A100 has no FP8. --precision fp8"),
        ({"rollout_precision": "fp8", "hardware": "T4"}, "T4 has no FP8. --rollout-precision"),
        ({"precision": "fp8", "lora_rank": 4, "quantize": "nf4"}, "held in nf4"),
        ({"precision": "fp8", "quantize": "nf4", "beta": 0.1}, "is for frozen weights"),
        ({"rollout_precision": "fp8", "precision": "fp16"}, "wider range"),
        ({"pin": "fp8=true"}, "there is no lever 'fp8'"),
    ],
)
def test_what_cannot_be_had_is_refused_by_name(options, message, tiny):
    with pytest.raises(InputError, match=message):
        snugfit.plan("grpo", model=tiny(), **options)


def test_a_stock_cache_is_not_held_in_fp8(tiny):
    with pytest.raises(InputError, match="not implemented on the general path"):
        snugfit.plan("grpo", model=tiny_moe(tiny, "minimax"), rollout_precision="fp8")


@pytest.mark.slow
def test_fp8_is_suggested_where_it_helps_and_never_chosen():
    reasoning = replace(example_job("7b-ppo"), lora_rank=16, batch_size=32, response_tokens=2048)
    plan = make_plan(reasoning, H100, {})
    assert not plan.choices.fp8 and not plan.choices.fp8_rollouts
    (note,) = (note for note in plan.notes if "fp8" in note)
    assert " s with --rollout-precision fp8" in note
    assert not any("fp8" in note for note in make_plan(reasoning, named_hardware("A100"), {}).notes)

    brief = make_plan(replace(reasoning, prompt_tokens=2048, response_tokens=4), H100, {})
    (note,) = brief.notes
    assert note.endswith(" s with --precision fp8.")

    plain = Sizes(reasoning, H100, plan.choices)
    ours = Sizes(replace(reasoning, precision="fp8"), H100, replace(plan.choices, fp8=True))
    assert 0.5 < ours.resting_bytes(ours.trunks[0]) / plain.resting_bytes(plain.trunks[0]) < 0.55
    assert 0.6 < Timing(ours).phases()["update"] / Timing(plain).phases()["update"] < 0.85


@pytest.mark.slow
def test_a_replica_that_only_just_fits_in_fp8_does_not_displace_faster_shards():
    job, hardware = replace(example_job("70b-rloo"), precision="fp8"), named_hardware("8xH100")
    chosen, replica = (make_plan(job, hardware, pins) for pins in ({}, {"generate": "replica"}))
    assert replica.fits and chosen.choices.generate == "shards"
    assert chosen.step_seconds < 0.85 * replica.step_seconds
