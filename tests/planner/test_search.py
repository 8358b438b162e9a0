from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.errors import InputError
from snugfit.kernels import KernelPlan
from snugfit.planner import local
from snugfit.planner.advice import make_plan
from snugfit.planner.hardware import CARDS, named_hardware
from snugfit.planner.memory import FRAGMENTATION
from snugfit.planner.pins import read_pins
from snugfit.planner.search import search
from snugfit.planner.sizes import Sizes
from snugfit.planner.units import GIB, MIB

from support.examples import EXAMPLES, ROOT, example_job


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda p: p.stem
)
def test_every_example_config_plans_to_fit(path):
    for hardware, changes in EXAMPLES[path.stem]:
        plan = search(replace(example_job(path.stem), **changes), named_hardware(hardware), {})
        assert plan.fits
        assert plan.choices.precision == ("fp16" if "no-bf16" in path.stem else "bf16")
        assert plan.choices.tuned == ("RTX8000" not in hardware)


def test_a_trained_head_keeps_its_logits_where_that_is_faster():
    job = example_job("7b-ppo-small-critic")

    def choices(hardware, job=job, **pins):
        return search(job, named_hardware(hardware), pins).choices

    roomy = choices("1x400GB")
    assert roomy.head_tokens == roomy.pack_tokens > 2048
    assert choices("1x400GB", head_tokens=2048) == replace(roomy, head_tokens=2048)
    assert choices("1x24GB").head_tokens <= 2048
    assert choices("1x400GB", example_job("gemma-8k")).head_tokens == 2048  # its head is frozen


def test_a_small_model_gives_up_some_of_its_activations_to_keep_its_logits():
    options = {"model": ROOT / "benchmarks/models/llama-3.2-1b", "hardware": "1xRTX4090"}
    options |= {"batch_size": 64, "max_prompt_tokens": 128, "max_response_tokens": 1024}
    plan = snugfit.plan("sft", **options)
    chunked = snugfit.plan("sft", **options, pin="head_tokens=2048")
    assert plan.fits and plan.choices.head_tokens >= plan.choices.pack_tokens
    assert plan.step_seconds < chunked.step_seconds


def test_the_weights_of_a_plan_are_the_published_count():
    plan = search(example_job("70b-rloo"), named_hardware("1x200GB"), {"streamed": ()})
    assert plan.phases["optimizer"]["weights"] == 2 * 70_553_706_496


@pytest.mark.slow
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


def test_with_room_to_spare_generation_never_reads_the_shards():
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
        ("L40S", 1, "L40S", 44.3),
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
def test_a_job_limit_below_the_machines_memory_is_named(limit, tmp_path, monkeypatch):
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


@pytest.mark.parametrize(
    ("name", "hardware", "changes", "most"),
    [
        ("70b-rloo", "2xH100-80GB", {}, 400),
        ("7b-ppo", "1xH100-80GB", {"optimizer": "adamw8bit"}, 228),
        ("7b-ppo", "1x48GB", {"optimizer": "adamw8bit"}, 2000),
        ("gemma-8k", "1x4GB", {}, 20),
        ("7b-ppo-small-critic", "1x24GB", {}, 20),
        ("7b-dpo-no-bf16", "1x16GB", {"precision": "fp16"}, 10),
    ],
)
def test_the_smallest_machines_get_plans_of_a_useful_pace(name, hardware, changes, most):
    plan = search(replace(example_job(name), **changes), named_hardware(hardware), {})
    assert plan.fits and plan.step_seconds <= most


def full_sft(**changes):
    sizes = {"batch_size": 32, "prompt_tokens": 512, "response_tokens": 1024}
    return replace(example_job("8b-long-context"), quantize=None, lora_rank=0, **sizes | changes)


LLAMA_8B = 8_030_261_248


def test_state_is_shared_out_so_that_the_card_is_full_and_no_byte_is_held_twice():
    plan = search(full_sft(), named_hardware("1xH100"), {})
    assert plan.peak_bytes > 0.98 * plan.capacity_bytes
    step = plan.phases["optimizer"]
    assert step["weights"] == 2 * LLAMA_8B and "weights" not in plan.host_parts
    state = step.get("masters", 0) + step.get("optimizer", 0) + plan.host_parts["optimizer"]
    assert state == pytest.approx((2 + 8) * LLAMA_8B, rel=0.003)
    assert plan.host_parts["optimizer"] < 0.99 * state


