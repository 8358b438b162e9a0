"""TensorBoard and Weights & Biases, read back with their own libraries. W&B stays offline."""

import sys
import time
from pathlib import Path

import pytest

from snugfit.errors import InputError
from snugfit.reporting import tracking

from support.jobs import job_options, train
from support.runs import contents, interrupted, metrics, run_on


def test_tensorboard_has_each_step_once_after_a_resume_on_other_ranks(tiny, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = job_options("sft", tiny(), tmp_path, steps=5, save_every=2, track="tensorboard")
    interrupted(1, "sft", options, 4)
    time.sleep(1)  # as any new command would take: TensorBoard orders files by their second
    run = run_on(2, "sft", options)
    losses = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in losses] == [1, 2, 3, 4, 5]
    assert [event.value for event in losses] == pytest.approx([m["loss"] for m in metrics(run)])


def test_wandb_carries_on_one_run_and_is_sent_no_key_or_local_path(tiny, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    key = "5" * 40
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": key}
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        settings[name] = str(tmp_path)
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sys, "argv", ["snugfit", "train", "--openai-key", "hush"])
    started, stock = [], wandb.init

    def init(**arguments):
        run = stock(**arguments)
        started.append((run.id, run.config["batch_size"], logged := []))
        log = run.log
        run.log = lambda line: (log(line), logged.append(line))
        return run

    monkeypatch.setattr(wandb, "init", init)
    options = job_options("sft", tiny(), tmp_path, steps=3, save_every=1, track="wandb")
    try:
        interrupted(1, "sft", options, 3)
        run = run_on(1, "sft", options)
    finally:
        wandb.teardown()
    assert [each[:2] for each in started] == [((run / "wandb-id").read_text(), 4)] * 2
    sent = [(line["step"], line["loss"]) for *_, logged in started for line in logged]
    assert sent == [(line["step"], line["loss"]) for line in metrics(run)]
    queued = [file.read_bytes() for file in tmp_path.glob("wandb/off*/*.wandb")]
    assert queued and all(b"grad_norm" in content for content in queued)
    for private in ("hush", str(tmp_path), sys.executable):
        assert not any(private.encode() in content for content in queued)
    assert not any(key.encode() in content for content in contents(run).values())


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_says_how_to_install_it(name, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        train("sft", tiny(), tmp_path, track=name)
    assert not Path(tmp_path, "run").exists()


def test_a_tracker_that_fails_costs_no_step(tiny, tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboard")

    def fail(*_):
        raise ConnectionError("gone")

    monkeypatch.setattr(tracking._TensorBoard, "record", fail)
    assert len(train("sft", tiny(), tmp_path, track="tensorboard").metrics) == 2
    assert caplog.text.count("tensorboard gets no more metrics. ConnectionError: gone") == 1
