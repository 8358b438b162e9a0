"""Data sets of the `datasets` library. It is slow to import, so only these sources do."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from snugfit.config.values import user_path
from snugfit.config.yaml_files import parse_yaml
from snugfit.data.reading import SUFFIXES, format_suffix
from snugfit.data.rows import Row
from snugfit.errors import InputError, first_line
from snugfit.text import read_text

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FRONT_MATTER = re.compile(r"\s*(---.*?\n)---", re.DOTALL)
_MEDIA_FEATURE = re.compile(r"\b(Image|Audio|Video|Pdf)\(")


def is_data_set(name: str) -> bool:
    """A saved data set, a copy of a hub repository, or a name that only the hub could know."""
    path = user_path(name)
    if path.is_dir():
        card = path / "README.md"
        return _is_saved(path) or (card.is_file() and b"\nconfigs:" in card.read_bytes())
    looks_local = path.exists() or format_suffix(name) in SUFFIXES
    return not looks_local and bool(_HUB_NAME.fullmatch(name))


def open_data_set(
    name: str, config: str | None, split: str | None, usual: Sequence[str]
) -> tuple[str, Any]:
    """A name for messages, and the data set. Without a `split`, it is the first `usual` one."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{name} is not a file, and data sets need a package: pip install datasets."
        ) from error
    path = user_path(name)
    if _is_saved(path) and config is not None:
        raise InputError(f"{name} is a saved data set, so it has no config {config!r}.")
    card = path / "README.md"
    if (
        card.is_file()
        and not _is_saved(path)
        and (front := _FRONT_MATTER.match(read_text(card, str(card))))
    ):
        parse_yaml(front[1], str(card))  # the library would follow its aliases without end
    try:
        if _is_saved(path):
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
    elif split is not None and _is_saved(path):
        raise InputError(f"{name} is a single split, so split={split} has no meaning for it.")
    return (f"{name}:split={split}" if split else name), loaded


def plain_rows(data_set: Any, name: str) -> Iterator[Row]:
    for column, feature in data_set.features.items():
        if _MEDIA_FEATURE.search(repr(feature)):
            raise InputError(f"{name}: {column!r} holds images or other media. Only text is read.")
    has_transform = data_set.format["type"] == "custom"
    return iter(data_set if has_transform else data_set.with_format(None))


def _is_saved(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()
