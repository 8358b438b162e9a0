"""Checkpoints that become visible only when complete, and are verified before they are trusted."""

import json
import logging
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.config import KEPT_CHECKPOINTS
from snugfit.config.yaml_files import FORMAT_VERSION
from snugfit.distributed.ranks import Ranks
from snugfit.engine.optim.optimizer import Entry
from snugfit.errors import InputError, SnugfitError
from snugfit.run_dir.files import flush, write_whole, writing
from snugfit.run_dir.tensor_store import save_tensors

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_PARTIAL = ".partial"


@dataclass(frozen=True)
class SavedStep:
    folder: Path
    step: int
    state: dict[str, Any]
    """What is not a tensor."""


class CheckpointManager:
    """A run's checkpoints. All ranks call each method, and must see the same folder."""

    def __init__(self, folder: Path, ranks: Ranks, kept: int = KEPT_CHECKPOINTS) -> None:
        self._folder, self._ranks, self._kept = folder, ranks, kept

    def save(self, step: int, tensors: Mapping[str, Entry], state: dict[str, Any]) -> None:
        ranks, partial = self._ranks, self._folder / _PARTIAL
        try:
            ranks.on_leader(lambda: shutil.rmtree(partial, ignore_errors=True))
            save_tensors(tensors, partial, ranks)
            names = ranks.on_leader(lambda: sorted(file.name for file in partial.iterdir()))
            checksums = self._checksums(partial, names)
            if unread := [name for name in names if checksums[name] is None]:
                raise OSError(f"{unread[0]} cannot be read back")
            manifest = {"format_version": FORMAT_VERSION, "step": step, "files": checksums}
            ranks.on_leader(lambda: self._publish(partial, manifest | {"state": state}))
        except OSError as error:
            ranks.on_leader(lambda: shutil.rmtree(partial, ignore_errors=True))
            raise SnugfitError(
                f"The checkpoint of step {step} could not be written to {self._folder}: "
                f"{error.strerror or error}. Earlier checkpoints are untouched."
            ) from error

    def newest(self) -> SavedStep | None:
        """The newest sound checkpoint. None if there is none; an error if all are damaged."""
        damaged = []
        for _, folder in reversed(self._ranks.from_leader(_numbered(self._folder))):
            try:
                saved = self._verified(folder)
            except (OSError, ValueError, KeyError, TypeError) as error:
                damaged.append(f"{folder} is damaged ({error})")
                continue
            if (self._folder / _PARTIAL).exists():
                damaged.append("A later checkpoint was not written to the end")
            for message in damaged:
                log.warning("%s, so the checkpoint of step %d is used.", message, saved.step)
            return saved
        if damaged:
            raise InputError(
                f"No checkpoint can be used: {'; '.join(damaged)}. "
                "Restore one, or start again with another --output."
            )
        return None

    def of_step(self, step: int) -> SavedStep:
        folders = dict(_numbered(self._folder))
        if step not in folders:
            kept = f"Those kept are of steps {', '.join(map(str, folders))}." if folders else ""
            raise InputError(f"{self._folder} has no checkpoint of step {step}. {kept}".strip())
        try:
            return self._verified(folders[step])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folders[step]} is damaged ({error}).") from error

    def set_aside_from(self, step: int) -> int:
        """Keep those from this step on from being used. Returns the newest step left, or 0."""
        diverged = self._folder / "diverged"
        for number, folder in _numbered(self._folder) if self._ranks.leads else ():
            if number >= step:
                shutil.rmtree(diverged, ignore_errors=True)
                folder.rename(diverged)
        return self._ranks.from_leader(max(dict(_numbered(self._folder)), default=0))

    def _verified(self, folder: Path) -> SavedStep:
        manifest = json.loads(self._ranks.on_leader((folder / _MANIFEST).read_bytes))
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{folder} has format {version}, from a newer snugfit.")
        for name, checksum in self._checksums(folder, list(manifest["files"])).items():
            if checksum != manifest["files"][name]:
                raise ValueError(f"{name} is {'missing' if checksum is None else 'not as written'}")
        return SavedStep(folder, manifest["step"], manifest["state"])

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, int | None]:
        own = {name: _checksum(folder / name) for name in self._ranks.share(names)}
        return {name: value for part in self._ranks.gather(own) for name, value in part.items()}

    def _publish(self, partial: Path, manifest: Mapping[str, Any]) -> None:
        step = manifest["step"]
        write_whole(partial / _MANIFEST, json.dumps(manifest, indent=1))
        flush(partial)
        # Any from this step on were found damaged, or the run would have started from them.
        for number, folder in _numbered(self._folder):
            if number >= step:
                self._remove(folder)
        partial.rename(self._folder / f"step-{step:06d}")
        flush(self._folder)
        for _, folder in _numbered(self._folder)[: -self._kept]:
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """Out of sight first, so that an interruption leaves no half of a checkpoint."""
        doomed = self._folder / ".removed"
        shutil.rmtree(doomed, ignore_errors=True)
        if manifest := _manifest(folder):
            own = {*manifest["files"], _MANIFEST}
            for entry in [entry for entry in folder.iterdir() if entry.name not in own]:
                kept = self._folder / f"kept-from-{folder.name}"
                kept.mkdir(exist_ok=True)
                shutil.move(entry, kept / entry.name)
                log.info("snugfit did not write %s, so it has moved to %s.", entry, kept)
        shutil.rmtree(folder.rename(doomed))


def amend_checkpoints(checkpoints: Path, metadata: Mapping[str, Any]) -> None:
    """Put this metadata into the state of every checkpoint."""
    for _, folder in _numbered(checkpoints):
        if manifest := _manifest(folder):
            manifest["state"] |= metadata
            with writing(checkpoints):
                write_whole(folder / _MANIFEST, json.dumps(manifest, indent=1))


def newest_state(checkpoints: Path) -> dict[str, Any]:
    """The state in the newest manifest that can be read. Its tensors are not verified."""
    manifests = (_manifest(folder) for _, folder in reversed(_numbered(checkpoints)))
    return next((manifest["state"] for manifest in manifests if manifest), {})


def _numbered(checkpoints: Path) -> list[tuple[int, Path]]:
    named = ((folder.name.removeprefix("step-"), folder) for folder in checkpoints.glob("step-*"))
    return sorted((int(step), folder) for step, folder in named if step.isdigit())


def _manifest(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format_version"] == FORMAT_VERSION and {"files", "state"} <= manifest.keys():
            return manifest
    return None


def _checksum(path: Path) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        checksum = 0
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
        return checksum
    return None
