"""Whether the run in a folder may go on, and from where."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from snugfit.config import TOKEN_LIMITS, Config
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.run.casting import cast_models
from snugfit.run.checkpoints import SavedStep
from snugfit.run.fingerprints import check_models, model_records
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import read_inputs
from snugfit.run.migration import Migration, with_legacy, with_legacy_steps
from snugfit.run.recorded import MODEL_NAMES, recorded_options


class Start:
    """One start of a run: its inputs, read as its earlier starts read them."""

    def __init__(self, config: Config, folder: RunFolder, ranks: Ranks) -> None:
        self._folder = folder
        self._earlier = earlier = ranks.on_leader(folder.earlier_facts)
        self.migration = None
        legacy: dict[str, Any] | None
        if earlier and "date" not in earlier:
            self.migration = Migration(config, folder, earlier, ranks)
            day, legacy = self.migration.day, self.migration.legacy
        else:
            today = ranks.from_leader(date.today())
            day = date.fromisoformat(earlier["date"]) if earlier else today
            legacy = earlier.get("legacy")
        tokens = earlier.get("trained_tokens", ()) if earlier else None
        casting = cast_models(with_legacy(config, legacy))
        inputs = read_inputs(casting, ranks, day, tokens, is_legacy=legacy is not None)
        self.inputs = with_legacy_steps(inputs, legacy)
        self.facts: dict[str, Any] = {
            "data": self.inputs.fingerprint(),
            "rows": len(self.inputs.training.examples),
            "date": day.isoformat(),
            "models": ranks.on_leader(lambda: model_records(self.inputs.casting)),
            "options": recorded_options(self.inputs.casting.config),
            "legacy": legacy,
            "trained_tokens": list(self.inputs.casting.trained_tokens),
        }
        """Stored with each checkpoint and export, for later starts."""

    def check_same_run(self) -> None:
        """Refuse other options, models or data than the folder's results came from."""
        casting, earlier = self.inputs.casting, self._earlier
        # Models, and limits that follow from the rows, are compared by content.
        limits = TOKEN_LIMITS[:1] if casting.job.online else TOKEN_LIMITS
        excused = [name for name in limits if getattr(casting.given, name) is None]
        if (legacy := self.facts["legacy"]) and legacy["ignored"]:
            excused.append("columns")
        if self.migration is not None:
            excused += self.migration.moved_models(casting)
        elif earlier:
            excused += MODEL_NAMES
        self._folder.check_same_run(casting.config, excused)
        if self.migration is not None:
            is_same_data = self.migration.check(self.inputs)
        elif earlier:
            check_models(casting, earlier["models"], self.facts["models"])
            is_same_data = earlier["data"] == self.facts["data"]
        if earlier and not is_same_data:
            raise InputError(_other_data(self._folder, earlier, self.facts))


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


def _other_data(folder: RunFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return (
        f"The data is not what {folder.path} was trained on: its rows or their tokens have "
        f"changed ({then['rows']} rows then, {now['rows']} now). "
        "Restore it and any token limits that were given, or use another --output."
    )
