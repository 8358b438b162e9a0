"""A crash can leave a small file empty, disks fill up, and people keep their own files in a run."""

import errno
import logging
import resource
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from snugfit import InputError, SnugfitError
from snugfit.run_dir import oom
from snugfit.training.trainer import Trainer

from support.jobs import job_options
from support.runs import (
    assert_same_run,
    checkpoints,
    contents,
    failing_at,
    interrupted,
    metrics,
    run_on,
)
from support.tiny import edit_json

RECORDS = ("exported.json", "started-in.json", "peaks.json", "rows.json", "out-of-memory.json")


@pytest.fixture
def options(tiny, tmp_path):
    return job_options("sft", tiny(), tmp_path, save_every=1)


@pytest.mark.parametrize("left", [b"", b"\0\0\0", b'{"st', b"[]"])
def test_a_run_with_damaged_records_is_extended_as_if_they_were_whole(
    left, options, tmp_path, caplog
):
    run = run_on(1, "sft", options)
    for name in (*RECORDS, "plan.json"):
        (run / name).write_bytes(left)
    run_on(1, "sft", options | {"steps": 3}, failing_at(2))
    for name in ("exported.json", "started-in.json", "out-of-memory.json"):
        assert caplog.text.count(f"{name} is empty or damaged") == 1
    whole = run_on(1, "sft", options | {"steps": 3, "output": str(tmp_path / "whole")})
    assert_same_run(run, whole)


@pytest.mark.parametrize("save_every", [0, 1])
def test_a_finished_run_with_an_empty_record_keeps_its_model(save_every, options, caplog):
    caplog.set_level("INFO", "snugfit")
    options |= {"save_every": save_every}
    run = run_on(1, "sft", options)
    model = contents(run / "model")
    (run / "exported.json").write_bytes(b"")
    assert contents(run_on(1, "sft", options, failing_at(1)) / "model") == model
    assert "has finished its 2 steps" in caplog.text


@pytest.mark.parametrize("key", ["step", "models", "data"])
def test_a_null_in_a_finished_runs_record_counts_as_damage(key, options, caplog):
    options |= {"save_every": 0}
    run = run_on(1, "sft", options)
    model = contents(run / "model")
    edit_json(run / "exported.json", **{key: None})
    assert contents(run_on(1, "sft", options, failing_at(1)) / "model") == model
    assert "exported.json is empty or damaged" in caplog.text


@pytest.mark.parametrize("left", [b"", bytes(900)], ids=["empty", "zeros"])
def test_an_empty_config_is_made_up_for_by_the_checkpoint(left, options):
    (interrupted(1, "sft", options, 2) / "config.yaml").write_bytes(left)
    with pytest.raises(InputError, match=r"lr: 0.001 then"):
        run_on(1, "sft", options | {"lr": 0.5})
    assert "lr: 0.001" in (run_on(1, "sft", options, failing_at(1)) / "config.yaml").read_text()


@pytest.mark.parametrize(("most_bytes", "place"), [(100, "run"), (5000, "checkpoints")])
def test_a_file_system_that_takes_no_more_gives_a_message(most_bytes, place, options):
    run, limits = interrupted(1, "sft", options, 2), resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def full(_):
        logging.disable()  # captured output is a file too
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            logging.disable(logging.NOTSET)

    with pytest.raises(SnugfitError, match=f"{place}.*File too large"):
        run_on(1, "sft", options, full)
    assert len(metrics(run_on(1, "sft", options, failing_at(1)))) == 2
    assert (run / "model").exists()


def test_a_full_disk_while_noting_a_shortage_gives_a_message(options, monkeypatch):
    monkeypatch.setattr(Trainer, "step", Mock(side_effect=MemoryError))
    monkeypatch.setattr(oom, "write_whole", Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    with pytest.raises(SnugfitError, match="could not be written: Full"):
        run_on(1, "sft", options)


def test_extending_a_run_removes_none_of_the_users_files(options):
    run = run_on(1, "sft", options)
    mine = {"README.md": "my card", "notes.txt": "notes", "gguf/q4.gguf": "weights"}
    (run / "model/gguf").mkdir()
    for name, text in mine.items():
        (run / "model" / name).write_text(text)
    (run / "model/generation_config.json").write_text('{"top_k": 3}')
    (checkpoints(run)[0] / "scores.txt").write_text("scores")
    weights = (run / "model/model.safetensors").read_bytes()

    interrupted(1, "sft", options | {"steps": 4}, 4)
    run_on(1, "sft", options | {"steps": 4})
    assert (run / "model/model.safetensors").read_bytes() != weights
    assert {name: (run / "model" / name).read_text() for name in mine} == mine
    assert list(contents(run / "model-previous").values()) == [b'{"top_k": 3}']
    assert (run / "checkpoints/kept-from-step-000001/scores.txt").read_text() == "scores"
