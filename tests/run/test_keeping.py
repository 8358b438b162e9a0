"""The best weights, patience and kept checkpoints, also across interruptions."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import snugfit
from snugfit.cli.main import main
from snugfit.errors import InputError, SnugfitError
from snugfit.training import pace
from snugfit.training.trainer import Trainer

from support.jobs import job_options
from support.runs import (
    assert_same_run,
    contents,
    exported,
    failing_at,
    metrics,
    read_lines,
    run_on,
    saved_steps,
)
from support.tiny import random_rows


def scripted(losses, stop_at=None):
    """Evaluations give these losses, by step."""

    @contextmanager
    def fault(ranks):
        def evaluate(_, step, keep):
            return {"eval_loss": losses[step], "eval_kl": losses[step], "eval_accuracy": step % 2}

        with patch.object(Trainer, "evaluate", evaluate), failing_at(stop_at)(ranks):
            yield

    return fault


def judged(tiny, folder, method="sft", **changes):
    options = job_options(method, tiny(num_hidden_layers=1), folder, batch_size=2)
    rows = random_rows(3, seed=1)["responses" if method == "sft" else "prompts"]
    return options | {"eval_data": rows, "eval_every": 1, "keep_best": "eval_loss"} | changes


def best(run):
    return json.loads((run / "model-best/best.json").read_text())


@pytest.mark.parametrize("size", [1, 2])
def test_the_best_weights_are_those_of_their_step(tiny, tmp_path, size):
    changes = {"steps": 4, "save_every": 1, "keep_checkpoints": 3, "pin": [f"shards={size}"]}
    run = run_on(size, "sft", judged(tiny, tmp_path, **changes), scripted([5, 4, 3, 3, None]))
    assert (best(run)["step"], best(run)["value"], saved_steps(run)) == (2, 3, [2, 3, 4])
    assert main(["export", str(run), "--step", "2", "--to", str(tmp_path / "second")]) == 0
    weights = [exported(folder) for folder in (run / "model-best", tmp_path / "second")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_step_that_was_not_kept_is_refused_and_the_count_outlasts_its_flag(
    tiny, tmp_path, capsys
):
    options = job_options("sft", tiny(num_hidden_layers=1), tmp_path, save_every=1, steps=3)
    run_on(1, "sft", options | {"keep_checkpoints": 3})
    run = run_on(1, "sft", options | {"steps": 4})
    assert main(["export", str(run), "--step", "1", "--to", str(tmp_path / "first")]) == 2
    assert "Those kept are of steps 2, 3, 4." in capsys.readouterr().err


def test_if_training_only_harms_the_best_model_is_the_first(tiny, tmp_path):
    run = run_on(1, "sft", judged(tiny, tmp_path), scripted([1, 2, 3]))
    first = exported(tiny(num_hidden_layers=1))
    torch.testing.assert_close(exported(run / "model-best"), first, rtol=0, atol=0)


def test_the_first_model_stays_the_best_across_a_resume_without_the_flag(tiny, tmp_path):
    options, losses = judged(tiny, tmp_path, save_every=1), scripted([1, 2, 3, 4])
    run_on(1, "sft", options | {"steps": 1}, losses)
    run_on(1, "sft", {k: v for k, v in options.items() if k != "keep_best"} | {"steps": 2}, losses)
    assert best(run_on(1, "sft", options | {"steps": 3}, losses))["step"] == 0


def test_no_export_replaces_the_best_model(tiny, tmp_path, capsys):
    run = run_on(1, "sft", judged(tiny, tmp_path), scripted([3, 1, 2]))
    kept = contents(run / "model-best")
    assert main(["export", str(run), "--to", str(run / "model-best")]) == 2
    assert "best weights" in capsys.readouterr().err and contents(run / "model-best") == kept


def test_distillations_kl_is_best_when_lowest(tiny, tmp_path):
    options = judged(tiny, tmp_path, "distill", keep_best="eval_kl", teacher=tiny())
    del options["reward"]
    assert best(run_on(1, "distill", options, scripted([2, 1, 3])))["step"] == 1


def test_patience_waits_out_the_critics_warm_up(tiny, tmp_path):
    options = judged(tiny, tmp_path, "ppo", steps=6, critic_warmup_steps=2, patience=2)
    assert len(metrics(run_on(1, "ppo", options, scripted([1] * 7)))) == 4


def test_what_is_no_loss_is_best_when_highest(tiny, tmp_path):
    run = run_on(1, "sft", judged(tiny, tmp_path, keep_best="accuracy"), scripted([3, 2, 1]))
    assert (best(run)["step"], best(run)["metric"]) == (1, "eval_accuracy")


def test_a_best_model_from_after_the_last_checkpoint_yields_only_to_a_better(tiny, tmp_path):
    """On a GPU, steps that run again may come out otherwise."""
    options = judged(tiny, tmp_path, steps=5, save_every=2)
    with pytest.raises(SnugfitError, match="interrupted"):
        run_on(1, "sft", options, scripted([5, 5, 4, 1], stop_at=4))
    kept = contents(tmp_path / "run/model-best")
    run = run_on(1, "sft", options, scripted([5, 5, 4, 3, 2, 2]))
    assert contents(run / "model-best") == kept and best(run)["step"] == 3


@pytest.mark.parametrize("save_every", [0, 1])
def test_patience_ends_a_run_for_good_and_counts_across_a_resume(tiny, tmp_path, save_every):
    options = judged(tiny, tmp_path, steps=9, patience=2, save_every=save_every, keep_best=None)
    del options["keep_best"]
    losses = [5, 6, 4, 6, 6, 6]
    with pytest.raises(SnugfitError, match="interrupted"):
        run_on(1, "sft", options, scripted(losses, stop_at=4))
    run = run_on(1, "sft", options, scripted(losses))
    assert len(metrics(run)) == 4 and (run / "model").exists()
    assert contents(run) == contents(run_on(1, "sft", options, scripted([])))
    if save_every:
        assert len(metrics(run_on(1, "sft", options | {"patience": 3}, scripted(losses)))) == 5


@pytest.mark.parametrize("failing_step", [0, 1, 2])
def test_an_evaluation_that_was_cut_short_leaves_no_trace(tiny, tmp_path, failing_step):
    @contextmanager
    def fault(_):
        def evaluate(trainer, step, keep):
            figures = stock(trainer, step, keep)
            if step == failing_step:
                raise SnugfitError("interrupted")
            return figures

        stock = Trainer.evaluate
        with patch.object(Trainer, "evaluate", evaluate):
            yield

    changes = {"keep_best": "reward", "save_every": 1, "max_response_tokens": 3}
    whole, resumed = (judged(tiny, tmp_path / name, "rloo", **changes) for name in "ab")
    with pytest.raises(SnugfitError, match="interrupted"):
        run_on(1, "rloo", resumed, fault)
    runs = run_on(1, "rloo", whole), run_on(1, "rloo", resumed)
    assert_same_run(*runs)
    assert best(runs[0]) == best(runs[1])
    samples = [read_lines(run / "eval_samples.jsonl") for run in runs]
    assert samples[0] == samples[1] and len(samples[0]) == 3 * 3 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep_best": "eval_los"}, "no eval_los to judge by. Did you mean eval_loss"),
        ({"keep_best": "eval_reward"}, "no eval_reward to judge by"),
        ({"eval_every": None, "eval_data": None}, "--keep-best needs --eval-data"),
        ({"eval_every": None, "patience": 2}, "needs --eval-every"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_step_1(tiny, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run_on(1, "sft", judged(tiny, tmp_path, **changes), failing_at(1))


def test_the_plans_disk_counts_what_is_kept(tiny, tmp_path):
    def disk(**changes):
        return snugfit.plan("sft", **job_options("sft", tiny(), tmp_path, **changes)).disk_bytes

    model = disk(save_every=0)
    assert disk(keep_best="loss") == disk() + model
    assert disk(keep_checkpoints=5) == disk() + 3 * 3 * model  # each with AdamW's two moments


def test_time_left_counts_evaluations_and_forgets_the_first_step(monkeypatch):
    clock = [0]
    monkeypatch.setattr(pace, "monotonic", lambda: clock[0])
    run = pace.Pace(steps=10, eval_every=4)
    with run.evaluating():
        clock[0] += 100
    clock[0] += 50
    assert run.seconds_left(1) == 9 * 50 + 3 * 100
    clock[0] += 2
    assert run.seconds_left(2) == 8 * 2 + 3 * 100


def test_expected_lengths_change_the_seconds_and_not_the_memory(tiny, tmp_path):
    options = job_options("grpo", tiny(), tmp_path, max_response_tokens=200)
    at_limit = snugfit.plan("grpo", **options)
    expected = snugfit.plan("grpo", **options, expected_response_tokens=20)
    short = snugfit.plan("grpo", **options | {"max_response_tokens": 20})
    assert (expected.seconds_at, expected.phases) == ("expected", at_limit.phases)
    assert expected.phase_seconds["generate"] == pytest.approx(short.phase_seconds["generate"])
    assert expected.step_seconds < at_limit.step_seconds / 5
