"""Which exported files a run wrote. It removes no others, nor one that has been edited since."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from snugfit.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from snugfit.run.files import flush
from snugfit.run.model_card import CARD, is_our_card

RESULTS = ("model", "model-ema", "model-previous", "model-ema-previous")
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_WHOLE_FILES = (
    *("config.json", "generation_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
LOADED_FILES = (*_WHOLE_FILES, *_ADAPTER_FILES, *_TOKENIZER_FILES)
"""What an export may hold, and a stock loader picks up."""

_PIECES = 64
_PIECE_BYTES = 1 << 20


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
        """A run that finished before ledgers were kept has its files known by their names."""
        if any(line.partition(" ")[2].startswith("model/") for line in self._lines()):
            return []
        lines = []
        for folder in (self.run / name for name in RESULTS):
            # An export is one or the other, so a model beside an adapter is the user's merge.
            names = _ADAPTER_FILES if (folder / ADAPTER_CONFIG).exists() else _WHOLE_FILES
            files = [file for name in (*names, *_TOKENIZER_FILES) for file in folder.glob(name)]
            card = folder / CARD
            if card.is_file() and is_our_card(card) and card.read_bytes().endswith(b"```\n"):
                files.append(card)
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
    """Of all of a small file, and of evenly spaced pieces of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            file.seek(offset)
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()[:32]
