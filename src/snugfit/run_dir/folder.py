"""The run folder: its options, its logs, and who may write to it."""

import errno
import fcntl
import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from snugfit.config import Config
from snugfit.config.values import user_path
from snugfit.config.yaml_files import read_config_file
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.planner.plan import Plan
from snugfit.planner.units import format_size
from snugfit.run_dir.checkpoints import newest_state
from snugfit.run_dir.files import flush, read_record, write_whole, writing
from snugfit.run_dir.oom import OomRetries
from snugfit.run_dir.recorded import differences, published_options, recorded_options
from snugfit.run_dir.replacing import retire
from snugfit.run_dir.signals import undone_in_forks

logger = logging.getLogger(__name__)

BEST_MODEL, BEST_RECORD = "model-best", "best.json"
_SECONDS_TO_APPEAR = 90  # NFS can remember for a minute that a name was not there
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = " The run's checkpoints are untouched, and the same command carries on."


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.name = self.path.resolve().name
        self.config = self.path / "config.yaml"
        self.plan = self.path / "plan.json"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.eval_samples = self.path / "eval_samples.jsonl"
        self.evaluation = self.path / "eval.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.wandb_id = self.path / "wandb-id"
        self._peaks = self.path / "peaks.json"
        self._rows = self.path / "rows.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.averaged_model = self.path / "model-ema"
        self.best_model = self.path / BEST_MODEL
        self._exported = self.path / "exported.json"
        self._origin = self.path / "started-in.json"
        self.oom_retries = OomRetries(self.path / "out-of-memory.json")
        self._logs = (self.metrics, self.samples, self.eval_samples)
        self._results = (self.model, self.averaged_model)
        self._writing = partial(writing, self.path, _ADVICE)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with its process, so a killed run never blocks the next."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"--output {self.path} cannot be written: {error.strerror}.") from None
        with lock, undone_in_forks(lock.close):  # a lock lasts until every process has closed it
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is using {self.path}.") from None
            except OSError as error:  # some network file systems have no locks
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            for staging in self.path.glob(".model*.partial"):  # of an export that was killed
                shutil.rmtree(staging, ignore_errors=True)
            yield

    def check_shared(self, ranks: Ranks) -> None:
        """Each machine writes its part of a checkpoint, so all must see the leader's folder."""
        if ranks.per_machine == ranks.size:
            return
        mark = self.path / ranks.from_leader(f".seen-{uuid.uuid4().hex}")
        ranks.on_leader(mark.touch)
        give_up = time.monotonic() + _SECONDS_TO_APPEAR
        while not (seen := mark.exists()) and time.monotonic() < give_up:
            time.sleep(0.1)
        answers = ranks.gather(seen)
        ranks.on_leader(mark.unlink)
        if not all(answers):
            raise InputError(
                f"Rank {answers.index(False)} does not see the folder that rank 0 sees at "
                f"{self.path}. --output must be on a file system that all machines share."
            )

    def check_same_run(self, config: Config, excused: Collection[str]) -> None:
        """Refuse to mix this run with other work in the folder. `excused` options may differ."""
        has_results = self.model.exists() or any(self.checkpoints.glob("step-*"))
        has_results = has_results or bool((self.best() or {}).get("step"))
        stored = self.stored_options()
        if stored is None and self._has_lost_config() and not has_results:
            return
        if stored is None:
            own = [self.config, self.plan, *self._logs, self.checkpoints, self.best_model]
            own += [self.report, self._peaks, self._rows, self._exported, *self._results]
            if taken := [p.name for p in (*own, *map(_previous, self._results)) if p.exists()]:
                raise InputError(f"{self.path} holds a {taken[0]} that no snugfit run wrote there.")
            return
        changed = "; ".join(differences(stored, self.started_in(), config, excused))
        if changed and has_results:
            raise InputError(
                f"{self.path} holds a run with other options ({changed}). "
                "Use those to carry on, or another --output."
            )

    def check_disk(self, plan: Plan) -> None:
        replaced = (*self.checkpoints.rglob("*"), *self.best_model.glob("*.safetensors"))
        reusable = sum(file.stat().st_size for file in replaced)
        free = shutil.disk_usage(self.path).free + reusable
        if free < plan.disk_bytes:
            raise InputError(
                f"Checkpoints and the model need {format_size(plan.disk_bytes)} in {self.path}, "
                f"and {format_size(free)} is free."
            )

    def begin(self, config: Config, plan: Plan, account: Sequence[str], done: int) -> None:
        """Record the options, plan and rows, and drop log lines of steps that will run again."""
        options = yaml.safe_dump(recorded_options(config), sort_keys=False, allow_unicode=True)
        with self._writing():
            write_whole(self.config, options)
            write_whole(self._origin, json.dumps({"directory": str(Path.cwd())}))
            write_whole(self.plan, json.dumps(plan.as_json(), indent=2) + "\n")
            write_whole(self._rows, json.dumps({"account": account}, indent=2))
            self._peaks.unlink(missing_ok=True)  # they were measured under another plan
            for log in filter(Path.exists, self._logs):
                os.truncate(log, sum(len(line) for line, _ in _lines(log, done)))

    def append(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> None:
        self._append(self.samples, samples)
        self._append(self.metrics, [metrics])

    def append_eval_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        self._append(self.eval_samples, samples)

    def _append(self, log: Path, lines: Sequence[Mapping[str, Any]]) -> None:
        if lines:
            with self._writing(), log.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

    def flush_logs(self) -> None:
        with self._writing():
            for path in filter(Path.exists, (*self._logs, self.path)):
                flush(path)

    def read_metrics(self) -> list[dict[str, Any]]:
        return [line for _, line in _lines(self.metrics)]

    def read_samples(self) -> Iterator[dict[str, Any]]:
        return (line for _, line in _lines(self.samples))

    def read_eval_samples(self) -> Iterator[dict[str, Any]]:
        return (line for _, line in _lines(self.eval_samples))

    def best(self) -> dict[str, Any] | None:
        """The step, metric and value of the evaluation whose weights `model-best/` holds."""
        return read_record(self.best_model / BEST_RECORD, "step", "metric", "value", "basis")

    def write_peaks(self, peaks: Mapping[str, int]) -> None:
        if peaks != self.read_peaks():
            with self._writing():
                write_whole(self._peaks, json.dumps(peaks))

    def read_peaks(self) -> dict[str, int]:
        """The bytes that the phases of `plan.json` were measured to take."""
        return read_record(self._peaks) or {}

    def exported(self) -> dict[str, Any] | None:
        """The step that `model/` was written after, and the metadata of its run."""
        if not (self._exported.exists() and self.model.exists()):
            return None
        if metadata := read_record(self._exported, "step", nullable="legacy"):
            return metadata
        return {"step": max((line["step"] for line in self.read_metrics()), default=0)}

    def stored_metadata(self) -> dict[str, Any]:
        """What earlier starts stored about the data and the models. Empty if there were none."""
        metadata = newest_state(self.checkpoints) or self.exported() or {}
        return metadata if "data" in metadata else {}

    def set_results_aside(self) -> None:
        """Before more steps: `model/` is only ever the result of the run's last step."""
        self.drop_previous_results()
        with self._writing():
            for result in filter(Path.exists, self._results):
                if (previous := _previous(result)).exists():
                    previous.rename(previous.with_name(f"{previous.name}-{uuid.uuid4().hex[:6]}"))
                result.rename(previous)
            self._exported.unlink(missing_ok=True)

    def announce_export(self, metadata: Mapping[str, Any]) -> None:
        """This counts only once `model/` has appeared, so the run finishes in one rename."""
        self.set_results_aside()
        self.flush_logs()
        with self._writing():
            write_whole(self._exported, json.dumps(metadata))

    def drop_previous_results(self) -> None:
        """What the user kept with a result goes to the one that has taken its place."""
        for result in filter(Path.exists, self._results):
            with self._writing():
                retire(self.path, _previous(result), result)
            if _previous(result).exists():
                logger.info("Files that you changed in the model are in %s.", _previous(result))

    def stored_options(self) -> dict[str, Any] | None:
        if self._has_lost_config():
            options = self.stored_metadata().get("options")
            return options and {k: v for k, v in options.items() if k != "format_version"}
        is_ours = self.config.is_file() and b"format_version:" in self.config.read_bytes()
        return read_config_file(self.config) if is_ours else None

    def _has_lost_config(self) -> bool:
        """A crash leaves a file empty or, on some file systems, full of zeros."""
        is_there = self._origin.exists() and self.config.is_file()
        return is_there and not self.config.read_bytes().strip(b"\0")

    def require_options(self) -> dict[str, Any]:
        if (options := self.stored_options()) is None:
            raise InputError(f"{self.path} is not a run folder: it lacks snugfit's config.yaml.")
        return options

    def read_account(self) -> list[str]:
        """For each file of the data, how many rows were kept, dropped and cut."""
        return (read_record(self._rows, "account") or {}).get("account", [])

    def public_options(self) -> dict[str, Any]:
        """For the model card, the report and trackers."""
        return published_options(self.require_options(), self.started_in())

    def started_in(self) -> Path:
        """The directory that the paths among the stored options are relative to."""
        origin = read_record(self._origin, "directory")
        return self.path / origin["directory"] if origin else Path()

    @contextmanager
    def minding_space(self) -> Iterator[None]:
        """Whichever write meets a full disk, the run ends with a message."""
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            with writing(error.filename or "A file", _ADVICE):
                raise


def _previous(result: Path) -> Path:
    return result.with_name(f"{result.name}-previous")


def _lines(log: Path, last_step: float = float("inf")) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """A log's whole lines up to a step, raw and parsed. A kill may have left half a line."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError), log.open("rb") as file:
        for raw in file:
            line = json.loads(raw)
            if not raw.endswith(b"\n") or line["step"] > last_step:
                return
            yield raw, line
