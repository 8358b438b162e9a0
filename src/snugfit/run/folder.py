"""The run folder: its options, its logs, and who may write to it."""

import errno
import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from snugfit.config import Config, ResourceOptions
from snugfit.errors import InputError
from snugfit.options import flatten, read_config_file
from snugfit.planner.plan import Plan
from snugfit.planner.units import format_size
from snugfit.run.files import flush, write_whole

# Options that may change between the starts of one run. The data is compared by its content.
_FREE_TO_CHANGE = {
    *(field.name for field in fields(ResourceOptions)),
    *("output", "steps", "epochs", "save_every", "eval_every", "eval_data", "data"),
    *("log_samples", "reward_timeout", "format_version"),
}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.plan = self.path / "plan.json"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.averaged_model = self.path / "model-ema"
        self._exported = self.path / "exported.json"
        self._shortage = self.path / "out-of-memory.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with its process, so a killed run never blocks the next."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(
                f"--output {self.path} cannot be written: {error.strerror}."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is using {self.path}.") from None
            except OSError as error:  # some network file systems have no locks
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            yield

    def check_same_run(self, config: Config) -> None:
        """Refuse to mix this run with other work in the folder."""
        has_results = self.model.exists() or any(self.checkpoints.glob("step-*"))
        stored = self._stored_options()
        if stored is None:
            if taken := [
                p.name
                for p in (self.config, self.model, self.metrics, self.checkpoints)
                if p.exists()
            ]:
                raise InputError(f"{self.path} holds a {taken[0]} that no snugfit run wrote there.")
            return
        differences = [
            f"{name}: {stored[name]!r} then, {value!r} now"
            for name, value in flatten(config).items()
            if name not in _FREE_TO_CHANGE and stored.get(name, value) != value
        ]
        if differences and has_results:
            raise InputError(
                f"{self.path} holds a run with other options ({'; '.join(differences)}). "
                "Use those to carry on, or another --output."
            )

    def check_disk(self, plan: Plan) -> None:
        own = (self.checkpoints, self.model, self.averaged_model)
        reusable = sum(file.stat().st_size for folder in own for file in folder.rglob("*"))
        free = shutil.disk_usage(self.path).free + reusable
        if free < plan.disk_bytes:
            raise InputError(
                f"Checkpoints and the model need {format_size(plan.disk_bytes)} in {self.path}, "
                f"and {format_size(free)} is free."
            )

    def begin(self, config: Config, plan: Plan, done: int) -> None:
        """Record the options and the plan, and drop log lines of steps that will run again."""
        write_whole(
            self.config, yaml.safe_dump(flatten(config), sort_keys=False, allow_unicode=True)
        )
        write_whole(self.plan, json.dumps(plan.as_json(), indent=2) + "\n")
        for log in (self.metrics, self.samples):
            if log.exists():
                with log.open("r+b") as file:
                    file.truncate(sum(len(line) for line, _ in _lines(log, done)))

    def append(self, figures: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> None:
        for log, lines in ((self.samples, samples), (self.metrics, [figures])):
            if lines:
                with log.open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(line) + "\n" for line in lines)

    def flush_logs(self) -> None:
        for log in (self.metrics, self.samples):
            if log.exists():
                flush(log)

    def read_metrics(self) -> list[dict[str, Any]]:
        return [line for _, line in _lines(self.metrics)] if self.metrics.exists() else []

    def exported_step(self) -> int | None:
        """The step that `model/` was written after."""
        if not (self._exported.exists() and self.model.exists()):
            return None
        return json.loads(self._exported.read_text())["step"]

    def note_export(self, step: int) -> None:
        write_whole(self._exported, json.dumps({"step": step}))
        self.clear_shortage()

    def shortage(self) -> tuple[int, int | None]:
        """How often the run has run out of memory since its last save, and its plan's peak then."""
        if not self._shortage.exists():
            return 0, None
        noted = json.loads(self._shortage.read_text())
        return noted["times"], noted["planned_bytes"]

    def note_shortage(self, times: int, planned_bytes: int) -> None:
        write_whole(self._shortage, json.dumps({"times": times, "planned_bytes": planned_bytes}))

    def clear_shortage(self) -> None:
        self._shortage.unlink(missing_ok=True)

    def _stored_options(self) -> dict[str, Any] | None:
        is_ours = self.config.exists() and self.config.read_bytes().startswith(b"format_version:")
        return read_config_file(self.config) if is_ours else None


def _lines(log: Path, last_step: float = float("inf")) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """A log's whole lines up to a step, raw and parsed. A kill may have left half a line."""
    with log.open("rb") as file:
        for raw in file:
            try:
                line = json.loads(raw)
            except ValueError:
                return
            if not raw.endswith(b"\n") or line["step"] > last_step:
                return
            yield raw, line
