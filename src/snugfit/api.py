"""The Python interface. Options have the names of the flags, in snake case."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from snugfit.config import Config
from snugfit.config.evaluation import evaluation_config
from snugfit.config.keywords import Keywords
from snugfit.config.load import build_config
from snugfit.engine.batch import Batch as Batch
from snugfit.job.limits import explained
from snugfit.job.prepare import resolve_for_plan
from snugfit.job.spec import JobSpec
from snugfit.launch.processes import run_job
from snugfit.methods.base import DeclaredModel as DeclaredModel
from snugfit.methods.base import Method as Method
from snugfit.methods.registry import find_method
from snugfit.planner.plan import Plan
from snugfit.run_dir.folder import RunFolder
from snugfit.terminal.progress import EvaluationObserver, TerminalObserver
from snugfit.training.planning import plan_ahead


@dataclass(frozen=True)
class Result:
    """What a finished run left."""

    output: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, with its tokenizer."""
    report: Path
    """An HTML page of curves, memory, time and completions."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """One entry for each step."""


def train(method: str, **options: Unpack[Keywords]) -> Result:
    """Plan, train and export; or resume, if `output` holds an unfinished run.

    `data` takes rows as well as names, `reward` takes functions as well as `FILE.py:FUNCTION`,
    and `config` names a YAML file. Raises InputError for bad options or files, DoesNotFitError if
    no plan fits, and their base class SnugfitError for any other failure with a plain explanation.
    """
    return run_training(build_config(method, find_method(method).Options, options))


def evaluate(
    method: str, *, reference: str | Path | None = None, **options: Unpack[Keywords]
) -> dict[str, float | None]:
    """A method's `eval_…` figures for `model` on `data`, with nothing trained.

    `reference` is the model that `dpo` and `kto` compare with. An `output` keeps the completions.
    """
    given = {**options, "reference": reference}
    return run_evaluation(evaluation_config(method, find_method(method).Options, given))


def plan(
    method: str,
    *,
    hardware: str | None = None,
    host_memory: str | None = None,
    **options: Unpack[Keywords],
) -> Plan:
    """The plan alone, for a `hardware` such as "8xH100-80GB" or else for this machine.

    No weights are read, and `data` only for a limit that is not given. A job that is too large
    gives a plan whose `fits` is false.
    """
    config = build_config(method, find_method(method).Options, options)
    return plan_job(config, hardware, host_memory)[1]


def plan_job(config: Config, hardware: str | None, host_memory: str | None) -> tuple[JobSpec, Plan]:
    spec, rows = resolve_for_plan(config)
    return spec, explained(plan_ahead(spec, hardware, host_memory), spec, rows)


def run_evaluation(config: Config) -> dict[str, float | None]:
    with TemporaryDirectory(prefix="snugfit-") as scratch:
        output = config.run.output or scratch
        if config.sampling and not config.run.output:
            config = replace(config, sampling=replace(config.sampling, log_samples=0))
        run_job(replace(config, run=replace(config.run, output=output)), EvaluationObserver)
        return json.loads(RunFolder(output).evaluation.read_bytes())


def run_training(config: Config) -> Result:
    run_job(config, TerminalObserver)
    folder = RunFolder(str(config.run.output))
    return Result(folder.path, folder.model, folder.report, folder.read_metrics())
