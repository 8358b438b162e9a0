"""Bringing up to date a run whose checkpoints hold no date and no model identities.

The snugfit that wrote those had limits of 512 by default, guessed a file's encoding, took only a
layout's own columns, and rendered conversations with the stock template. Such a run keeps a
`legacy` in its metadata from then on.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from snugfit.config import TOKEN_LIMITS, Config
from snugfit.config.load import flag
from snugfit.config.methods import ClippedOptions
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.job.adapting import unlearnt_tokens
from snugfit.job.prepare import Datasets, prepare_job
from snugfit.job.spec import JobSpec
from snugfit.layouts.records import RefusedKeyError
from snugfit.models.weights import weight_paths
from snugfit.readers.rows import IGNORE
from snugfit.resume.earlier_files import as_first_read
from snugfit.resume.earlier_rows import could_be_unchanged
from snugfit.run_dir.files import spaced_pieces
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.recorded import model_options

log = logging.getLogger(__name__)


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, with a value for each key that an earlier snugfit did not write."""
    absent = dict.fromkeys(("date", "models", "legacy"))
    return absent | {"trained_tokens": [], "sound_rewards": [], "frozen": {}} | dict(state)


def is_legacy(state: Mapping[str, Any]) -> bool:
    """Whether an earlier snugfit began the run whose checkpoint has this `upgraded` state."""
    return state["date"] is None or state["legacy"] is not None


def with_legacy(config: Config, legacy: Mapping[str, Any] | None) -> Config:
    """With all that the run had without being given it, such as its limits and encodings."""
    if legacy is None:
        return config
    limits = {name: getattr(config.data, name) or kept for name, kept in legacy["limits"].items()}
    ignored = (f"{IGNORE}={key}" for key in legacy["ignored"])
    data = replace(
        config.data,
        columns=tuple(dict.fromkeys((*config.data.columns, *ignored))),
        data=as_first_read(config.data.data),
        eval_data=as_first_read(config.data.eval_data, held_out=True),
        **limits,
    )
    algorithm: Any = config.algorithm
    if texts := algorithm.pretrain_data:
        algorithm = replace(algorithm, pretrain_data=as_first_read(texts))
    if _corrects_by_default(config):
        algorithm = replace(algorithm, importance_cap=0.0)
    return replace(config, data=data, algorithm=algorithm)


def _corrects_by_default(config: Config) -> bool:
    options = config.algorithm
    return (
        isinstance(options, ClippedOptions)
        and options.importance_cap == ClippedOptions.importance_cap
    )


