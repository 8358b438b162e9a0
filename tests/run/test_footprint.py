"""Saving, resuming and exporting take little memory beyond what the run holds anyway."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from snugfit.distributed.sharding import local
from snugfit.export.results import export_run
from snugfit.job.spec import resolve_job
from snugfit.run_dir.checkpoints import CheckpointManager
from snugfit.run_dir.tensor_store import load_tensors
from snugfit.training.planning import plan_run

from support.footprint import MIB, footprint, needs_glibc, unmap_large_blocks, write_wide_model
from support.groups import Group
from support.jobs import job_options
from support.runs import attempt, config_of, trainer_on

pytestmark = needs_glibc


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep these hundreds of megabytes


def warm_up(ranks, options, tiny_model):
    """What the first save imports and caches is not the cost of a save."""
    unmap_large_blocks()
    small = options | {"model": tiny_model, "output": options["output"] + "-small", "steps": 1}
    assert attempt(ranks, "sft", small) is None
    return small["output"]


def save_five_times_and_merge(ranks, options, tiny_model):
    export_run(warm_up(ranks, options, tiny_model), options["output"] + "-warm", merge=True)
    cap = int(plan_run(resolve_job(config_of("sft", options)), ranks, None).peak_bytes / 0.9)
    stock, saves = CheckpointManager.save, []

    def measured(*args):
        with footprint() as used:
            stock(*args)
        saves.append(used)

    with patch.object(CheckpointManager, "save", measured):
        assert attempt(ranks, "sft", options | {"memory_limit": f"{cap // MIB}MiB"}) is None
    with footprint() as merging:
        export_run(options["output"], options["output"] + "-merged", merge=True)
    return cap, saves, merging


@pytest.mark.slow
def test_five_saves_and_a_merge_under_a_nearly_full_cap(tiny, folder):
    """Each checkpoint holds 70 MiB, and the merged model 128 MiB."""
    size = write_wide_model(folder / "base", 8)
    changes = {"lora_rank": 64, "steps": 5, "save_every": 1, "batch_size": 1}
    options = job_options("sft", str(folder / "base"), folder, **changes)
    with Group(1) as alone:
        ((cap, saves, merging),) = alone.run(save_five_times_and_merge, options, tiny())
    assert len(saves) == 5
    for used in saves:
        assert used.growth < 16 * MIB
    for used in (*saves, merging):
        assert used.peak < cap
        assert used.kept < 4 * MIB
    assert merging.growth < size / 3
    assert (folder / "run-merged/model.safetensors").stat().st_size > size


def save_and_load(ranks, options, tiny_model):
    warm_up(ranks, options, tiny_model)
    trainer = trainer_on(ranks, "sft", options)
    store = CheckpointManager(Path(options["output"]), ranks)
    with footprint() as saving:
        store.save(1, trainer.state_tensors(), trainer.state_dict())
    with footprint() as loading:
        load_tensors(trainer.state_tensors(), store.newest().folder, ranks)
    held = sum(local(entry.blank).nbytes for entry in trainer.state_tensors().values())
    return trainer.plan.host_bytes, held, saving, loading


@pytest.mark.slow
def test_two_ranks_save_an_offloaded_optimizer_without_gathering_it(tiny, folder):
    state = 3 * write_wide_model(folder / "base", 8)  # masters and two moments
    pins = ["shards=2", "host_optimizer=policy"]
    options = job_options("sft", str(folder / "base"), folder, precision="bf16", pin=pins)
    with Group(2) as group:
        results = group.run(save_and_load, options, tiny())
    assert sum(max(saving.peak, loading.peak) for *_, saving, loading in results) < results[0][0]
    for _, held, saving, loading in results:
        assert held == pytest.approx(state / 2, rel=0.01)
        assert max(saving.growth, loading.growth) < state / 10
