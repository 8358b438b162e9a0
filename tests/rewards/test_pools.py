"""Rewards that spread their work over processes, in real runs."""

import fcntl
import signal

import psutil
import pytest

from support.commands import Command
from support.jobs import job_options
from support.runs import metrics, saved_steps

REWARDS = """
import multiprocessing, os, pathlib, signal, time
from concurrent.futures import ProcessPoolExecutor

FORK = multiprocessing.get_context("fork")
HERE = pathlib.Path(__file__).parent

def one(_):
    return 1

def pool(completions):
    with FORK.Pool(2) as workers:
        workers.apply_async(time.sleep, [1000])  # so leaving the block has to end a busy worker
        return workers.map(one, completions)

def executor(completions):
    with ProcessPoolExecutor(2, FORK) as workers:
        return list(workers.map(one, completions))

def spawned(completions):
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        return workers.map(one, completions)

def announce(_):
    (HERE / "worker").write_text(str(os.getpid()))
    while not (HERE / "go").exists():
        time.sleep(0.01)
    return 1

def waits(completions):
    with ProcessPoolExecutor(1, FORK) as workers:
        return list(workers.map(announce, completions))
"""


@pytest.fixture
def run(tiny, tmp_path):
    (tmp_path / "pooled.py").write_text(REWARDS)

    def start(*names, **changes):
        rewards = [f"{tmp_path}/pooled.py:{name}" for name in names]
        options = job_options("ppo", tiny(), tmp_path, reward=rewards, **changes)
        return Command.train("ppo", options, tmp_path / "log")

    return start


def busy_worker(command, folder):
    command.wait_for(lambda: (folder / "worker").exists() and (folder / "worker").read_text())
    return psutil.Process(int((folder / "worker").read_text()))


def test_every_kind_of_pool_scores_and_closes(run, tmp_path):
    with run("pool", "executor", "spawned", steps=1, reward_timeout=20) as command:
        assert command.finish() == 0, command.output
    (line,) = metrics(tmp_path / "run")
    assert (line["reward"], line["reward_failures"]) == (3, 0)


def test_a_worker_neither_holds_the_lock_nor_outlives_a_killed_run(run, tmp_path):
    with run("waits") as command:
        worker = busy_worker(command, tmp_path)
        assert not [file for file in worker.open_files() if file.path.endswith(".lock")]
        with (tmp_path / "run/.lock").open() as lock:
            with pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            command.process.kill()
            assert command.finish(20) == -signal.SIGKILL
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_ctrl_c_to_the_whole_group_lets_the_workers_finish_the_step(run, tmp_path):
    with run("waits") as command:
        for process in (busy_worker(command, tmp_path), command.process):
            process.send_signal(signal.SIGINT)
        (tmp_path / "go").touch()
        assert command.finish() == 1
    assert saved_steps(tmp_path / "run") == [1] and "Traceback" not in command.output
