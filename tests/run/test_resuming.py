"""The same command again carries on, as if nothing had happened."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from torch.distributed.tensor import DTensor

from snugfit.distributed.sharding import local
from snugfit.errors import InputError, RewardError
from snugfit.run_dir.checkpoints import CheckpointManager
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.tensor_store import load_tensors
from snugfit.training import run as run_module
from snugfit.training.trainer import Trainer

from support.groups import Group, on_ranks
from support.jobs import OFFLINE, ONLINE, job_options
from support.rewards import low_words
from support.runs import (
    assert_same_run,
    attempt,
    checkpoints,
    contents,
    exported,
    failing_at,
    interrupted,
    metrics,
    run_on,
    saved_steps,
    saved_tensors,
    trainer_on,
)
from support.tiny import random_rows, write_rows

_WHAT_SETS_IT_APART = {
    "sft": {"precision": "fp16"},
    "reward": {"lora_rank": 4, "precision": "bf16"},
    "dpo": {"optimizer": "rmsprop"},
    "kto": {"optimizer": "adamw8bit"},
    "rloo": {"precision": "bf16"},
    "grpo": {"lora_rank": 4, "quantize": "nf4", "samples_per_prompt": 2},
    "ppo": {"kl_target": 0.01, "kl_horizon": 10, "ema_decay": 0.9, "mini_batches": 2},
    "online-dpo": {},
}


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", OFFLINE + ONLINE)
def test_three_steps_and_three_more_equal_six(method, size, tiny, tmp_path):
    """Step 4 is logged before the interruption, and so runs twice. An epoch ends after step 3."""
    changes = {"steps": 6, "save_every": 3, "lr_schedule": "cosine", "warmup_steps": 2}
    changes |= _WHAT_SETS_IT_APART[method] | {"pin": [f"shards={size}"]}
    if method in ONLINE:
        changes["max_response_tokens"] = 4
    whole = run_on(size, method, job_options(method, tiny(), tmp_path / "whole", **changes))
    options = job_options(method, tiny(), tmp_path / "parts", **changes)
    parts = interrupted(size, method, options, 5)
    assert (saved_steps(parts), len(metrics(parts))) == ([3], 4)

    assert_same_run(run_on(size, method, options, failing_at(3)), whole)
    if method == "ppo":
        assert len({line["beta"] for line in metrics(parts)}) == 6
        kinds = {key.rpartition("/")[0] for key in saved_tensors(parts)}
        assert {"critic/master", "critic/exp_avg_sq", "policy/average"} <= kinds
        averages = [exported(run / "model-ema") for run in (parts, whole)]
        torch.testing.assert_close(*averages, rtol=0, atol=0)


def test_without_its_optimizer_state_a_checkpoint_is_refused(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, steps=4, save_every=2)
    (checkpoint,) = checkpoints(interrupted(1, "sft", options, 3))
    (file,) = checkpoint.glob("*.distcp")
    file.unlink()
    with pytest.raises(InputError, match=f"{file.name} is missing"):
        run_on(1, "sft", options)
    assert len(metrics(options["output"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_saved_on_two_ranks_and_resumed_on_one_and_on_four(optimizer, tiny, tmp_path):
    model = tiny(hidden_size=64, intermediate_size=256)
    changes = {"steps": 4, "save_every": 2, "optimizer": optimizer, "pin": ["shards=2"]}
    whole = metrics(run_on(2, "sft", job_options("sft", model, tmp_path / "whole", **changes)))
    options = job_options("sft", model, tmp_path / "two", **changes)
    saved = interrupted(2, "sft", options, 3)
    for size, shards in ((1, 1), (4, 4), (4, 2)):
        copy = shutil.copytree(saved, tmp_path / f"{size}-{shards}")
        elsewhere = {"output": str(copy), "pin": [f"shards={shards}"], "memory_limit": "3GiB"}
        lines = metrics(run_on(size, "sft", options | elsewhere, failing_at(1)))
        for name in ("loss", "tokens"):
            assert [line[name] for line in lines] == pytest.approx(
                [line[name] for line in whole], abs=1e-5
            )
        plan = json.loads((copy / "plan.json").read_text())
        assert plan["hardware"].startswith(f"{size}x")
        assert plan["capacity_bytes"] <= 3 << 30


def drift(ranks, method, options, role):
    """How far weights of 1 move in 1,000 steps of a constant gradient, resumed halfway."""

    def five_hundred_steps(optimizer):
        weights = optimizer.parameters.values()
        for _ in range(500):
            optimizer.backward(
                sum((w.to_local() if isinstance(w, DTensor) else w).sum() for w in weights)
            )
            optimizer.step(0.0)

    first = trainer_on(ranks, method, options)
    optimizer = first.optimizers[role]
    for name, weight in optimizer.parameters.items():
        optimizer.state.write("master", name, torch.ones(local(weight).shape))
    five_hundred_steps(optimizer)
    store = CheckpointManager(Path(options["output"]), ranks)
    store.save(500, first.state_tensors(), first.state_dict())

    second, saved = trainer_on(ranks, method, options), store.newest()
    load_tensors(second.state_tensors(), saved.folder, ranks)
    second.load_state_dict(saved.state)
    optimizer = second.optimizers[role]
    five_hundred_steps(optimizer)
    dtypes = {local(weight).dtype for weight in optimizer.parameters.values()}
    assert dtypes == {{"bf16": torch.bfloat16, "fp16": torch.float16}[options["precision"]]}
    masters = [optimizer.state.read("master", name).flatten() for name in optimizer.parameters]
    return float(1 - torch.cat(masters).double().mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "role", "changes"),
    [
        (1, "policy", {}),
        (1, "policy", {"pin": ["host_optimizer=policy"]}),
        (1, "policy", {"optimizer": "adamw8bit"}),
        (1, "policy", {"lora_rank": 2}),
        (1, "policy", {"precision": "fp16"}),
        (1, "critic", {"pin": ["parked=critic"]}),
        (2, "policy", {"pin": ["shards=2"]}),
        (2, "policy", {"pin": ["shards=2", "host_optimizer=policy"]}),
    ],
    ids=str,
)
def test_sixteen_bits_keep_small_updates_across_a_resume(size, role, changes, tiny, tmp_path):
    method, model = "sft" if role == "policy" else "ppo", tiny(num_hidden_layers=1)
    options = job_options(method, model, tmp_path, lr=1e-6, **{"precision": "bf16"} | changes)
    assert on_ranks(size, drift, method, options, role) == [pytest.approx(1e-3, rel=0.05)] * size


def test_a_checkpoint_holds_no_frozen_weight(tiny, tmp_path):
    run = run_on(1, "dpo", job_options("dpo", tiny(), tmp_path, lora_rank=2))
    assert {".lora_" in key for key in saved_tensors(run)} == {True}


def test_by_default_a_run_saves_every_thirty_minutes(tiny, tmp_path):
    """Each step takes eleven minutes, so a third since the last save would end too late."""
    clock, stock = [0.0], Trainer.step

    def slow(trainer, number):
        clock[0] += 11 * 60
        figures, samples = stock(trainer, number)
        return figures | {"step_seconds": 11 * 60}, samples

    with patch.object(Trainer, "step", slow), patch.object(run_module, "time") as time:
        time.monotonic = lambda: clock[0]
        run = interrupted(1, "sft", job_options("sft", tiny(), tmp_path, steps=9), 6)
    assert saved_steps(run) == [2, 4]


@pytest.mark.parametrize("size", [1, 2])
def test_changed_options_or_data_are_refused_and_nothing_is_touched(size, tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, steps=4, save_every=2)
    before = contents(interrupted(size, "sft", options, 4))
    with pytest.raises(InputError, match=r"batch_size: 4 then, 2 now; lr: 0.001 then, 0.01 now"):
        run_on(size, "sft", options | {"lr": 0.01, "batch_size": 2})
    with pytest.raises(InputError, match="at step 2, past the 1 asked for"):
        run_on(size, "sft", options | {"steps": 1})
    write_rows(Path(options["data"]), random_rows(11)["responses"])
    with pytest.raises(InputError, match="12 rows then, 11 now"):
        run_on(size, "sft", options)
    assert contents(options["output"]) == before


def test_an_option_that_is_newer_than_the_run_counts_as_its_default(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, steps=3, save_every=1)
    config = interrupted(1, "sft", options, 2) / "config.yaml"
    stored = yaml.safe_load(config.read_text())
    del stored["weight_decay"]
    config.write_text(yaml.safe_dump(stored))
    with pytest.raises(InputError, match=r"weight_decay: 0.0 then, 0.1 now"):
        run_on(1, "sft", options | {"weight_decay": 0.1})
    assert len(metrics(run_on(1, "sft", options, failing_at(1)))) == 3


def test_the_same_files_may_be_named_from_another_directory(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny(), tmp_path / "base")
    options = job_options("sft", "base", tmp_path, steps=3, save_every=1)
    monkeypatch.chdir(tmp_path)
    run = interrupted(1, "sft", options, 2)
    monkeypatch.chdir(run)
    assert len(metrics(run_on(1, "sft", options | {"model": "../base"}, failing_at(1)))) == 3


def test_a_finished_run_is_left_alone(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, save_every=0)
    before = contents(run_on(1, "sft", options))
    run_on(1, "sft", options)
    run_on(1, "sft", options | {"steps": 1})
    with pytest.raises(InputError, match="kept no checkpoint"):
        run_on(1, "sft", options | {"steps": 3})
    with pytest.raises(InputError, match="seed: 0 then, 1 now"):
        run_on(1, "sft", options | {"seed": 1})
    write_rows(Path(options["data"]), random_rows(seed=1)["responses"])
    with pytest.raises(InputError, match="The data is not what"):
        run_on(1, "sft", options)
    assert contents(options["output"]) == before


def test_more_steps_extend_a_run_and_never_leave_a_stale_model(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path / "extended", save_every=1)
    first = exported(run_on(1, "sft", options) / "model")
    run = interrupted(1, "sft", options | {"steps": 5}, 4)
    assert not (run / "model").exists()
    torch.testing.assert_close(exported(run / "model-previous"), first, rtol=0, atol=0)

    run_on(1, "sft", options | {"steps": 5}, failing_at(3))
    assert_same_run(run, run_on(1, "sft", job_options("sft", tiny(), tmp_path, steps=5)))
    assert not (run / "model-previous").exists()


def test_two_live_runs_cannot_share_a_folder(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path)
    with Group(2) as other:
        with RunFolder(options["output"]).locked():
            errors = other.run(attempt, "sft", options)
        assert [str(e) for e in errors] == [f"Another run is using {options['output']}."] * 2
        assert other.run(attempt, "sft", options) == [None, None]


def test_machines_that_do_not_share_the_folder_are_refused(tiny, tmp_path):
    def as_two_machines(ranks, options):
        own_disk = {"output": str(tmp_path / f"disk-{ranks.rank}")}
        with patch("snugfit.run_dir.folder._SECONDS_TO_APPEAR", 0):
            return attempt(replace(ranks, per_machine=1), "sft", options | own_disk)

    for error in on_ranks(2, as_two_machines, job_options("sft", tiny(), tmp_path)):
        assert "Rank 1 does not see the folder" in str(error)


def test_a_folder_with_someone_elses_model_is_refused(tiny, tmp_path):
    before = contents(shutil.copytree(tiny(), tmp_path / "run/model"))
    with pytest.raises(InputError, match="holds a model that no snugfit run wrote"):
        run_on(1, "sft", job_options("sft", tiny(), tmp_path))
    assert contents(tmp_path / "run/model") == before


def test_a_reward_that_fails_in_evaluation_costs_neither_the_update_nor_its_line(tiny, tmp_path):
    broken = True

    def reward(completion_ids, split, trainer_state, **_):
        fails = broken and "eval" in split and trainer_state.global_step > 0
        return [] if fails else low_words(completion_ids)

    files = {
        name: write_rows(tmp_path / f"{split}.jsonl", [row | {"split": split} for row in rows])
        for name, split, rows in (
            ("data", "train", random_rows()["prompts"]),
            ("eval_data", "eval", random_rows(4, seed=1)["prompts"]),
        )
    }
    options = job_options("rloo", tiny(), tmp_path, reward=reward, steps=3, eval_every=2, **files)
    with pytest.raises(RewardError, match="the same command carries on"):
        run_on(1, "rloo", options)
    assert saved_steps(options["output"]) == [2]

    broken = False
    whole = run_on(1, "rloo", options | {"output": str(tmp_path / "whole")})
    assert_same_run(run_on(1, "rloo", options, failing_at(2)), whole)
    assert ["eval_reward" in line for line in metrics(whole)] == [False, True, True]


def test_a_method_state_that_cannot_be_saved_is_reported_at_once(tiny, tmp_path):
    trainer = on_ranks(1, trainer_on, "sft", job_options("sft", tiny(), tmp_path))[0]
    trainer.method.state["baseline"] = torch.zeros(())
    with pytest.raises(InputError, match="state of sft cannot be saved"):
        trainer.commit()
