"""The one migration: all that a run needs whose checkpoints hold no date and no model identities.

The snugfit that wrote those had limits of 512 by default, guessed a file's encoding, took only a
layout's own columns, and rendered conversations with the stock template. Such a run keeps a
`legacy` in its metadata from then on. In order below: its options and state, the check of its
weights, whether its data is unchanged, which rows render anew, and how its files were read.
"""

import hashlib
import json
import logging
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.chat.conversation import as_messages, is_assistant
from snugfit.chat.examples import Message
from snugfit.config import TOKEN_LIMITS, Config, RowKind
from snugfit.config.load import flag
from snugfit.config.values import RowsInMemory, user_path
from snugfit.data.dataset import Examples
from snugfit.data.render import Renderer
from snugfit.data.splits import held_out_mask
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.job.adapting import unlearnt_tokens
from snugfit.job.prepare import Datasets, prepare_job
from snugfit.job.spec import JobSpec
from snugfit.layouts.interpreting import ParsedRow
from snugfit.layouts.records import Record, RefusedKeyError, UnusableRowError
from snugfit.models.weights import weight_paths
from snugfit.readers.delimited import StrayQuotesError
from snugfit.readers.reading import FileSettings, read_rows, settings_of
from snugfit.readers.rows import IGNORE, KNOWN_COLUMNS, Renames, Row, folded, parse_renames
from snugfit.readers.sources import File, find_source
from snugfit.readers.text import open_bytes
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.recorded import model_options
from snugfit.text import marked_encoding

log = logging.getLogger(__name__)

_SAMPLES = 256
_SAMPLE_BYTES = 4096
_COLUMNS_THEN = {
    *("prompt", "completion", "response", "text", "messages", "conversations", "question"),
    *("answer", "instruction", "input", "context", "output", "history", "chosen", "rejected"),
    *("margin", "label", "system", "tools", "human_ref_a", "human_ref_b", "labels"),
}
Entry = str | RowsInMemory


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's state, with a value for each key that an earlier snugfit did not write."""
    absent = dict.fromkeys(("date", "models", "legacy"))
    return absent | {"trained_tokens": [], "sound_rewards": [], "frozen": {}} | dict(state)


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
    if texts := algorithm.pretrain_data:
        algorithm = replace(algorithm, pretrain_data=as_first_read(texts))
    return replace(config, data=data, algorithm=algorithm)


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
        if old is None or (self._rows_left < earlier["rows"] and _has_long_rows(old)):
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
            if not _could_be_unchanged(spec, data, self._earlier, self._rows_left):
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
        if self._config.method == "online-dpo":
            yield "Prompts whose rewards are tied are now left out."

    def _trial(self, limits: Mapping[str, Any]) -> Datasets | None:
        """Also notes the keys that the run did not read, and that are now refused."""
        ignored = self.legacy["ignored"]
        while True:
            config = with_legacy(self._config, self.legacy | {"limits": limits})
            try:
                with _silence():
                    return prepare_job(config, self._ranks, self.day, (), is_legacy=True)[1]
            except InputError as error:
                cause = error.__cause__
                if not isinstance(cause, RefusedKeyError) or cause.key in ignored:
                    return None
                ignored.append(cause.key)


def check_sampled_weights(spec: JobSpec, state: Mapping[str, Any]) -> None:
    """Such a checkpoint has a digest of samples of each frozen role's files."""
    for role in spec.job.roles:
        if (then := state["frozen"].get(role.name)) is None:
            continue
        model = spec.sources[role.name].model
        files = weight_paths(model.base)
        if not role.trained and role.name in spec.adapters:
            files += spec.adapters[role.name].files()[:1]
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


def _has_long_rows(data: Datasets) -> bool:
    reports = (report for _, report in data.training.examples.reports)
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


