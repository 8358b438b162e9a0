"""Carrying on a run whose checkpoints hold no date and no identities of its models.

The snugfit that wrote those had limits of 512 by default, guessed a file's encoding, and
read or rendered some rows otherwise. Such a run keeps a `legacy` among its facts from then on.
"""

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from snugfit.config import TOKEN_LIMITS, Config
from snugfit.data.guessed import as_first_read
from snugfit.data.names import IGNORE
from snugfit.data.records import RefusedKeyError
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.weights import weight_paths
from snugfit.options import flag
from snugfit.run.adapting import unlearnt_tokens
from snugfit.run.casting import Casting, cast_models
from snugfit.run.earlier_data import could_be_unchanged
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import Inputs, read_inputs
from snugfit.run.recorded import MODEL_NAMES

log = logging.getLogger(__name__)

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def with_legacy(config: Config, legacy: Mapping[str, Any] | None) -> Config:
    """With the limits, encodings and unread keys that the run had without being given them."""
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
    if texts := getattr(algorithm, "pretrain_data", ()):
        algorithm = replace(algorithm, pretrain_data=as_first_read(texts))
    return replace(config, data=data, algorithm=algorithm)


def with_legacy_steps(inputs: Inputs, legacy: Mapping[str, Any] | None) -> Inputs:
    """An epoch keeps its length, so that the run ends, and its rate decays, as it would have."""
    run = inputs.casting.config.run
    if legacy is None or run.steps:
        return inputs
    steps_per_epoch = math.ceil(legacy["rows"] / run.batch_size)
    return replace(inputs, steps=math.ceil((run.epochs or 1) * steps_per_epoch))


class Migration:
    """Making one finds the `day` and the `legacy` with which to read the run's inputs."""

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
        if old is None or (self._rows_left < earlier["rows"] and _has_long_rows(old)):
            # Rows that now render longer would be lost to limits that nobody chose.
            sampled = {k: v for k, v in limits.items() if config.sampling and "response" in k}
            if self._trial(sampled) is not None or old is None:
                self.legacy["limits"] = sampled

    def moved_models(self, casting: Casting) -> list[str]:
        """The options that may name another place: its weights can be compared, or it is gone."""
        is_comparable = casting.sources.keys() == self._earlier.get("frozen", {}).keys()
        if is_comparable and not any(source.model.adapter for source in casting.sources.values()):
            return list(MODEL_NAMES)
        old = Path(self._stored["model"])
        return ["model"] if old.is_absolute() and not old.exists() else []

    def check(self, inputs: Inputs) -> bool:
        """Whether the data is the same, as far as that can be told. If so, says what changed."""
        check_sampled_weights(inputs.casting, self._earlier)
        changes = [*self._changes(inputs)]
        if inputs.fingerprint() != self._earlier["data"]:
            if not could_be_unchanged(inputs, self._earlier, self._rows_left):
                return False
            changes.append(
                "Some of its rows now render differently, and are trained as they render now: "
                f"{len(inputs.training.examples)} rows, where it had {self._earlier['rows']}. "
                "`snugfit data` shows them. An edit to those rows may go unnoticed this once."
            )
        if changes:
            log.warning("An earlier snugfit began %s. %s", self._folder.path, " ".join(changes))
        return True

    def _changes(self, inputs: Inputs) -> Iterator[str]:
        given, now, kept = self._config.data, inputs.casting.given, self.legacy["limits"]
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
        if unlearnt_tokens(inputs.casting, inputs.renderers["policy"], inputs.training.examples):
            yield "Its adapter still leaves the template's control tokens as the base has them."
        if self._config.rewards and {"answer", "math"} & set(map(str, self._config.rewards.reward)):
            yield "Its built-in reward now reads answers as values, and none from reasoning."
        if self._config.method == "online-dpo":
            yield "Prompts whose rewards are tied are now left out."

    def _trial(self, limits: Mapping[str, Any]) -> Inputs | None:
        """Also notes the keys that the run did not read, and that are now refused."""
        ignored = self.legacy["ignored"]
        while True:
            config = with_legacy(self._config, self.legacy | {"limits": limits})
            try:
                with _silence():
                    casting = cast_models(config)
                    return read_inputs(casting, self._ranks, self.day, (), is_legacy=True)
            except InputError as error:
                cause = error.__cause__
                if not isinstance(cause, RefusedKeyError) or cause.key in ignored:
                    return None
                ignored.append(cause.key)


def check_sampled_weights(casting: Casting, state: Mapping[str, Any]) -> None:
    """Such a checkpoint has a digest of samples of each frozen role's files."""
    for role in casting.job.roles:
        if (then := state.get("frozen", {}).get(role.name)) is None:
            continue
        model = casting.sources[role.name].model
        files = weight_paths(model.base)
        if not role.trained and role.name in casting.adapters:
            files += casting.adapters[role.name].files()[:1]
        if _sampled_digest(files) != then:
            raise InputError(
                f"The weights of {model.name}, the {role.name} of this run, have changed since its "
                "checkpoint was saved. Restore them, or start another run."
            )


def _sampled_digest(files: list[Path]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _has_long_rows(inputs: Inputs) -> bool:
    reports = (report for _, report in inputs.training.examples.reports)
    return any("--max-" in reason for one in reports for reason in one.rows.get("dropped", ()))


@contextmanager
def _silence() -> Iterator[None]:
    logger = logging.getLogger("snugfit")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
