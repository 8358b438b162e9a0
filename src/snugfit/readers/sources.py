"""What an entry of `--data` stands for: files, a data set, or rows in memory."""

import glob
import hashlib
import io
import logging
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugfit.config.values import RowsInMemory, closest, convert, user_path
from snugfit.config.yaml_files import parse_yaml
from snugfit.errors import InputError, first_line
from snugfit.images.files import IMAGE_NAME
from snugfit.readers.arrow import from_columnar
from snugfit.readers.reading import SUFFIXES, FileSettings, format_suffix, read_rows, settings_of
from snugfit.readers.rows import NumberedRows, Row, as_row, check_bounds, row_error
from snugfit.readers.text import Warn
from snugfit.text import read_text

logger = logging.getLogger(__name__)

Entry = str | RowsInMemory

_SETTINGS: dict[str, type] = {"config": str, "split": str, "rows": int, "fraction": float}
_SETTINGS |= {"sheet": str, "encoding": str, "quoting": bool}
_SETTING = re.compile(r":(\w+)=")
_SPLIT_WORDS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_UNREAD_COMPRESSION = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FRONT_MATTER = re.compile(r"\s*(---.*?\n)---", re.DOTALL)
_MEDIA_FEATURE = re.compile(r"\b(Audio|Video|Pdf)\(")


@dataclass(frozen=True)
class File:
    name: str
    settings: FileSettings

    @property
    def folder(self) -> Path:
        return user_path(self.name).absolute().parent

    def identity(self, most_rows: int | None) -> object:
        try:
            with user_path(self.name).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}.") from error
        return digest, format_suffix(self.name), self.settings

    def rows(self, known: Set[str], warn: Warn) -> NumberedRows:
        return read_rows(self.name, known, self.settings, warn)


@dataclass(frozen=True)
class _Collection:
    """A list of rows, or a `datasets.Dataset`."""

    name: str
    items: Iterable[Any]
    folder: Path = field(default_factory=Path.cwd)

    def identity(self, most_rows: int | None) -> object:
        digest = hashlib.sha256()
        for number, row in islice(self.rows(frozenset(), logger.warning), most_rows):
            try:
                digest.update(pickle.dumps(row))
            except Exception as error:  # a value's own __reduce__ may raise anything
                cause = f"a value cannot be stored. {first_line(error)}"
                raise row_error(self.name, number, cause) from error
        return digest.hexdigest()

    def rows(self, known: Set[str], warn: Warn) -> NumberedRows:
        if not isinstance(self.items, list | tuple):
            yield from from_columnar(_plain_rows(self.items, self.name), self.name)
            return
        for number, item in enumerate(self.items, start=1):
            try:
                check_bounds(item)
                yield number, {key: _plain(value) for key, value in as_row(item).items()}
            except InputError as error:
                raise row_error(self.name, number, error) from error


Part = File | _Collection
"""Rows that are numbered together. Its `identity` changes whenever the first rows do.

Its images' paths are relative to its `folder`.
"""


class Source(NamedTuple):
    name: str
    parts: Sequence[Part]
    rows: int | None = None
    fraction: float | None = None


def find_source(entry: Entry, *, held_out: bool = False) -> Source:
    """`held_out` says which split is meant where the entry has several and names none."""
    if isinstance(entry, RowsInMemory):
        return Source(str(entry), [_Collection(str(entry), entry.rows)])
    name, settings = _parse(entry)
    rows, fraction = settings.pop("rows", None), settings.pop("fraction", None)
    if rows is not None and fraction is not None:
        raise InputError(f"{entry}: give rows= or fraction=, not both.")
    if (rows is not None and rows < 1) or (fraction is not None and not 0 < fraction <= 1):
        raise InputError(f"{entry}: rows= must be at least 1, and fraction= above 0 and at most 1.")
    parts = _parts(name, settings, _SPLIT_WORDS[1:] if held_out else _SPLIT_WORDS[:1])
    if settings:
        raise InputError(f"{entry}: {next(iter(settings))}= has no meaning for this source.")
    return Source(name, parts, rows, fraction)


