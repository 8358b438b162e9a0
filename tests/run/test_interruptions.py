"""Signals, kills, full disks and damaged files."""

import errno
import os
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from torch.distributed.checkpoint import filesystem

from snugfit.errors import InputError, SnugfitError, StoppedError
from snugfit.export import shards
from snugfit.models.weights import TensorFiles
from snugfit.run_dir import checkpoints as checkpoints_module
from snugfit.run_dir import tensor_store
from snugfit.training.trainer import Trainer

from support.groups import Group
from support.jobs import job_options
from support.runs import (
    assert_same_run,
    attempt,
    checkpoints,
    contents,
    failing_at,
    interrupted,
    metrics,
    run_on,
    saved_steps,
)

STEPS = 5


def sft_options(tiny, folder, size, **changes):
    return job_options("sft", tiny(), folder, pin=[f"shards={size}"], **{"steps": STEPS} | changes)


@pytest.fixture(scope="module", params=[1, 2])
def group(request):
    """Signals go to these processes, and never to the one that runs the tests."""
    with Group(request.param) as ranks:
        yield ranks


def signalling(owner, name, numbers, when=lambda *_: True):
    """The last rank alone signals itself on entering a method."""

    @contextmanager
    def fault(ranks):
        stock = getattr(owner, name)

        def signalled(self, *args):
            for number in numbers if ranks.rank == ranks.size - 1 and when(*args) else ():
                signal.raise_signal(number)
            return stock(self, *args)

        with patch.object(owner, name, signalled):
            yield

    return fault


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=str)
def test_a_signal_saves_and_stops_all_ranks(number, group, tiny, tmp_path):
    options = sft_options(tiny, tmp_path, group.size)
    fault = signalling(Trainer, "step", [number], lambda step: step == 2)
    for error in group.run(attempt, "sft", options, fault):
        assert isinstance(error, StoppedError)
        assert "Stopped after step 2" in str(error)
    assert saved_steps(options["output"]) == [2]
    resumed = run_on(group.size, "sft", options, failing_at(2))
    whole = run_on(group.size, "sft", options | {"output": str(tmp_path / "whole")})
    assert_same_run(resumed, whole)


def test_a_signal_in_the_last_step_lets_the_run_finish(group, tiny, tmp_path):
    options = sft_options(tiny, tmp_path, group.size, steps=1)
    fault = signalling(Trainer, "step", [signal.SIGTERM])
    assert group.run(attempt, "sft", options, fault) == [None] * group.size
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_a_signal_during_the_load_stops_at_once(tiny, tmp_path):
    options = sft_options(tiny, tmp_path, 1, save_every=2)
    before = contents(interrupted(1, "sft", options, 3) / "checkpoints")
    fault = signalling(TensorFiles, "_index_safetensors", [signal.SIGUSR1])
    with Group(1) as alone:
        (error,) = alone.run(attempt, "sft", options, fault)
    assert isinstance(error, StoppedError)
    assert contents(tmp_path / "run/checkpoints") == before
    assert len(metrics(tmp_path / "run")) == 2


def test_a_second_ctrl_c_does_not_wait_for_the_step(tiny, tmp_path):
    fault = signalling(Trainer, "step", [signal.SIGINT] * 2)
    with Group(1) as alone, pytest.raises(AssertionError, match="KeyboardInterrupt"):
        alone.run(attempt, "sft", sft_options(tiny, tmp_path, 1), fault)
    assert metrics(tmp_path / "run") == []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_at_file_operation(rank, under, count):
    """Just before the rank's `count`-th operation on a path that starts with `under`."""

    @contextmanager
    def fault(ranks):
        left = count

        def audit(event, arguments):
            nonlocal left
            if event.startswith(("open", "os.", "shutil.")) and arguments:
                left -= str(arguments[0]).startswith(str(under))
                if left == 0:
                    left = -1
                    die()

        stock = Trainer.load_state_dict

        def restore(trainer, numbers):  # what comes before only reads
            stock(trainer, numbers)
            if ranks.rank == rank:
                sys.addaudithook(audit)

        with patch.object(Trainer, "load_state_dict", restore):
            yield

    return fault


def killed_within_a_step(rank, share):
    """At a share of the time that the step before took, with its save."""

    @contextmanager
    def fault(ranks):
        stock, starts = Trainer.step, []

        def step(trainer, number):
            starts.append(time.monotonic())
            if ranks.rank == rank and len(starts) == 2:
                threading.Timer(share * (starts[1] - starts[0]), die).start()
            elif ranks.rank == rank and len(starts) == 3:
                time.sleep(60)
            return stock(trainer, number)

        with patch.object(Trainer, "step", step):
            yield

    return fault


