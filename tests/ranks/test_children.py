"""`--ranks 2` with real children: how they start, and how they end."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import snugfit
from snugfit.errors import InputError
from snugfit.launch.serialize import deserialize_job, serialize_job
from snugfit.reporting.observer import Observer

from support.commands import Command
from support.faulty import FAULTY
from support.groups import on_ranks
from support.jobs import job_options, train
from support.runs import assert_same_run, config_of, metrics, read_lines, run_on, saved_steps
from support.tiny import random_rows, write_rows

A_MINUTE = 60


@pytest.fixture
def options(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows()["responses"])
    changes = {"steps": 6, "save_every": 2, "ranks": 2, "pin": ["shards=2"]}
    return job_options("sft", tiny(), tmp_path, data=data, mark=str(tmp_path / "mark"), **changes)


def struck(options, fault):
    folder = Path(options["output"]).parent
    return Command.train(FAULTY, options, folder / "log", FAULT=fault, TMPDIR=str(folder))


async def process_id(completions, **_):
    """Also fails unless everything that this rank listens on is a loopback address."""
    sockets = psutil.Process().net_connections()
    addresses = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    return [os.getpid() % 100_000] * len(completions)


@pytest.mark.slow
def test_python_rewards_reach_children_that_listen_on_loopback_only(tiny, tmp_path):
    """The module of these rewards cannot be imported by name, and one is a closure."""
    half = 0.5
    rewards = [process_id, lambda completions: [half] * len(completions)]
    result = train("rloo", tiny(), tmp_path, ranks=2, reward=rewards, steps=1, log_samples=-1)
    scorers = {sample["reward"] - half for sample in read_lines(result.output / "samples.jsonl")}
    assert len(scorers) == 2
    assert os.getpid() % 100_000 not in scorers


@pytest.mark.slow
def test_a_program_that_a_reward_starts_finds_its_input_empty(tiny, tmp_path):
    """Generated code may call `input()`, and must not wait on the pipe from the parent."""

    def ran_to_its_end(completions):
        read = subprocess.run(["cat"], capture_output=True, timeout=20, check=True).stdout
        return [float(read == b"")] * len(completions)

    result = train("rloo", tiny(), tmp_path, ranks=2, reward=ran_to_its_end, steps=1)
    assert metrics(result.output)[0]["reward"] == 1


def test_a_users_own_loss_reaches_a_process_that_never_saw_its_file(tiny, tmp_path):
    def open_there(_, payload):
        config, _ = deserialize_job(payload)
        return config.algorithm.own_loss()

    (tmp_path / "mine.py").write_text("def loss(*_, **__):\n    return 7\n")
    options = job_options("dpo", tiny(), tmp_path, loss_type=f"{tmp_path}/mine.py:loss")
    assert on_ranks(2, open_there, serialize_job(config_of("dpo", options), Observer)) == [7, 7]


def test_a_reward_that_cannot_travel_is_refused_with_the_way_out(tiny, tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to the other ranks.*FILE\.py:FUNCTION"):
        train("rloo", tiny(), tmp_path, ranks=2, reward=lambda prompts: [lock.locked()])


@pytest.mark.slow
def test_a_rank_that_raises_stops_all_and_is_shown_once(options):
    with struck(options, "raise") as command:
        command.wait_for(Path(options["mark"]).exists)
        assert command.finish(A_MINUTE) == 1
    assert command.output.count("Traceback") == 1
    assert command.output.count("ZeroDivisionError: the first cause") == 1
    assert "Rank 1 failed" in command.output


@pytest.mark.slow
def test_a_killed_rank_stops_all_and_is_named(options):
    with struck(options, "spin") as command:
        command.wait_for(Path(options["mark"]).exists)
        command.rank(1).kill()
        assert command.finish(A_MINUTE) == 1
    assert command.output.count("Rank 1 was killed by SIGKILL") == 1
    assert "Traceback" not in command.output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy rank ends only afterwards")
def test_ranks_die_with_their_parent_even_while_one_is_stuck(options):
    with struck(options, "spin") as command:
        command.wait_for(Path(options["mark"]).exists)
        assert len(command.process.children(recursive=True)) == 3
        command.process.kill()
        assert command.finish(A_MINUTE) == -signal.SIGKILL
    assert saved_steps(options["output"]) == [2]


def test_a_signal_to_the_parent_saves_and_stops_all(options):
    log = Path(options["output"], "metrics.jsonl")
    with struck(options | {"steps": 100_000, "save_every": 0}, "") as command:
        command.wait_for(log.exists)
        command.process.send_signal(signal.SIGINT)
        assert command.finish(A_MINUTE) == 1
    last = metrics(options["output"])[-1]["step"]
    assert saved_steps(options["output"]) == [last]
    assert command.output.count(f"Stopped after step {last}.") == 1


def test_a_signal_while_the_children_start_stops_them(options):
    with struck(options, "") as command:
        command.wait_for(lambda: len(command.process.children()) == 2)
        command.process.send_signal(signal.SIGUSR1)
        assert command.finish(A_MINUTE) == 1
    assert command.output.count("Stopped before training began") == 1
    assert "Traceback" not in command.output


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["memory", "nccl"])
def test_out_of_memory_on_one_rank_restarts_all_from_the_last_checkpoint(
    options, tmp_path, monkeypatch, caplog, fault
):
    """Every lever that could change a bit is pinned, so the two plans compute alike."""
    options["pin"] += ["pack_tokens=64", "head_tokens=16", "mlp_chunks=1"]
    undisturbed = run_on(2, FAULTY, options | {"output": str(tmp_path / "undisturbed")})
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = snugfit.train(FAULTY, **options)
    assert "retry 1 of 4). The run starts again from step 3" in caplog.text
    assert_same_run(result.output, undisturbed)
