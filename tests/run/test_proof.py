"""The proof that a GPU run makes before step 1, here asked for on a CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from snugfit.training.dry_run import WorstCase
from snugfit.training.trainer import Trainer

from support.jobs import OFFLINE, ONLINE, build_trainer, job_options
from support.runs import assert_same_run, run_on


def without_training_state():
    """As on a GPU, where the proof is what allocates it."""
    return patch("snugfit.training.trainer.allocate_optimizers")


@contextmanager
def with_proof(_):
    stock = Trainer.load

    def proving(trainer, *arguments):
        with without_training_state():
            stock(trainer, *arguments)
        trainer.warm_up()

    with patch.object(Trainer, "load", proving):
        yield


@pytest.mark.parametrize(
    ("method", "size"), [*((method, 1) for method in (*OFFLINE, *ONLINE)), ("ppo", 2)]
)
def test_the_proof_changes_no_weight_state_or_draw(method, size, tiny, tmp_path):
    changes = {"weight_decay": 0.1, "pin": [f"shards={size}"]}
    plain, proved = (job_options(method, tiny(), tmp_path / name, **changes) for name in "ab")
    assert_same_run(run_on(size, method, proved, with_proof), run_on(size, method, plain))


def test_every_phase_is_proved_with_optimizer_state_allocated(tiny, tmp_path):
    def noting(phase):
        def run(*_, **__):
            optimizers = trainer.optimizers.values()
            met[phase] = {name.split("/")[0] for each in optimizers for name in each.entries()}

        return run

    met, phases = {}, ("generate", "score", "update", "save")
    with without_training_state():
        trainer = build_trainer("ppo", tiny(), tmp_path)
    with patch.multiple(WorstCase, **{phase: noting(phase) for phase in phases}):
        trainer.warm_up()
    assert met == {phase: {"master", "step", "exp_avg", "exp_avg_sq"} for phase in phases}
