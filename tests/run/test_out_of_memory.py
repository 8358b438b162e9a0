"""Running out of memory in spite of the plan, on one rank. The errors are injected."""

import gc
import json
import signal
import weakref
from unittest.mock import patch

import pytest
import torch

import snugfit
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.errors import DoesNotFitError, StoppedError
from snugfit.training.trainer import Trainer

from support.groups import Group
from support.jobs import job_options, relative_error, train
from support.runs import exported, metrics, read_lines, saved_steps

_TORCH = torch.OutOfMemoryError("CUDA out of memory.")


def failing(owner, name, calls, error=_TORCH, before=lambda: None):
    """These calls of a method do their work, and then fail."""
    stock, made = getattr(owner, name), []

    def fail(*args):
        result = stock(*args)
        made.append(None)
        if len(made) in calls:
            before()
            raise type(error)(*error.args)
        return result

    return patch.object(owner, name, fail)


def planned_tensors(result):
    update = json.loads((result.output / "plan.json").read_text())["phases"]["update"]
    return sum(update.values()) - update["runtime"] - update["batch"]


def assert_same_training(result, expected):
    """A tighter plan may round differently."""
    for ours, theirs in zip(metrics(result.output), metrics(expected.output), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    samples = [read_lines(each.output / "samples.jsonl") for each in (result, expected)]
    assert [s["completion_ids"] for s in samples[0]] == [s["completion_ids"] for s in samples[1]]
    assert relative_error(exported(result.model), exported(expected.model)) < 1e-6


@pytest.mark.parametrize(
    "error",
    [_TORCH, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")],
    ids=["torch", "cublas"],
)
def test_a_half_done_step_is_redone_with_a_tighter_plan(error, tiny, tmp_path, caplog):
    changes = {"steps": 4, "optimizer": "sgd", "lr": 0.1}
    expected = train("rloo", tiny(), tmp_path / "calm", **changes)
    with failing(Optimizer, "backward", {3}, error):
        result = train("rloo", tiny(), tmp_path, **changes)
    assert "retry 1 of 4). The run starts again from step 3" in caplog.text
    assert_same_training(result, expected)
    assert planned_tensors(result) < planned_tensors(expected)


def test_a_step_that_had_changed_the_policy_goes_back_to_the_checkpoint(tiny, tmp_path, caplog):
    """The failure comes between the policy's update and the critic's, in step 4."""
    changes = {"steps": 5, "save_every": 2, "optimizer": "sgd", "lr": 0.01, "kl_target": 0.01}
    expected = train("ppo", tiny(), tmp_path / "calm", **changes)
    with failing(Optimizer, "step", {7}):
        result = train("ppo", tiny(), tmp_path, **changes)
    assert "starts again from step 3" in caplog.text
    assert_same_training(result, expected)


def test_a_failed_evaluation_is_redone_without_its_step(tiny, tmp_path):
    rows = job_options("sft", tiny(), tmp_path)["data"]
    changes = {"steps": 3, "eval_data": rows, "eval_every": 2, "optimizer": "sgd", "lr": 0.1}
    expected = train("sft", tiny(), tmp_path / "calm", **changes)
    with (
        failing(Trainer, "evaluate", {1}),
        patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step,
    ):
        result = train("sft", tiny(), tmp_path, **changes)
    assert [call.args[1] for call in step.call_args_list] == [1, 2, 3]
    assert_same_training(result, expected)


def test_retries_are_bounded_and_each_frees_the_last_ones_weights(tiny, tmp_path, caplog):
    stock, weights = Trainer.load, []

    def load(trainer, *args):
        assert [weight() for weight in weights] == [None] * len(weights)
        stock(trainer, *args)
        parameters = trainer.optimizers["policy"].parameters
        weights.append(weakref.ref(next(iter(parameters.values()))))

    gc.disable()  # so that only the run's own collection can have freed them
    try:
        with (
            failing(Optimizer, "backward", range(2, 100)),
            patch.object(Trainer, "load", load),
            pytest.raises(DoesNotFitError, match=r"5 times.*carries on from step 2"),
        ):
            train("sft", tiny(), tmp_path, steps=3)
    finally:
        gc.enable()
    assert (len(weights), caplog.text.count("Out of memory")) == (5, 4)
    assert [line["step"] for line in train("sft", tiny(), tmp_path, steps=3).metrics] == [1, 2, 3]


def test_a_stop_signal_is_not_forgotten_in_a_retry(tiny, tmp_path):
    def run(_, options):
        with (
            failing(Optimizer, "backward", {2}, before=lambda: signal.raise_signal(signal.SIGTERM)),
            pytest.raises(StoppedError, match="after step 1"),
        ):
            snugfit.train("sft", **options)

    with Group(1) as alone:
        alone.run(run, job_options("sft", tiny(), tmp_path, steps=3))
    assert saved_steps(tmp_path / "run") == [1]


def test_another_error_is_not_retried(tiny, tmp_path):
    error = RuntimeError("shapes differ")
    with failing(Optimizer, "backward", {1}, error), pytest.raises(RuntimeError, match="shapes"):
        train("sft", tiny(), tmp_path)