class Migration:
    """Such a run's first start here. It finds the `day` and `legacy` to read the data by."""

    def __init__(
        self, config: Config, folder: RunFolder, earlier: Mapping[str, Any], ranks: Ranks
    ) -> None:
        self._config, self._folder, self._earlier, self._ranks = config, folder, earlier, ranks
        self._stored = ranks.on_leader(folder.require_options)
        # Every start wrote this file, and none on another day got past a template with a date.
        self.day = ranks.on_leader(lambda: date.fromtimestamp(folder.config.stat().st_mtime))
        unset = [name for name in TOKEN_LIMITS if getattr(config.data, name) is None]
        limits = {name: self._stored.get(name) for name in unset}
        self.legacy: dict[str, Any] = {"limits": limits, "ignored": [], "rows": earlier["rows"]}
        old = self._trial(limits)
        self._rows_left = len(old.training.examples) if old else 0
        reports = old.training.examples.reports if old else ()
        is_long = any("--max-" in why for _, one in reports for why in one.rows.get("dropped", ()))
        if old is None or (self._rows_left < earlier["rows"] and is_long):
            # Rows that now render longer would be lost to limits that nobody chose.
            sampled = {k: v for k, v in limits.items() if config.sampling and "response" in k}
            if self._trial(sampled) is not None or old is None:
                self.legacy["limits"] = sampled

    def moved_models(self, spec: JobSpec) -> list[str]:
        """The options that may name another place: its weights can be compared, or it is gone."""
        is_comparable = spec.sources.keys() == self._earlier["frozen"].keys()
        if is_comparable and not any(source.model.adapter for source in spec.sources.values()):
            return model_options(spec.config)
        old = Path(self._stored["model"])
        return ["model"] if old.is_absolute() and not old.exists() else []

    def check(self, spec: JobSpec, data: Datasets) -> bool:
        """Whether the data is the same, as far as that can be told. If so, says what changed."""
        check_sampled_weights(spec, self._earlier)
        changes = [*self._changes(spec, data)]
        if data.fingerprint() != self._earlier["data"]:
            if not could_be_unchanged(spec, data, self._earlier, self._rows_left):
                return False
            changes.append(
                "Some of its rows now render differently, and are trained as they render now: "
                f"{len(data.training.examples)} rows, where it had {self._earlier['rows']}. "
                "`snugfit data` shows them. An edit to those rows may go unnoticed this once."
            )
        if changes:
            log.warning("An earlier snugfit began %s. %s", self._folder.path, " ".join(changes))
        return True

    def _changes(self, spec: JobSpec, data: Datasets) -> Iterator[str]:
        given, now, kept = self._config.data, spec.given, self.legacy["limits"]
        if kept:
            flags = " and ".join(f"{flag(name)} {size}" for name, size in kept.items())
            yield f"It keeps {flags}, though a new run's limits come from the data."
        if any(getattr(now, name) is None for name in TOKEN_LIMITS):
            yield "Its limits now come from the data, since the old ones would lose rows."
        named = given.data + given.eval_data
        entries = dict.fromkeys(now.data + now.eval_data)
        if guessed := [str(entry) for entry in entries if entry not in named]:
            yield f"It goes on reading {', '.join(guessed)}, which a new run must be told."
        if ignored := " ".join(f"{IGNORE}={key}" for key in self.legacy["ignored"]):
            yield f"It goes on as with --columns {ignored}, without which a new run is refused."
        if unlearnt_tokens(spec, spec.renderers["policy"], data.training.examples):
            yield "Its adapter still leaves the template's control tokens as the base has them."
        if self._config.rewards and {"answer", "math"} & set(map(str, self._config.rewards.reward)):
            yield "Its built-in reward now reads answers as values, and none from reasoning."
        if _corrects_by_default(self._config):
            yield "It keeps --importance-cap 0, though a new run corrects for its sampler."
        if spec.job.policy.shape.routed_layers:
            yield (
                "Its experts still get no adapter, no quantisation, no balance loss and no replay "
                "of the sampler's choices."
            )
        if self._config.method == "online-dpo":
            yield "Prompts whose rewards are tied are now left out."

    def _trial(self, limits: Mapping[str, Any]) -> Datasets | None:
        """Also notes the keys that the run did not read, and that are now refused."""
        ignored, ours = self.legacy["ignored"], logging.getLogger("snugfit")
        level = ours.level
        while True:
            config = with_legacy(self._config, self.legacy | {"limits": limits})
            ours.setLevel(logging.ERROR)
            try:
                return prepare_job(config, self._ranks, self.day, (), is_legacy=True)[1]
            except InputError as error:
                cause = error.__cause__
                if not isinstance(cause, RefusedKeyError) or cause.key in ignored:
                    return None
                ignored.append(cause.key)
            finally:
                ours.setLevel(level)


def check_sampled_weights(spec: JobSpec, state: Mapping[str, Any]) -> None:
    """Such a checkpoint has a digest of samples of each frozen role's files."""
    for role in spec.job.roles:
        if (then := state["frozen"].get(role.name)) is None:
            continue
        model = spec.sources[role.name].model
        files = weight_paths(model.base)
        if not role.trained and role.name in spec.adapters:
            files += spec.adapters[role.name].files()
        samples = b"".join(piece for file in files for piece in spaced_pieces(file, 256, 4096))
        if hashlib.blake2b(samples, digest_size=16).hexdigest() != then:
            raise InputError(
                f"The weights of {model.name}, the {role.name} of this run, have changed since its "
                "checkpoint was saved. Restore them, or start another run."
            )
