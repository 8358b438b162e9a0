from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.errors import InputError
from snugfit.planner import local
from snugfit.planner.hardware import CARDS, named_hardware
from snugfit.planner.memory import FRAGMENTATION
from snugfit.planner.search import search
from snugfit.planner.sizes import Sizes
from snugfit.planner.units import GIB, MIB

from support.examples import EXAMPLES, ROOT, example_job


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda p: p.stem
)
def test_every_example_config_plans_to_fit(path):
    for hardware, changes in EXAMPLES[path.stem]:
        plan = search(replace(example_job(path.stem), **changes), named_hardware(hardware), {})
        assert plan.fits
        assert plan.choices.precision == ("fp16" if "RTX8000" in hardware else "bf16")
        assert plan.choices.tuned == ("RTX8000" not in hardware)


def test_the_weights_of_a_plan_are_the_published_count():
    plan = search(example_job("70b-rloo"), named_hardware("1x200GB"), {"streamed": ()})
    assert plan.phases["optimizer"]["weights"] == 2 * 70_553_706_496


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(sorted(EXAMPLES)),
    ranks=st.sampled_from([1, 2, 3]),
    sizes=st.tuples(st.integers(4, 60), st.integers(8, 200)),
    more=st.tuples(st.integers(0, 9), st.integers(0, 40)),
)
def test_more_memory_never_turns_a_fit_into_a_refusal(name, ranks, sizes, more):
    smaller, larger = (
        search(example_job(name), named_hardware(f"{ranks}x{card}GB", host * GIB), {})
        for card, host in (sizes, (sizes[0] + more[0], sizes[1] + more[1]))
    )
    assert larger.fits or not smaller.fits


def test_r14_with_room_to_spare_generation_never_reads_the_shards():
    roomy, tight = (
        search(example_job("70b-rloo"), named_hardware(f"8xH100-{n}GB"), {}) for n in (400, 80)
    )
    assert (roomy.choices.generate, tight.choices.generate) == ("replica", "shards")


@pytest.mark.parametrize(
    ("response", "gib", "split"), [(512, 80, False), (30_000, 4000, False), (30_000, 80, True)]
)
def test_a_group_is_split_only_to_fit_and_then_the_policy_scores_first(response, gib, split):
    job = replace(example_job("70b-rloo"), response_tokens=response)
    plan = search(job, named_hardware(f"8xH100-{gib}GB"), {})
    assert plan.fits
    assert (plan.choices.pack_tokens < job.responses * response) == split
    scored = [role.name for role, _ in Sizes(job, plan.hardware, plan.choices).scored]
    assert scored == ["policy"] * split + ["reference"]


def test_a_quantised_update_is_allowed_the_gaps_of_two_unpacked_matrices():
    job = replace(example_job("70b-rloo"), quantize="nf4")
    phases = search(job, named_hardware("1xH100"), {}).phases
    gaps = 2 * 28_672 * 8_192 * 2
    passing = sum(phases["update"][part] for part in ("activations", "head", "gradients"))
    assert phases["update"]["fragmentation"] >= gaps + FRAGMENTATION * passing
    assert phases["score"]["fragmentation"] < gaps


def test_recomputing_more_than_planned_is_never_faster():
    job = replace(example_job("70b-rloo"), quantize="nf4")
    pins = {"host_optimizer": (), "parked": (), "streamed": (), "pack_tokens": 2563}
    for spare in range(0, 800, 100):  # over one block's activations
        hardware = replace(named_hardware("1xH100"), capacity=78 * GIB + spare * MIB)
        plan = search(job, hardware, pins)
        more = search(job, hardware, pins | {"recompute_blocks": plan.choices.recompute_blocks + 1})
        assert plan.step_seconds <= more.step_seconds


def test_an_adapter_is_not_trained_in_packs_too_small_to_keep_the_gpu_busy():
    sizes = {"batch_size": 32, "prompt_tokens": 512, "response_tokens": 1024}
    job = replace(example_job("8b-long-context"), quantize=None, **sizes)
    choices = search(job, named_hardware("1xH100-24GB"), {}).choices
    assert choices.pack_tokens >= 4096 and choices.recompute_blocks


def test_less_memory_is_met_with_recomputation_and_a_smaller_cache():
    job = replace(example_job("7b-ppo"), lora_rank=16)
    roomy, tight = (search(job, named_hardware(f"1xH100-{size}GB"), {}) for size in (200, 24))
    assert roomy.fits and tight.fits
    assert tight.choices.cache_tokens < roomy.choices.cache_tokens
    assert roomy.choices.recompute_blocks == 0
    assert tight.choices.recompute_blocks or tight.choices.pack_tokens < roomy.choices.pack_tokens
    assert tight.step_seconds > roomy.step_seconds


@pytest.mark.parametrize(
    ("name", "ranks", "card", "gib"),
    [
        ("8xH100-80GB", 8, "H100", 79.1),
        ("h100-94gb", 1, "H100", 93.0),
        ("2x24GB", 2, "GPU", 23.7),
        ("L40S", 1, "L40S", 47.5),
    ],
)
def test_hardware_names(name, ranks, card, gib):
    hardware = named_hardware(name)
    assert (hardware.ranks, hardware.card.name) == (ranks, card)
    assert hardware.capacity / GIB == pytest.approx(gib)


def test_a_card_without_memory_is_refused():
    with pytest.raises(InputError, match="1xH100-0GB has no memory"):
        named_hardware("1xH100-0GB")


def test_every_known_card_can_be_named_with_any_size():
    assert [named_hardware(f"3x{card}-10GB").card.name for card in CARDS] == list(CARDS)


@pytest.mark.parametrize("limit", ["container", "slurm"])
def test_r4_a_job_limit_below_the_machines_memory_is_named(limit, tmp_path, monkeypatch):
    if limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    else:
        (tmp_path / "own").write_text("0::/job/step\n")
        (tmp_path / "job/step").mkdir(parents=True)
        (tmp_path / "job/step/memory.max").write_text("max\n")
        (tmp_path / "job/memory.max").write_text(f"{4 * GIB}\n")
        monkeypatch.setattr(local, "CGROUPS", tmp_path)
        monkeypatch.setattr(local, "OWN_CGROUPS", tmp_path / "own")
    assert local.free_host_memory(0) == 4 * GIB

    options = {"model": ROOT / "benchmarks/models/llama-3.2-1b", "pin": "host_optimizer=policy"}
    plan = snugfit.plan("sft", **options)
    assert not plan.fits
    assert plan.host_bytes > 10e9
    assert "the limit is 4.0 GiB" in plan.refusal


def test_a_pin_of_more_blocks_than_there_are_recomputes_all():
    job, hardware = example_job("gemma-8k"), named_hardware("1xL4", 64 * GIB)
    assert search(job, hardware, {"recompute_blocks": 999}).choices.recompute_blocks == 26
