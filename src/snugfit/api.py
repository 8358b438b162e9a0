"""The Python interface. Options have the names of the flags, in snake case."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.cli.progress import TerminalObserver
from snugfit.config import Config
from snugfit.methods.registry import find_method
from snugfit.options import build_config
from snugfit.planner.plan import Plan
from snugfit.run.casting import Casting, cast_models
from snugfit.run.folder import RunFolder
from snugfit.run.planning import plan_ahead
from snugfit.run.processes import run_job


@dataclass(frozen=True)
class Result:
    """What a finished run left."""

    output: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, with its tokenizer."""
    metrics: list[dict[str, Any]]
    """One entry for each step."""


def train(method: str, **options: Any) -> Result:
    """Plan, train and export; or resume, if `output` holds an unfinished run.

    `reward` takes functions as well as `FILE.py:FUNCTION`, and `config` names a YAML file.
    Raises InputError for bad options or files, DoesNotFitError if no plan fits, and their base
    class SnugfitError for any other failure that has a plain explanation.
    """
    return run_training(build_config(method, find_method(method).Options, options))


def plan(
    method: str, *, hardware: str | None = None, host_memory: str | None = None, **options: Any
) -> Plan:
    """The plan alone, for a `hardware` such as "8xH100-80GB" or else for this machine.

    Only config files are read. A job that is too large gives a plan whose `fits` is false.
    """
    config = build_config(method, find_method(method).Options, options)
    return run_planner(config, hardware, host_memory)[1]


def run_training(config: Config) -> Result:
    run_job(config, TerminalObserver)
    folder = RunFolder(str(config.run.output))
    return Result(folder.path, folder.model, folder.read_metrics())


def run_planner(
    config: Config, hardware: str | None, host_memory: str | None
) -> tuple[Casting, Plan]:
    casting = cast_models(config)
    return casting, plan_ahead(casting, hardware, host_memory)