def _could_be_unchanged(
    spec: JobSpec, data: Datasets, earlier: Mapping[str, Any], kept: int
) -> bool:
    """Whether the run's tokens may differ only because its rows are now read otherwise.

    It stored a digest of all its tokens and the number of its rows. The cache may hold more.
    `kept` is how many examples its old limits leave now.
    """
    config, examples = spec.config, data.training.examples
    if any(report.remarks for rows in data.trained for _, report in rows.reports):
        return True  # a remark may be about lines that were not taken for rows before
    anew = [*_rows_read_anew(config, spec.renderers["policy"])]
    if not anew:
        return False
    fraction = config.data.eval_fraction
    if len(examples.reports) == 1 and not data.pretraining:
        cached = _cached(earlier["data"], fraction)
        if cached is not None:
            return not _is_edited(*cached, spec, data, dict(anew))
    each = 2 if config.algorithm.rows == "labelled" else 1  # a pair gives KTO two examples
    most = each * sum(report.read - report.other_stages for _, report in examples.reports)
    # With other rows dropped, other rows are held out.
    is_near = bool(fraction) or abs(kept - earlier["rows"]) <= each * len(anew)
    return is_near and earlier["rows"] <= most


def _cached(fingerprint: str, held_out: float | None) -> tuple[pa.Table, int] | None:
    """The tokens that the run was trained on, and how many rows their file had."""
    for path in (cache_folder() / "data").glob("*.arrow"):
        with suppress(OSError, LookupError, TypeError, pa.ArrowException, InputError):
            reader = pa.ipc.open_file(pa.memory_map(str(path)))
            table = reader.read_all()
            digests = table["digest"].to_numpy()
            if held_out:
                digests = digests[~held_out_mask(table["rank"].to_numpy(), held_out)]
            if fingerprint == hashlib.blake2b(digests.data, digest_size=16).hexdigest():
                last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
                return table, json.loads(last.custom_metadata[b"report"])["read"]
    return None


def _is_edited(
    cached: pa.Table, read: int, spec: JobSpec, data: Datasets, anew: Mapping[int, Row]
) -> bool:
    """However a row renders, it keeps its prompt's hash, and its words come from somewhere."""
    examples, tokenizer = data.training.examples, spec.renderers["policy"].tokenizer
    if examples.reports[0][1].read != read:
        return True
    places, ranks, digests = _places(examples), examples.numbers("rank"), examples.numbers("digest")
    columns = cached.select(["row", "rank", "digest", "prompt_tokens", "ids"])
    for then in (row for batch in columns.to_batches() for row in batch.to_pylist()):
        if not (now := places.get(then["row"])) or then["digest"] in digests[now]:
            continue
        if then["row"] not in anew or then["rank"] != ranks[now[0]]:
            return True
        ids = [[*examples[i].prompt, *r.ids] for i in now for r in examples[i].responses]
        sources = [*map(tokenizer.decode, ids), anew[then["row"]], tokenizer.chat_template]
        old = array("i", then["ids"]).tolist()  # a cache holds them as a list or as bytes
        if not _are_in(tokenizer.decode(old[then["prompt_tokens"] :]), sources):
            return True
    return False


def _places(examples: Examples) -> dict[int, list[int]]:
    places = defaultdict(list)
    for index, row in enumerate(examples.numbers("row").tolist()):
        places[row].append(index)
    return places


def _are_in(words: str, sources: Sequence[object]) -> bool:
    text = " ".join(map(str, sources))
    return all(word in text for word in re.findall(r"[^\W_]+", words))


def _rows_read_anew(config: Config, renderer: Renderer) -> Iterator[tuple[int, Row]]:
    """With its number, each row of the training files that is not known to be as it was."""
    renames = parse_renames(config.data.columns)
    yield from _read_anew(config.data.data, config.algorithm.rows, renames, renderer)
    yield from _read_anew(config.algorithm.pretrain_data, "responses", (), renderer)


def _read_anew(
    entries: Sequence[str | RowsInMemory], kind: RowKind, renames: Renames, renderer: Renderer
) -> Iterator[tuple[int, Row]]:
    known = KNOWN_COLUMNS | {folded(theirs) for _, theirs in renames}
    for source in map(find_source, entries):
        rows = (row for part in source.parts for row in part.rows(known, lambda _: None))
        for number, row in islice(rows, source.rows):
            if not _is_as_it_was(row, kind, renames, renderer):
                yield number, row


