"""Putting an export in its folder, so that a kill leaves the old model or the new one."""

import ctypes
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit.errors import InputError, SnugfitError
from snugfit.models.source import ADAPTER_CONFIG
from snugfit.run.files import flush
from snugfit.run.model_card import CARD
from snugfit.run.ownership import LOADED_FILES, Ledger, move_into

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(target: Path, ledger: Ledger) -> None:
    own = ledger.own_files(target)
    signs = (*LOADED_FILES, "*model*.bin", *([] if own else ["*.safetensors"]))
    _check_are_own([file for pattern in signs for file in target.glob(pattern)], own)


@contextmanager
def replacing(target: Path, ledger: Ledger) -> Iterator[Path]:
    """A folder whose files take the place of the run's own in `target` once all are written."""
    try:
        place = target.resolve()
        place.parent.mkdir(parents=True, exist_ok=True)
        beside, prefix = place.parent if _can_move(place, ledger) else place, f".{place.name}."
        for left in beside.glob(f"{glob.escape(prefix)}{'?' * 8}.partial"):  # by a kill
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(".partial", prefix, beside) as staging:
            folder = Path(staging, "model")
            folder.mkdir()
            yield folder
            _put(folder, place, ledger)
            flush(beside)
    except OSError as error:
        raise SnugfitError(f"{target} could not be written: {error.strerror or error}.") from error


def _can_move(target: Path, ledger: Ledger) -> bool:
    in_use = any(path.is_relative_to(target) for path in (Path.cwd(), ledger.run))
    is_fixed = in_use or target.is_mount() or not os.access(target.parent, os.W_OK)
    return not (target.exists() and is_fixed)


def _put(folder: Path, target: Path, ledger: Ledger) -> None:
    old = ledger.own_files(target)
    if (target / CARD).exists() and target / CARD not in old:
        (folder / CARD).unlink()
    new = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    _check_are_own([target / name for name in new if os.path.lexists(target / name)], old)
    for path in (*folder.rglob("*"), folder):
        flush(path)
    ledger.note(folder, target)

    if not target.exists():
        folder.rename(target)
    elif old and not folder.is_relative_to(target) and _link_others(target, folder, old):
        previous = _swap(folder, target)
        for file in old:
            (previous / file.relative_to(target)).unlink()
        move_into(previous, target)
    else:
        # A folder without its config is no model, so that goes first and comes last.
        for file in sorted(old, key=lambda file: file.name not in _CONFIGS):
            file.unlink()
        for name in sorted(new, key=lambda name: name.name in _CONFIGS):
            (target / name).parent.mkdir(exist_ok=True)
            (folder / name).rename(target / name)
        flush(target)


def _check_are_own(files: list[Path], own: list[Path]) -> None:
    if foreign := [file for file in files if file not in own]:
        raise InputError(
            f"{foreign[0].parent} holds a {foreign[0].name} that this run is not known to have "
            "written, or that has been changed since. Remove it, or choose another folder."
        )


def _link_others(source: Path, target: Path, own: list[Path]) -> bool:
    """Give the user's files a second name in `target`, if the file system allows."""
    try:
        for entry in source.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                (target / entry.name).mkdir(exist_ok=True)
                if not _link_others(entry, target / entry.name, own):
                    return False
            elif entry not in own:
                os.link(entry, target / entry.name, follow_symlinks=False)
        shutil.copymode(source, target)
    except OSError:
        return False
    return True


def _swap(folder: Path, target: Path) -> Path:
    """Returns where the old folder is now."""
    if _exchange(folder, target):
        return folder
    # As on NFS. A kill between these two leaves the old model whole, under a name that shows.
    previous = Path(tempfile.mkdtemp(prefix=f"{target.name}-replaced-", dir=target.parent))
    target.rename(previous)
    folder.rename(target)
    return previous


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, which Python's own `rename` cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0