def _plain(value: Any) -> Any:
    """pandas gives a column of lists as arrays of objects."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def _parse(entry: str) -> tuple[str, dict[str, Any]]:
    if os.path.lexists(entry):
        return entry, {}
    name, *rest = _SETTING.split(entry)
    settings = {}
    for key, value in zip(rest[::2], rest[1::2], strict=True):
        if key not in _SETTINGS:
            hint = closest(key, _SETTINGS) or f" Those are {', '.join(_SETTINGS)}."
            raise InputError(f"{entry}: a source has no setting {key}.{hint}")
        settings[key] = convert(value, _SETTINGS[key], f"{entry}: {key}=")
    try:
        io.TextIOWrapper(io.BytesIO(), settings.get("encoding", "utf-8"))
    except (LookupError, ValueError):
        raise InputError(
            f"{entry}: there is no encoding {settings['encoding']!r}. "
            "Use one of Python's names, such as cp1252, latin-1, gbk or utf-16-le."
        ) from None
    return name, settings


def _parts(name: str, settings: dict[str, Any], usual: Sequence[str]) -> list[Part]:
    """Removes the settings that it uses."""
    if not name or re.fullmatch(r"<.* in memory>", name):
        raise InputError(f"{name!r} names no data. Rows from Python must be given again.")
    path = user_path(name)
    if _is_data_set(name) or (path.is_dir() and "config" in settings):
        config, split = settings.pop("config", None), settings.pop("split", None)
        return [_open_data_set(name, config, split, usual)]
    if path.is_dir():
        files = _of_split(path, settings.pop("split", None), usual)
    elif path.is_file():
        files = [name]
    elif path.exists():
        raise InputError(f"{name} is a pipe or a device. Save its rows in a file first.")
    elif glob.has_magic(name):
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
        files = [match for match in matches if Path(match).is_file()]
        if not files:
            raise InputError(f"No file matches {name}.")
    else:
        raise InputError(f"Cannot read {name}: No such file or directory.")
    usable = {file: [key for key in settings_of(file) if key in settings] for file in files}
    used = {key: settings.pop(key) for key in {key for keys in usable.values() for key in keys}}
    return [File(file, FileSettings(**{key: used[key] for key in usable[file]})) for file in files]


def _files_in(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    found = [one for one in paths if not any(map(_NOT_DATA.match, one.relative_to(folder).parts))]
    files = [file for file in found if format_suffix(file.name) in SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no data files. Those end in {', '.join(SUFFIXES)}.")
    others = sorted(one for one in set(found) - set(files) if not IMAGE_NAME.search(one.name))
    for other in others:
        plain, is_packed = other.with_suffix(""), other.suffix.lower() in _UNREAD_COMPRESSION
        if is_packed and format_suffix(plain.name) in SUFFIXES and plain not in files:
            raise InputError(
                f"{other} holds rows, but of compressed files only .gz is read. Unpack it, or "
                f"choose the others with a pattern such as '{folder}/*{files[0].suffix}'."
            )
    if others:
        remark = "%s: %d of its %d files are in no known format and are left out, such as %s."
        logger.warning(remark, folder, len(others), len(found), others[0].name)
    return files


def _of_split(folder: Path, split: str | None, usual: Sequence[str]) -> list[str]:
    """A folder with train.jsonl and test.jsonl must not be trained on whole."""
    files = _files_in(folder)

    def named(word: str) -> list[str]:
        pattern = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
        return [str(file) for file in files if pattern.search(str(file.relative_to(folder)))]

    if split is None:
        present = [word for word in _SPLIT_WORDS if named(word)]
        if set(present) <= set(usual[:1]) or (len(present) == 1 and present[0] in usual):
            return [str(file) for file in files]
        split = next((word for word in usual if word in present), usual[0])
    chosen = named(split)
    if not chosen:
        raise InputError(
            f"No file in {folder} has {split!r} in its name. "
            f"Choose with {folder}:split=NAME, or take all with '{folder}/*'."
        )
    logger.info("%s: the %s split is %d of its %d files.", folder, split, len(chosen), len(files))
    return chosen


def _is_data_set(name: str) -> bool:
    """A saved data set, a copy of a hub repository, or a name that only the hub could know."""
    path = user_path(name)
    if path.is_dir():
        card = path / "README.md"
        return _is_saved(path) or (card.is_file() and b"\nconfigs:" in card.read_bytes())
    looks_local = path.exists() or format_suffix(name) in SUFFIXES
    return not looks_local and bool(_HUB_NAME.fullmatch(name))


def _open_data_set(
    name: str, config: str | None, split: str | None, usual: Sequence[str]
) -> _Collection:
    """Without a `split`, it is the first `usual` one."""
    import datasets  # here, since it is slow to import

    path = user_path(name)
    is_saved, card = _is_saved(path), path / "README.md"
    if is_saved and config is not None:
        raise InputError(f"{name} is a saved data set, so it has no config {config!r}.")
    text = read_text(card, str(card)) if card.is_file() and not is_saved else ""
    if front := _FRONT_MATTER.match(text):
        parse_yaml(front[1], str(card))  # the library would follow its aliases without end
    try:
        if is_saved:
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(str(path), config, split=split)
    except Exception as error:
        what = "does not load" if path.exists() else "is not a file, and the hub did not give it"
        cause = " ".join(str(error).split()[:60]) or first_line(error)
        raise InputError(f"{name} {what}. {cause}") from error
    if isinstance(loaded, dict):
        split = split or next((word for word in usual if word in loaded), None)
        if split not in loaded:
            raise InputError(
                f"{name} has the splits {', '.join(loaded)}. Choose one with {name}:split=NAME."
            )
        loaded = loaded[split]
    elif split is not None and is_saved:
        raise InputError(f"{name} is a single split, so split={split} has no meaning for it.")
    folder = path.absolute() if path.is_dir() else Path.cwd()
    return _Collection(f"{name}:split={split}" if split else name, loaded, folder)


def _plain_rows(data_set: Any, name: str) -> Iterator[Row]:
    for column, feature in data_set.features.items():
        if _MEDIA_FEATURE.search(repr(feature)):
            raise InputError(f"{name}: {column!r} holds media. Only text and images are read.")
    if data_set.format["type"] == "custom":  # its transform expects decoded images
        return iter(data_set)
    plain = data_set.with_format(None)  # a copy
    _leave_encoded(plain.info.features)
    return iter(plain)


def _leave_encoded(feature: Any) -> None:
    """The library would fetch a URL, and name no row for a damaged image."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif hasattr(feature, "feature"):
        _leave_encoded(feature.feature)
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_encoded(inner)


def _is_saved(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()
