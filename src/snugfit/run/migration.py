"""Carrying on a run whose checkpoints hold no date and no identities of its models.

The snugfit that wrote those had limits of 512 by default, guessed a file's encoding, and
rendered some conversations otherwise. Of the data it stored only a digest of the
tokens and the number of rows. Such a run keeps a `legacy` among its facts from then on.
"""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.config import TOKEN_LIMITS, Config
from snugfit.data.collection import Examples
from snugfit.data.guessed import as_first_read
from snugfit.data.splits import held_out_mask
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.models.weights import weight_paths
from snugfit.options import flag
from snugfit.run.casting import Casting, cast_models
from snugfit.run.folder import RunFolder
from snugfit.run.inputs import Inputs, read_inputs
from snugfit.run.recorded import MODEL_NAMES

log = logging.getLogger(__name__)

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def with_legacy(config: Config, legacy: Mapping[str, Any] | None) -> Config:
    """With the limits and the encodings that the run had without being given them."""
    if legacy is None:
        return config

    limits = {name: getattr(config.data, name) or kept for name, kept in legacy["limits"].items()}
    data = replace(
        config.data,
        data=as_first_read(config.data.data),
        eval_data=as_first_read(config.data.eval_data, held_out=True),
        **limits,
    )
    algorithm: Any = config.algorithm
    if texts := getattr(algorithm, "pretrain_data", ()):
        algorithm = replace(algorithm, pretrain_data=as_first_read(texts))
    return replace(config, data=data, algorithm=algorithm)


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
        self._under_old_limits = old = self._trial(limits)
        self.legacy = {"limits": limits}
        if old is None or (_may_differ(old) and len(old.training.examples) < earlier["rows"]):
            # Rows that now render longer would be lost to limits that nobody chose.
            sampled = {k: v for k, v in limits.items() if config.sampling and "response" in k}
            if old is None or self._trial(sampled) is not None:
                self.legacy = {"limits": sampled}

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
        changes = [*self._kept(inputs)]
        if inputs.fingerprint() != self._earlier["data"]:
            if not (_may_differ(inputs) and self._could_be_the_same(inputs)):
                return False
            changes.append(
                "Some of its rows now render differently, and are trained as they render now, "
                f"{len(inputs.training.examples)} rows where it had {self._earlier['rows']}. "
                "`snugfit data` shows them. An edit to those rows may go unnoticed this once."
            )
        if changes:
            log.warning("An earlier snugfit began %s. %s", self._folder.path, " ".join(changes))
        return True

    def _kept(self, inputs: Inputs) -> Iterator[str]:
        given, now, kept = self._config.data, inputs.casting.given, self.legacy["limits"]
        if kept:
            flags = " and ".join(f"{flag(name)} {size}" for name, size in kept.items())
            yield f"It keeps {flags}, though a new run's limits come from the data."
        if any(getattr(now, name) is None for name in TOKEN_LIMITS):
            yield "Its limits now come from the data, since the old ones would lose rows."
        named = given.data + given.eval_data
        if guessed := [str(entry) for entry in now.data + now.eval_data if entry not in named]:
            yield f"It goes on reading {', '.join(guessed)}, which a new run must be told."

    def _trial(self, limits: Mapping[str, Any]) -> Inputs | None:
        config = with_legacy(self._config, {"limits": limits})
        with _silence(), suppress(InputError):
            return read_inputs(cast_models(config), self._ranks, self.day, trained_tokens=())
        return None

    def _could_be_the_same(self, inputs: Inputs) -> bool:
        examples, fraction = inputs.training.examples, self._config.data.eval_fraction
        cached = _cached_rows(self._earlier["data"], fraction)
        if cached is not None and len(examples.reports) == 1 and _is_edited(cached, inputs):
            return False
        old = self._under_old_limits
        if fraction and (old is None or _dropped(old.training.examples)):
            return True  # with other rows dropped, other rows are held out
        fewest = len(old.training.examples) if old else 0
        # A pair gives KTO two examples, and a remark may be about rows that were not read before.
        most = len(examples) + 2 * _dropped(examples)
        has_remarks = any(report.remarks for _, report in examples.reports)
        return has_remarks or fewest <= self._earlier["rows"] <= most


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


def _may_differ(inputs: Inputs) -> bool:
    """Whether unchanged files can give other tokens than they did."""
    trained = filter(None, (inputs.training, inputs.texts))
    return any(
        report.conversations or report.remarks
        for rows in trained
        for _, report in rows.examples.reports
    )


def _dropped(examples: Examples) -> int:
    return sum(report.read - report.kept - report.other_stages for _, report in examples.reports)


def _cached_rows(fingerprint: str, held_out: float | None) -> pa.Table | None:
    """The tokens that the run was trained on, if they came from one file and are still cached."""
    for path in (cache_folder() / "data").glob("*.arrow"):
        with suppress(OSError, KeyError, pa.ArrowException, InputError):
            table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            digests = table["digest"].to_numpy()
            if held_out:
                digests = digests[~held_out_mask(table["rank"].to_numpy(), held_out)]
            if fingerprint.startswith(hashlib.blake2b(digests.data, digest_size=16).hexdigest()):
                return table
    return None


def _is_edited(cached: pa.Table, inputs: Inputs) -> bool:
    """However a row renders, it keeps its prompt's hash, and what grows keeps its words."""
    examples, decode = inputs.training.examples, inputs.renderers["policy"].tokenizer.decode
    places, ranks = defaultdict(list), examples.numbers("rank")
    for index, row in enumerate(examples.numbers("row").tolist()):
        places[row].append(index)
    columns = cached.select(["row", "rank", "prompt_tokens", "ids"])
    for then in (row for batch in columns.to_batches() for row in batch.to_pylist()):
        if then["row"] not in places:
            continue
        if ranks[places[then["row"]][0]] != then["rank"]:
            return True
        now = [examples[index] for index in places[then["row"]]]
        ids = [[*one.prompt, *r.ids] for one in now for r in one.responses]
        said = then["ids"][then["prompt_tokens"] :]
        has_grown = sum(len(r.ids) for one in now for r in one.responses) >= len(said)
        if has_grown and inputs.casting.given.overlong == "drop":
            text = " ".join(map(decode, ids))
            if not all(word in text for word in re.findall(r"[^\W_]+", decode(said))):
                return True
    return False


@contextmanager
def _silence() -> Iterator[None]:
    logger = logging.getLogger("snugfit")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
