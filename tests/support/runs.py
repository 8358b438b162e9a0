"""Whole runs on one or more CPU ranks, and what they leave in their folder."""

import json
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from snugfit.config.load import build_config
from snugfit.errors import SnugfitError
from snugfit.launch.rank import run_rank
from snugfit.methods.registry import find_method
from snugfit.reporting.observer import Observer
from snugfit.training.trainer import Trainer

from support.groups import on_ranks
from support.jobs import build_trainer

_MEASURED = ("step_seconds", "seconds/", "peak_bytes", "planned_bytes")


@pytest.fixture(autouse=True)
def only_the_cpu(monkeypatch):
    """These tests compare bits and count ranks, so a GPU that happens to be there stays out."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def config_of(method, options):
    return build_config(method, find_method(method).Options, options)


def trainer_on(ranks, method, options):
    changes = {name: value for name, value in options.items() if name != "model"}
    return build_trainer(method, options["model"], Path(options["output"]).parent, ranks, **changes)


def run_on(size, method, options, fault=None, observer=Observer):
    """Raises the error of all ranks. `fault(ranks)` is a context manager around each one's run."""
    errors = on_ranks(size, attempt, method, options, fault, observer)
    assert len({repr(error) for error in errors}) == 1, f"the ranks disagree: {errors}"
    if errors[0] is not None:
        raise errors[0]
    return Path(options["output"])


def attempt(ranks, method, options, fault=None, observer=Observer):
    try:
        with fault(ranks) if fault else nullcontext():
            run_rank(config_of(method, options), ranks, observer)
    except SnugfitError as error:
        return error
    return None


def failing_at(step):
    """Also proves that a resumed run does not go back to that step."""

    @contextmanager
    def fault(_):
        stock = Trainer.step

        def failing(trainer, number):
            if number == step:
                raise SnugfitError("interrupted")
            return stock(trainer, number)

        with patch.object(Trainer, "step", failing):
            yield

    return fault


def interrupted(size, method, options, step):
    with pytest.raises(SnugfitError, match="interrupted"):
        run_on(size, method, options, failing_at(step))
    return Path(options["output"])


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def metrics(run):
    """Less the figures of time and memory, which no two runs share."""
    lines = read_lines(Path(run, "metrics.jsonl"))
    return [{k: v for k, v in line.items() if not k.startswith(_MEASURED)} for line in lines]


def checkpoints(run):
    return sorted(Path(run, "checkpoints").glob("step-*"))


def saved_steps(run):
    return [int(folder.name.removeprefix("step-")) for folder in checkpoints(run)]


def saved_tensors(run):
    """The newest checkpoint, as PyTorch's own reader sees it."""
    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(checkpoints(run)[-1], Path(folder, "whole"))
        return torch.load(Path(folder, "whole"), weights_only=True)


def exported(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def assert_same_run(ours, theirs):
    """To the last bit: logs, the last checkpoint, and the exported weights."""
    assert metrics(ours) == metrics(theirs)
    assert read_lines(Path(ours, "samples.jsonl")) == read_lines(Path(theirs, "samples.jsonl"))
    torch.testing.assert_close(saved_tensors(ours), saved_tensors(theirs), rtol=0, atol=0)
    states = [
        json.loads((checkpoints(run)[-1] / "manifest.json").read_text())["state"]
        for run in (ours, theirs)
    ]
    for part in ("method", "loss_scales"):
        assert states[0][part] == states[1][part]
    weights = [exported(Path(run, "model")) for run in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
