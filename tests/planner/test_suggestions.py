from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.planner.advice import make_plan
from snugfit.planner.hardware import named_hardware, ranks_per_machine
from snugfit.planner.search import search
from snugfit.planner.units import GIB, parse_size

from support.examples import EXAMPLES, ROOT, example_job


def fits_with(job, hardware, ranks=None, host_memory=None, **options):
    if ranks:
        hardware = replace(hardware, ranks=ranks, per_machine=ranks_per_machine(ranks))
    if host_memory:
        hardware = replace(hardware, host_capacity=parse_size(host_memory, ""))
    changes = {name.removeprefix("max_"): value for name, value in options.items()}
    return search(replace(job, **changes), hardware, {}).fits


def assert_each_fits_and_is_the_least_that_does(job, hardware, plan):
    for suggestion in plan.suggestions:
        options = suggestion.options
        assert fits_with(job, hardware, **options)
        assert suggestion.text in plan.refusal
        if "host_memory" in options:
            less = parse_size(options["host_memory"], "") - GIB
            assert not fits_with(job, hardware, **{**options, "host_memory": f"{less}B"})
        for name in {"max_prompt_tokens", "max_response_tokens"} & options.keys():
            assert not fits_with(job, hardware, **{**options, name: options[name] + 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "hardware", "host", "expected"),
    [
        ("7b-dpo-no-bf16", {}, "1xT4", 64, {"ranks", "lora_rank", "quantize"}),
        (
            "7b-dpo-no-bf16",
            {},
            "1xA100-40GB",
            40,
            {"ranks", "host_memory", "lora_rank", "quantize"},
        ),
        ("8b-long-context", {}, "1x12GB", 64, {"max_response_tokens"}),
        ("gemma-8k", {"prompt_tokens": 400_000}, "1x8GB", 128, {"max_prompt_tokens"}),
        (
            "8b-long-context",
            {"lora_rank": 0, "quantize": None},
            "1x8GB",
            128,
            {"lora_rank", "max_response_tokens"},
        ),
        ("70b-rloo", {"lora_rank": 0}, "2xA6000", 16, {"quantize", "host_memory"}),
    ],
)
def test_a_refusal_names_what_would_fit(name, changes, hardware, host, expected):
    job, hardware = replace(example_job(name), **changes), named_hardware(hardware, host * GIB)
    plan = make_plan(job, hardware, {})
    assert not plan.fits
    assert {key for suggestion in plan.suggestions for key in suggestion.options} >= expected
    assert_each_fits_and_is_the_least_that_does(job, hardware, plan)


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(sorted(EXAMPLES)),
    ranks=st.sampled_from([1, 2, 3]),
    card=st.integers(4, 30),
    host=st.integers(6, 100),
)
def test_every_suggestion_fits(name, ranks, card, host):
    job, hardware = example_job(name), named_hardware(f"{ranks}x{card}GB", host * GIB)
    plan = make_plan(job, hardware, {})
    assume(plan.suggestions)
    assert_each_fits_and_is_the_least_that_does(job, hardware, plan)


@pytest.mark.slow
def test_a_memory_limit_that_is_the_cause_is_named():
    options = {"model": ROOT / "benchmarks/models/llama-3.2-1b", "hardware": "1xH100"}
    assert "Leave out --memory-limit" in snugfit.plan("sft", **options, memory_limit="1GiB").refusal
    assert snugfit.plan("sft", **options).fits


@pytest.mark.slow
def test_a_refusal_says_when_nothing_would_help():
    plan = make_plan(example_job("70b-rloo"), named_hardware("1x1GB", 128 * GIB), {})
    assert not plan.suggestions
    assert plan.refusal.endswith("found no change that would make it fit.")
