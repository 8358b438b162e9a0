"""Which kernels a plan names for quantised weights and for experts, and what it counts for them."""

from dataclasses import replace

import pytest

from snugfit.planner.hardware import named_hardware
from snugfit.planner.memory import Memory
from snugfit.planner.plan import Choices
from snugfit.planner.search import search
from snugfit.planner.sizes import Sizes
from snugfit.planner.timing import Timing

from support.examples import example_job


@pytest.fixture(scope="module")
def in_nf4():
    job, hardware = replace(example_job("70b-rloo"), quantize="nf4"), named_hardware("1xH100")
    return Sizes(job, hardware, search(job, hardware, {}).choices)


def changed(sizes, **choices):
    return replace(sizes, choices=replace(sizes.choices, **choices))


def kernels(sizes):
    return sizes.kernels(sizes.trunks[0])


def test_quantised_weights_are_decoded_from_their_codes(in_nf4):
    fused, alone = kernels(in_nf4), kernels(changed(in_nf4, compile=False))
    assert fused.fused_linears and fused.fused_decode and not fused.fused_mlp
    assert alone.direct_rows >= 128 and not alone.fused_decode
    assert not kernels(changed(in_nf4, compile=False, attention="portable")).direct_rows


@pytest.mark.parametrize(
    ("card", "precision", "named"),
    [("H100", "bf16", True), ("H100", "fp16", False), ("A100", "bf16", False)],
)
def test_grouped_mm_is_named_only_where_it_does_not_wait(in_nf4, card, precision, named):
    sizes = replace(changed(in_nf4, precision=precision), hardware=named_hardware(card))
    assert kernels(sizes).grouped_mm == named


def test_decoding_from_codes_plans_neither_the_time_nor_the_room_to_unpack(in_nf4):
    # On an H100, codes save less with more rows, and almost nothing at 64.
    for rows, share in ((8, 0.75), (64, 1)):
        direct = changed(in_nf4, decode_rows=rows)
        plain = replace(direct, job=replace(direct.job, quantize=None))
        assert Timing(direct).phases()["generate"] < share * Timing(plain).phases()["generate"]
    one_unpacked_matrix = 2 * direct.job.policy.shape.largest_linear
    assert 0 < Memory(direct).phases()["update"]["graphs"] < one_unpacked_matrix


@pytest.mark.parametrize(
    ("attention", "prompt", "spared"),
    [("tuned", 2048, 56), ("tuned", 32, 0), ("portable", 2048, 0)],
)
def test_eight_long_prompts_of_64_rows_count_as_read_once_each(attention, prompt, spared):
    job = replace(example_job("7b-ppo"), prompt_tokens=prompt, responses=8)
    sizes = Sizes(job, named_hardware("1xH100"), Choices("bf16", attention=attention))
    assert sizes.bundled_bytes(64) == spared * sizes.cache_bytes(job.prefix_tokens, 0)