def _is_as_it_was(row: Row, kind: RowKind, renames: Renames, renderer: Renderer) -> bool:
    try:
        reading = ParsedRow.of(row, kind, renames)
        record = reading.content(renderer.has_template)
        reading.for_method(record)
        names = reading.values.keys()
        return (
            names <= _COLUMNS_THEN
            and not ("chosen" in names and names & {"messages", "conversations"})
            and reading.completed(record, renderer.names_read) == record
            and (not any(record.messages()) or _renders_as_stock(record, kind, renderer))
        )
    except (InputError, UnusableRowError):
        return False


def _renders_as_stock(record: Record, kind: RowKind, renderer: Renderer) -> bool:
    if "strftime_now" in renderer.names_read or not all(map(_is_plain, record.messages())):
        return False
    prompt = as_messages(record.prompt or "", "user")
    asked = _stock(prompt, renderer, add_generation_prompt=True)
    if renderer.prompt(prompt) != asked or any(renderer.controls.spelt_in(m) for m in prompt):
        return False
    for completion in record.completions if kind != "prompts" else ():
        turns = as_messages(completion, "assistant")
        ids, (response,) = renderer.training(prompt, [turns])
        whole, trained = _stock([*prompt, *turns], renderer), [*ids, *response.ids]
        if response.forks or response.trained or ids != asked or whole[: len(trained)] != trained:
            return False
        # A turn ended at the first control token after its words, though the template had more.
        if renderer.tokenizer.convert_ids_to_tokens(trained[-2]) in renderer.controls.tokens:
            return False
    return True


def _is_plain(message: Message) -> bool:
    has_reasoning = is_assistant(message) and "think>" in message["content"]
    return len(message) == 2 and message["role"] != "tool" and not has_reasoning


def _stock(messages: list[Message], renderer: Renderer, **options: bool) -> list[int]:
    try:
        ids: Any = renderer.tokenizer.apply_chat_template(messages, return_dict=False, **options)
    except Exception:  # A template is a program, and may raise anything.
        return []
    start = renderer.start_id
    return ids if start is None or ids[:1] == [start] else [start, *ids]


def as_first_read(entries: Sequence[Entry], *, held_out: bool = False) -> tuple[Entry, ...]:
    """The sources, with the settings under which they give the rows that such a run trained on."""
    return tuple(new for entry in entries for new in _with_settings(entry, held_out))


def _with_settings(entry: Entry, held_out: bool) -> Iterator[Entry]:
    source = find_source(entry, held_out=held_out)
    files = [part for part in source.parts if isinstance(part, File)]
    guessed = {file: _guess(file.name) for file in files if file.settings.encoding is None}
    encodings = set(guessed.values()) - {"ascii"}
    if len(encodings) > 1 and source.rows is None and source.fraction is None:
        for file in files:
            yield from _with_settings(file.name, held_out)
        return
    encoding = min(encodings - {"utf-8"}, default=None)
    ending = f":encoding={encoding}" if encoding else ""
    if any(_has_stray_quotes(file, encoding) for file in files):
        ending += ":quoting=true"
    yield f"{entry}{ending}" if ending else entry


def _guess(name: str) -> str:
    """What the file was taken for, or "ascii" if no setting can change how it is read."""
    if "encoding" not in settings_of(name):
        return "ascii"
    with suppress(OSError, EOFError, zlib.error), open_bytes(user_path(name)) as file:
        if marked_encoding(start := file.read(4)):
            return "ascii"
        if (wide := json.detect_encoding(start)) != "utf-8":
            return wide
        file.seek(0)
        for line in file:
            if not line.isascii():
                return "utf-8" if line.decode(errors="ignore").encode() == line else "cp1252"
    return "ascii"


def _has_stray_quotes(file: File, encoding: str | None) -> bool:
    if file.settings.quoting is not None or "quoting" not in settings_of(file.name):
        return False
    settings = FileSettings(encoding=file.settings.encoding or encoding)
    try:
        for _ in read_rows(file.name, KNOWN_COLUMNS, settings):
            pass
    except InputError as error:  # any other fault is reported when the data is loaded
        return isinstance(error, StrayQuotesError)
    return False
