"""No rank needs room for a whole model: not to load it, and not to generate with it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from snugfit.chat.examples import Example
from snugfit.distributed.sharding import local
from snugfit.errors import DoesNotFitError
from snugfit.job.spec import resolve_job
from snugfit.reporting.observer import Observer
from snugfit.rollout.sampling import SamplingParams
from snugfit.training.models import load_models
from snugfit.training.planning import plan_run

from support.footprint import MIB, footprint, needs_glibc, write_wide_model
from support.groups import Group
from support.jobs import job_options
from support.runs import attempt, config_of, trainer_on
from support.tiny import stock_greedy, stock_model

pytestmark = needs_glibc


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model's folder, and the 384 MiB of its weights."""
    folder = tmp_path_factory.mktemp("wide")
    yield str(folder), write_wide_model(folder, 24)
    shutil.rmtree(folder)


def load(ranks, options, tiny_model):
    trainer_on(ranks, "sft", options | {"model": tiny_model})  # each process's own overhead
    spec = resolve_job(config_of("sft", options))
    plan = plan_run(spec, ranks, None)
    with footprint() as used:
        models = load_models(spec, plan, ranks)
    tensors = models["policy"].trunk.backbone.base_tensors().values()
    return used, sum(local(tensor).nbytes for tensor in tensors), plan.phases["load"]


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "share"), [(None, 1), ("nf4", 0.15)])
def test_two_ranks_each_load_half(quantize, share, wide, tiny, tmp_path):
    model, size = wide
    options = job_options("sft", model, tmp_path, lora_rank=4, quantize=quantize, pin=["shards=2"])
    with Group(2) as group:
        for used, held, planned in group.run(load, options, tiny()):
            assert used.growth < 0.7 * size
            assert held == pytest.approx(share * size / 2, rel=0.1)
            assert held == pytest.approx(planned["weights"], rel=0.01)
            assert used.peak <= sum(planned.values())


@pytest.mark.slow
def test_host_memory_does_not_grow_with_the_ranks(tiny, tmp_path):
    size = write_wide_model(tmp_path / "model", 60)
    assert size > 10**9
    try:
        for count in (1, 2, 4):
            pins = [f"shards={count}"]
            options = job_options("sft", str(tmp_path / "model"), tmp_path, lora_rank=1, pin=pins)
            with Group(count) as group:
                peaks = [used.growth for used, _, _ in group.run(load, options, tiny())]
            assert 0.95 * size < sum(peaks) < 1.15 * size
    finally:
        shutil.rmtree(tmp_path / "model")


def capped(ranks, options, room):
    """A CPU's limit covers the interpreter too, so `room` is what it leaves for tensors."""
    plan = plan_run(resolve_job(config_of("rloo", options)), ranks, None)
    return options | {"memory_limit": f"{(plan.phases['load']['runtime'] + room) // MIB}MiB"}


def generate_under_a_cap(ranks, options, tiny_model, room):
    trainer_on(ranks, "rloo", options | {"model": tiny_model, "pin": ["shards=2"]}).step(1)
    options = capped(ranks, options, room)
    with footprint() as used:
        trainer = trainer_on(ranks, "rloo", options)
        prompts, rng = [Example([5, 6, 7], ())], np.random.default_rng(0)
        batch = trainer.sampler.sample(prompts, 1, SamplingParams(top_k=1), rng)
    return trainer.plan.choices, used, list(batch.responses[0].ids)


@pytest.mark.slow
def test_ranks_with_less_room_than_one_copy_generate_from_the_shards(wide, tiny, tmp_path):
    model, size = wide
    changes = {"lora_rank": 1, "batch_size": 1, "max_response_tokens": 4}
    options = job_options("rloo", model, tmp_path, **changes)
    expected = stock_greedy(stock_model(model), [5, 6, 7], 4)
    with Group(2) as group:
        results = group.run(generate_under_a_cap, options, tiny(), int(0.9 * size))
    for choices, used, tokens in results:
        assert choices == replace(choices, shards=2, generate="shards")
        assert used.growth < 0.9 * size
        assert tokens == expected


def test_a_replica_that_cannot_fit_is_refused_before_loading(wide, tmp_path):
    class Watching(Observer):
        def doing(self, activity, share=None):
            assert activity != "Loading the weights"

    def run(ranks, options):
        return attempt(ranks, "rloo", capped(ranks, options, int(0.9 * size)), None, Watching)

    model, size = wide
    pins = ["shards=2", "generate=replica"]
    with Group(2) as group:
        errors = group.run(run, job_options("rloo", model, tmp_path, lora_rank=1, pin=pins))
    assert [type(error) for error in errors] == [DoesNotFitError] * 2
