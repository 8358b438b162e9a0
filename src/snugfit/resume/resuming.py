"""Whether the run in a folder may go on, with the same options, models and data, and from where."""

import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any

from snugfit.config import TOKEN_LIMITS, Config
from snugfit.distributed.ranks import Ranks
from snugfit.engine.trunk import TrunkSource
from snugfit.errors import InputError
from snugfit.job.prepare import Datasets
from snugfit.job.spec import JobSpec
from snugfit.models.identity import Identity, identify
from snugfit.resume.migration import Migration, check_sampled_weights, upgraded, with_legacy
from snugfit.run_dir.checkpoints import CheckpointManager, SavedStep
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.recorded import model_options, recorded_options

_STOP_TOKENS = "eos_token_id in generation_config.json"


class ResumeState:
    """What a folder's earlier starts stored, and so how this start must read its data."""

    def __init__(self, config: Config, folder: RunFolder, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        stored = ranks.on_leader(folder.stored_metadata)
        self._stored = stored = stored and upgraded(stored)
        self.migration = None
        if stored and stored["date"] is None:
            self.migration = Migration(config, folder, stored, ranks)
            stored |= {"date": self.migration.day.isoformat(), "legacy": self.migration.legacy}
        self.day = date.fromisoformat(stored["date"]) if stored else ranks.from_leader(date.today())
        self.trained_tokens: list[int] | None = stored.get("trained_tokens")
        self.legacy: dict[str, Any] | None = stored.get("legacy")
        self.config = with_legacy(config, self.legacy)

    def total_steps(self, data: Datasets) -> int:
        """A migrated run's epoch keeps its length, so that its rate decays as it would have."""
        run = self.config.run
        rows = self.legacy["rows"] if self.legacy else len(data.training.examples)
        return run.steps or math.ceil((run.epochs or 1) * math.ceil(rows / run.batch_size))

    def metadata(self, spec: JobSpec, data: Datasets) -> dict[str, Any]:
        """What each checkpoint and export stores, for later starts to compare."""
        sources = spec.sources.items()
        return {
            "data": data.fingerprint(),
            "rows": len(data.training.examples),
            "date": self.day.isoformat(),
            "models": self._ranks.on_leader(lambda: {k: _identity(v).record() for k, v in sources}),
            "options": recorded_options(spec.config),
            "legacy": self.legacy,
            "trained_tokens": list(spec.trained_tokens),
        }

    def check(self, spec: JobSpec, data: Datasets, metadata: Mapping[str, Any]) -> None:
        """Refuse other options, models or data than the folder's results came from."""
        stored, migration = self._stored, self.migration
        # Models, and limits that follow from the rows, are compared by content.
        limits = TOKEN_LIMITS[:1] if spec.job.online else TOKEN_LIMITS
        excused = [name for name in limits if getattr(spec.given, name) is None]
        if self.legacy and self.legacy["ignored"]:
            excused.append("columns")
        if stored:
            excused += migration.moved_models(spec) if migration else model_options(spec.config)
        self._folder.check_same_run(spec.config, excused)
        if not stored:
            return
        if migration is None:
            _check_models(spec, stored["models"], metadata["models"])
        if not (migration.check(spec, data) if migration else stored["data"] == metadata["data"]):
            raise InputError(
                f"The data is not what {self._folder.path} was trained on: its rows or their "
                f"tokens have changed ({stored['rows']} rows then, {metadata['rows']} now). "
                "Restore it and any token limits that were given, or use another --output."
            )


def newest_checkpoint(checkpoints: CheckpointManager) -> SavedStep | None:
    """The newest sound one, with its state in today's form."""
    saved = checkpoints.newest()
    return saved and replace(saved, state=upgraded(saved.state))


def finished_steps(folder: RunFolder, steps: int) -> int | None:
    """How many steps the folder's model has had, if no more are asked for."""
    exported = folder.exported()
    return exported["step"] if exported and exported["step"] >= steps else None


def check_resumable(folder: RunFolder, saved: SavedStep | None, steps: int) -> None:
    if saved is None and folder.exported() is not None:
        raise InputError(
            f"{folder.path} has finished, and kept no checkpoint to go on from. "
            f"Train on with --model {folder.model} and another --output."
        )
    if saved is not None and saved.step > steps:
        raise InputError(f"{folder.path} is at step {saved.step}, past the {steps} asked for.")


def _identity(source: TrunkSource, *, weights: bool = True) -> Identity:
    """With the stop tokens, which are all that a run reads of a generation config."""
    found = identify(source.model, weights=weights and source.random_seed is None)
    stops = {_STOP_TOKENS: sorted(set(source.model.stop_ids()))}
    return replace(found, settings=found.settings | stops)


def base_record(spec: JobSpec, state: Mapping[str, Any]) -> dict[str, Any] | None:
    """An adapter's base as the run had it. The adapter suits it whatever it stops at."""
    if not state["models"] or spec.config.model.random_weights:
        return None
    base = Identity(**state["models"]["policy"]).of_base()
    base.settings.pop(_STOP_TOKENS, None)
    return base.record()


def _check_models(spec: JobSpec, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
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
        return check_sampled_weights(spec, state)
    for role in spec.job.roles:
        source, then = spec.sources[role.name], state["models"][role.name]
        is_held = spec.job.trains_base(role) and not source.model.multimodal  # no towers are
        now = _identity(source, weights=not is_held)
        _check(spec, role.name, replace(now, weights=then["weights"]) if is_held else now, then)


def _check(spec: JobSpec, role: str, now: Identity, then: Mapping[str, Any]) -> None:
    if change := now.change_since(then):
        raise InputError(
            f"{spec.sources[role].model.name} is not the {role} that this run had: {change} "
            "since the run began. Restore it, or start another run."
        )
