"""Putting an export in its folder, so that a kill leaves the old model or the new one.

A run removes only files that it wrote, and none that has been edited since.
"""

import ctypes
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snugfit.errors import InputError
from snugfit.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from snugfit.run_dir.files import flush, spaced_pieces, writing
from snugfit.run_dir.model_card import CARD, is_our_card

RESULTS = ("model", "model-ema", "model-previous", "model-ema-previous")
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_WHOLE_FILES = (
    *("config.json", "generation_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Ledger:
    """A run's `written.txt`, with a digest and a path on each line. It is only ever added to."""

    def __init__(self, run: Path) -> None:
        self.run = run.resolve()
        self._path = self.run / "written.txt"

    def note(self, folder: Path, target: Path) -> None:
        """Call before the files in `folder` go to `target`."""
        lines = [*self._unlisted_results(), *self._describe(_files(folder), folder, target)]
        # Exporting needs no right to write to the run. Its export then counts as someone else's.
        if os.access(self.run, os.W_OK):
            with self._path.open("ab") as file:
                file.write(os.fsencode("".join(f"\n{line}" for line in lines)))
            flush(self._path)

    def own_files(self, folder: Path) -> list[Path]:
        lines, place = {*self._lines(), *self._unlisted_results()}, self._place(folder)
        paths = {line.partition(" ")[2] for line in lines}
        listed = (folder / path.removeprefix(place) for path in paths if path.startswith(place))
        files = [file for file in listed if file.is_file()]
        described = self._describe(files, folder, folder)
        return [file for file, line in zip(files, described, strict=True) if line in lines]

    def _lines(self) -> list[str]:
        return os.fsdecode(self._path.read_bytes()).split("\n") if self._path.exists() else []

    def _place(self, folder: Path) -> str:
        """The run's results share one name, since they are renamed while it is extended."""
        if folder.name in RESULTS and folder.parent.resolve() == self.run:
            return "model/"
        folder = folder.resolve()
        return f"{folder.relative_to(self.run) if folder.is_relative_to(self.run) else folder}/"

    def _describe(self, files: Iterable[Path], folder: Path, target: Path) -> list[str]:
        place = self._place(target)
        return [f"{_digest(file)} {place}{file.relative_to(folder)}" for file in files]

    def _unlisted_results(self) -> list[str]:
        """If the ledger is missing, a result's files are known by their names."""
        if any(line.partition(" ")[2].startswith("model/") for line in self._lines()):
            return []
        lines = []
        for folder in (self.run / name for name in RESULTS):
            # An export is one or the other, so a model beside an adapter is the user's merge.
            names = _ADAPTER_FILES if (folder / ADAPTER_CONFIG).exists() else _WHOLE_FILES
            files = [file for name in (*names, *_TOKENIZER_FILES) for file in folder.glob(name)]
            files += filter(is_our_card, [folder / CARD])
            lines += self._describe(files, folder, folder)
        return lines


def retire(run: Path, previous: Path, result: Path) -> None:
    """Delete what `run` wrote in `previous`, and move the rest to `result` where it has room."""
    if not previous.is_dir():
        return
    ledger = Ledger(run)
    for file in ledger.own_files(previous):
        file.unlink()
    if (previous / CARD).exists() and result / CARD in ledger.own_files(result):
        (previous / CARD).replace(result / CARD)
    move_into(previous, result)


def move_into(source: Path, target: Path) -> None:
    """Overwrites nothing: `source` stays, with any file whose name another has in `target`."""
    for entry in list(source.iterdir()):
        place = target / entry.name
        if entry.is_dir() and not entry.is_symlink() and place.is_dir():
            move_into(entry, place)
        elif not os.path.lexists(place):
            entry.rename(place)
        elif os.path.samestat(entry.lstat(), place.lstat()):
            entry.unlink()
    with suppress(OSError):
        source.rmdir()


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _digest(path: Path) -> str:
    digest = hashlib.sha256(str(path.stat().st_size).encode())
    for piece in spaced_pieces(path, 64, 1 << 20):
        digest.update(piece)
    return digest.hexdigest()[:32]


def check_replaceable(target: Path, ledger: Ledger) -> None:
    own = ledger.own_files(target)
    loaded = (*_WHOLE_FILES, *_ADAPTER_FILES, *_TOKENIZER_FILES)  # by a stock loader
    signs = (*loaded, "*model*.bin", *([] if own else ["*.safetensors"]))
    _check_are_own([file for pattern in signs for file in target.glob(pattern)], own)


@contextmanager
def replacing(target: Path, ledger: Ledger) -> Iterator[Path]:
    """A folder whose files take the place of the run's own in `target` once all are written."""
    with writing(target):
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


def _can_move(target: Path, ledger: Ledger) -> bool:
    in_use = any(path.is_relative_to(target) for path in (Path.cwd(), ledger.run))
    is_fixed = in_use or target.is_mount() or not os.access(target.parent, os.W_OK)
    return not (target.exists() and is_fixed)


def _put(folder: Path, target: Path, ledger: Ledger) -> None:
    old = ledger.own_files(target)
    if (target / CARD).exists() and target / CARD not in old:
        (folder / CARD).unlink()
    new = [path.relative_to(folder) for path in _files(folder)]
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
    with suppress(OSError):
        for entry in source.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                (target / entry.name).mkdir(exist_ok=True)
                if not _link_others(entry, target / entry.name, own):
                    return False
            elif entry not in own:
                os.link(entry, target / entry.name, follow_symlinks=False)
        shutil.copymode(source, target)
        return True
    return False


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