def test_a_small_host_keeps_on_the_card_what_would_be_faster_off_it():
    roomy, small = (search(full_sft(), named_hardware("1xH100", n * GIB), {}) for n in (128, 52))
    assert roomy.host_bytes > 52 * GIB and small.fits
    assert small.step_seconds > roomy.step_seconds


def test_a_slower_link_lengthens_the_step_by_the_bytes_that_cross_it():
    hardware, pins = named_hardware("1xH100"), {"host_optimizer": ("policy",)}
    slow = replace(hardware, card=replace(hardware.card, host_rate=10, duplex=0.5))
    plan = search(full_sft(), slow, pins)
    assert not {"masters", "optimizer", "gradients"} & plan.phases["optimizer"].keys()
    # Ten bytes a weight go both ways, and four of gradient only up.
    by_hand = LLAMA_8B * (10 / 5e9 + 4 / 10e9)
    assert plan.phase_seconds["optimizer"] == pytest.approx(by_hand, rel=0.01)


def test_with_several_updates_state_leaves_only_for_generation():
    job = replace(example_job("7b-ppo"), optimizer="adamw8bit", updates=48, update_epochs=1)
    plan = search(replace(job, response_tokens=2048), named_hardware("1xH200"), {})
    assert plan.choices.park_optimizer
    assert "masters" in plan.phases["update"] and "masters" not in plan.phases["generate"]


def test_blocks_that_are_streamed_for_training_stay_for_generation():
    choices = search(example_job("70b-rloo"), named_hardware("2xH100"), {}).choices
    assert (choices.shards, choices.streamed) == (2, ("policy",))
    assert choices.generate_streamed_blocks == 0 < choices.streamed_blocks < 80 and choices.graphs


def test_a_pin_that_names_a_streamed_model_streams_all_of_it():
    pins = read_pins(["streamed=policy"])
    choices = search(example_job("70b-rloo"), named_hardware("1xH200", 256 * GIB), pins).choices
    assert (choices.streamed_blocks, choices.generate_streamed_blocks) == (80, 80)


def test_a_family_that_overflows_fp16_gets_fp32_on_a_card_without_bf16():
    plan = search(example_job("gemma-8k"), named_hardware("1xV100"), {})
    assert plan.fits and plan.choices.precision == "fp32"


def test_without_a_compiler_the_portable_path_runs_and_the_plan_says_why():
    job = example_job("gemma-8k")
    hardware = replace(named_hardware("1xL4"), untunable="there is no gcc")
    plan = make_plan(job, hardware, {})
    assert (plan.choices.attention, plan.choices.compile) == ("portable", False)
    assert "there is no gcc" in plan.notes[0]
    with pytest.raises(InputError, match="there is no gcc"):
        make_plan(job, hardware, {"attention": "tuned"})


def test_a_host_too_small_for_every_block_still_leaves_room_for_many_completions():
    plan = search(example_job("70b-rloo"), named_hardware("2xA100-40GB"), {})
    assert plan.fits and 0 < plan.choices.generate_streamed_blocks < 80
    assert plan.choices.decode_rows > 100


def test_a_pin_that_places_the_reference_keeps_it_loaded():
    job, hardware = example_job("7b-dpo-no-bf16"), named_hardware("1xH100")
    choices = search(job, hardware, read_pins(["streamed=reference"])).choices
    assert (choices.reference, choices.streamed_blocks) == ("live", 32)
    for pin, cause in (("parked=policy", "no other model"), ("streamed_blocks=8", "no model is")):
        with pytest.raises(InputError, match=cause):
            search(job, hardware, read_pins([pin]))


def test_generating_from_the_shards_of_a_replicated_model_is_refused():
    pins = read_pins(["shards=1", "generate=shards"])
    with pytest.raises(InputError, match="no shards to generate from"):
        search(example_job("70b-rloo"), named_hardware("8xH100"), pins)


@pytest.mark.parametrize(
    ("changes", "pins", "expected"),
    [
        ({"lora_rank": 32}, {}, (True, True, ("policy", None), True, False, 0)),
        ({"lora_rank": 64}, {}, (True, True, (), True, False, 0)),
        ({"lora_rank": 128}, {}, (True, True, (), False, False, 0)),
        ({"lora_rank": 16, "quantize": "nf4"}, {}, (True, True, (), True, False, 256)),
        ({"lora_rank": 16}, {"compile": False}, (True, False, (), False, False, 0)),
    ],
)
def test_a_plan_names_its_kernels(changes, pins, expected):
    plan = search(replace(example_job("70b-rloo"), **changes), named_hardware("1x400GB"), pins)
    assert plan.kernels["policy"] == KernelPlan(*expected)
