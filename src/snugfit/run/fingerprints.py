"""Telling whether the models that a run builds on are still the same, wherever they now lie."""

from collections.abc import Mapping
from typing import Any

from snugfit.errors import InputError
from snugfit.models.identity import Identity, identify
from snugfit.run.casting import Casting
from snugfit.run.migration import check_sampled_weights


def model_records(casting: Casting) -> dict[str, dict[str, Any]]:
    """By role, to be stored with a checkpoint."""
    return {
        role: identify(source.model, weights=source.random_seed is None).record()
        for role, source in casting.sources.items()
    }


def check_models(casting: Casting, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both are `model_records`."""
    if then.keys() != now.keys():
        raise InputError(
            f"This run's models were {', '.join(then)}, and are now {', '.join(now)}. "
            "Give the same ones, or start another run."
        )
    for role, record in now.items():
        _check(casting, role, Identity(**record), then[role])


def check_frozen_weights(casting: Casting, state: Mapping[str, Any]) -> None:
    """For an export from the checkpoint with this `state`. Weights that it holds may be gone."""
    if "models" not in state:
        check_sampled_weights(casting, state)
        return
    for role in casting.job.roles:
        source, then = casting.sources[role.name], state["models"][role.name]
        if casting.job.trains_base(role):
            now = Identity(then["weights"], identify(source.model, weights=False).settings)
        else:
            now = identify(source.model, weights=source.random_seed is None)
        _check(casting, role.name, now, then)


def _check(casting: Casting, role: str, now: Identity, then: Mapping[str, Any]) -> None:
    if change := now.change_since(then):
        raise InputError(
            f"{casting.sources[role].model.name} is not the {role} that this run had: {change} "
            "since the run began. Restore it, or start another run."
        )
