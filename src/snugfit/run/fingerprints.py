"""Telling whether the models that a run builds on are still the same, wherever they now lie."""

from collections.abc import Mapping
from typing import Any

from snugfit.errors import InputError
from snugfit.models.identity import Identity, identify
from snugfit.run.migration import check_sampled_weights
from snugfit.run.spec import JobSpec


def model_records(spec: JobSpec) -> dict[str, dict[str, Any]]:
    """By role, to be stored with a checkpoint."""
    return {
        role: identify(source.model, weights=source.random_seed is None).record()
        for role, source in spec.sources.items()
    }


def check_models(spec: JobSpec, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both are `model_records`."""
    if then.keys() != now.keys():
        raise InputError(
            f"This run's models were {', '.join(then)}, and are now {', '.join(now)}. "
            "Give the same ones, or start another run."
        )
    for role, record in now.items():
        _check(spec, role, Identity(**record), then[role])


def check_frozen_weights(spec: JobSpec, state: Mapping[str, Any]) -> None:
    """For an export from the checkpoint with this `state`. Weights that it holds may be gone."""
    if state["models"] is None:
        check_sampled_weights(spec, state)
        return
    for role in spec.job.roles:
        source, then = spec.sources[role.name], state["models"][role.name]
        if spec.job.trains_base(role):
            now = Identity(then["weights"], identify(source.model, weights=False).settings)
        else:
            now = identify(source.model, weights=source.random_seed is None)
        _check(spec, role.name, now, then)


def _check(spec: JobSpec, role: str, now: Identity, then: Mapping[str, Any]) -> None:
    if change := now.change_since(then):
        raise InputError(
            f"{spec.sources[role].model.name} is not the {role} that this run had: {change} "
            "since the run began. Restore it, or start another run."
        )
