"""Copying each step's metrics to TensorBoard and Weights & Biases, if the user asks for that."""

import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from snugfit.errors import InputError, first_line
from snugfit.run_dir.files import write_whole
from snugfit.run_dir.folder import RunFolder

log = logging.getLogger(__name__)


class _TensorBoard:
    def __init__(self, folder: RunFolder, options: Mapping[str, Any], logged: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint run again, so their earlier metrics are hidden.
        self._writer = SummaryWriter(str(folder.tensorboard), purge_step=logged + 1)
        self.close = self._writer.close

    def record(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()


class _WeightsAndBiases:
    """Its own environment variables choose the account, the project and where its files go."""

    def __init__(self, folder: RunFolder, options: Mapping[str, Any], logged: int) -> None:
        import wandb

        if not (logged and folder.wandb_id.exists() and folder.wandb_id.stat().st_size):
            write_whole(folder.wandb_id, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "snugfit"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=folder.wandb_id.read_text(),
            config=dict(options),
            resume="allow",
            reinit="create_new",
            # Left alone, it sends the command line with any key in it, paths and the host's name.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False, host=""
            ),
        )
        # Its own step counter cannot go back, and a resumed run's may.
        self._run.define_metric("*", step_metric="step")
        self.close = self._run.finish

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})


_Tracker = _TensorBoard | _WeightsAndBiases
_KINDS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        # A folder of logs with that name is found too, but has no origin.
        if getattr(find_spec(name), "origin", None) is None:
            raise InputError(f"--track {name} needs the {name} extra: run `pip install {name}`.")


class Trackers:
    """A run's trackers. One that cannot start is an error; one that fails later is dropped."""

    def __init__(self) -> None:
        self._open: dict[str, _Tracker] = {}

    def open(self, folder: RunFolder, options: Mapping[str, Any], logged: int) -> None:
        """`logged` is the last step that an earlier start of this run has recorded for good."""
        for name in dict.fromkeys(options["track"]):
            try:
                self._open[name] = _KINDS[name](folder, options, logged)
            except Exception as error:
                raise InputError(f"--track {name} could not start. {first_line(error)}") from error

    def record(self, line: Mapping[str, Any]) -> None:
        values = {k: v for k, v in line.items() if k != "step" and v is not None}
        for name, tracker in list(self._open.items()):
            try:
                tracker.record(line["step"], values)
            except Exception as error:
                del self._open[name]
                log.warning("%s gets no more metrics. %s", name, first_line(error))

    def close(self) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close()
            except Exception as error:
                log.warning("%s may lack the last metrics. %s", name, first_line(error))
