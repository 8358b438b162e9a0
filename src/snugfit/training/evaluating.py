"""`snugfit eval` on one rank: a method's evaluation alone, with no training state."""

import json
from functools import partial

from snugfit.config import Config
from snugfit.distributed.ranks import Ranks
from snugfit.errors import DoesNotFitError, InputError
from snugfit.job.limits import explained
from snugfit.reporting.observer import Observer
from snugfit.run_dir.files import write_whole, writing
from snugfit.run_dir.folder import RunFolder
from snugfit.training.planning import hold_allocator_to, plan_run
from snugfit.training.trainer import Trainer


def run_evaluation(config: Config, ranks: Ranks, observer: Observer) -> None:
    """Leaves the figures and the completions in the output folder."""
    folder = RunFolder(str(config.run.output))
    ranks.on_leader(partial(_check_is_empty, folder))
    trainer = Trainer(config, ranks, observer)
    plan = explained(plan_run(trainer.spec, ranks, None), trainer.spec, trainer.data.all_rows)
    observer.planned(plan)
    if not plan.fits:
        raise DoesNotFitError(plan.refusal)
    hold_allocator_to(plan.hardware, ranks.device)
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    trainer.load(plan)
    figures = trainer.evaluate(0, folder.append_eval_samples)
    with writing(folder.path):  # on every rank, since a launcher's may each have their own folder
        write_whole(folder.evaluation, json.dumps(figures, indent=2) + "\n")


def _check_is_empty(folder: RunFolder) -> None:
    if any(folder.path.glob("*")):
        raise InputError(f"{folder.path} is not empty. An evaluation needs an --output of its own.")