def run_until_killed(size, method, options, fault):
    with Group(size) as group, pytest.raises((EOFError, AssertionError)) as ending:
        group.run(attempt, method, options, fault)
    assert ending.type is EOFError or "Connection" in str(ending.value), ending.value


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_real_processes_killed_at_random_moments(size, tiny, tmp_path):
    changes = {"steps": 14, "save_every": 1, "max_response_tokens": 3, "pin": [f"shards={size}"]}
    whole = run_on(size, "ppo", job_options("ppo", tiny(), tmp_path / "whole", **changes))
    options = job_options("ppo", tiny(), tmp_path, **changes)
    run, rng, in_a_save = interrupted(size, "ppo", options, 3), random.Random(size), 0
    faults = [killed_within_a_step(rng.randrange(size), rng.random()) for _ in range(2)]
    for count in rng.sample(range(3, 24), 4):  # the leader's save makes about as many
        faults.append(killed_at_file_operation(0, run / "checkpoints", count))
    rng.shuffle(faults)
    for fault in [*faults, killed_at_file_operation(0, run / ".model", rng.randrange(3, 12))]:
        before = saved_steps(run)[-1]
        run_until_killed(size, "ppo", options, fault)
        assert saved_steps(run)[-1] >= before
        assert not (run / "model").exists()
        in_a_save += (run / "checkpoints/.partial").exists()
    assert in_a_save
    assert_same_run(run_on(size, "ppo", options), whole)
    assert not list(run.glob(".model*"))


def test_a_kill_during_the_second_save_resumes_from_the_first(tiny, tmp_path, caplog):
    @contextmanager
    def fault(_):
        stock, saves = tensor_store._Writer.finish, []

        def finish(*args, **kwargs):
            saves.append(None)
            return die() if len(saves) == 2 else stock(*args, **kwargs)

        with patch.object(tensor_store._Writer, "finish", finish):
            yield

    options = sft_options(tiny, tmp_path, 1, save_every=2)
    run_until_killed(1, "sft", options, fault)
    assert saved_steps(options["output"]) == [2]
    resumed = run_on(1, "sft", options, failing_at(2))
    assert "not written to the end, so the checkpoint of step 2 is used" in caplog.text
    assert_same_run(resumed, run_on(1, "sft", options | {"output": str(tmp_path / "whole")}))


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def full_among_the_tensors(ranks):
    """On the last rank, and inside torch.save, which reports it as another error."""
    stock = filesystem.FileSystem.create_stream

    class Filling:
        def __init__(self, file):
            self._file = file

        def __getattr__(self, name):
            return getattr(self._file, name)

        def write(self, data):
            return no_space() if self._file.tell() > 5000 else self._file.write(data)

    @contextmanager
    def create_stream(self, path, mode):
        with stock(self, path, mode) as file:
            yield Filling(file) if "w" in mode and ranks.rank == ranks.size - 1 else file

    with patch.object(filesystem.FileSystem, "create_stream", create_stream):
        yield


def full_at_the_manifest(_):
    return patch.object(checkpoints_module, "write_whole", no_space)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("fault", [full_among_the_tensors, full_at_the_manifest])
def test_a_full_disk_loses_nothing_already_saved(fault, size, tiny, tmp_path):
    options = sft_options(tiny, tmp_path, size, save_every=1)
    run = interrupted(size, "sft", options, 3)
    before = contents(run / "checkpoints")
    with pytest.raises(SnugfitError, match=r"step 3 could not be written.*No space left"):
        run_on(size, "sft", options, fault)
    assert contents(run / "checkpoints") == before
    run_on(size, "sft", options, failing_at(2))
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4, 5]
    assert saved_steps(run) == [4, 5]


def test_a_full_disk_during_the_export_is_mended_by_the_same_command(tiny, tmp_path):
    options = sft_options(tiny, tmp_path, 2)
    with pytest.raises(SnugfitError, match=r"model could not be written: No space left"):
        run_on(2, "sft", options, lambda _: patch.object(shards, "write_safetensors", no_space))
    assert not (tmp_path / "run/model").exists()
    whole = run_on(2, "sft", options | {"output": str(tmp_path / "whole")})
    assert_same_run(run_on(2, "sft", options, failing_at(STEPS)), whole)


def test_too_little_disk_is_refused_before_the_first_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(InputError, match=r"need 2 MiB .* and 1 MiB is free"):
        run_on(1, "sft", sft_options(tiny, tmp_path, 1), failing_at(1))


def flip_a_bit(folder):
    file = max(folder.glob("*.distcp"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("size", "damage"),
    [
        (1, flip_a_bit),
        (1, lambda folder: (folder / "manifest.json").write_text('{"format_ver')),
        (1, lambda folder: (folder / ".metadata").unlink()),
        (2, flip_a_bit),
        (2, lambda folder: (folder / "manifest.json").unlink()),
    ],
    ids=["a bit", "half a manifest", "no index", "a bit of rank 1", "no manifest on two"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(size, damage, tiny, tmp_path, caplog):
    options = sft_options(tiny, tmp_path, size, save_every=1)
    run = interrupted(size, "sft", options, 4)
    damage(checkpoints(run)[-1])
    with Path(run, "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    run_on(size, "sft", options, failing_at(2))
    if size == 1:
        assert "step-000003 is damaged" in caplog.text
        assert "the checkpoint of step 2 is used" in caplog.text
    assert_same_run(run, run_on(size, "sft", options | {"output": str(tmp_path / "whole")}))
