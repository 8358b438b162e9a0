"""One rank is slow or stuck, in a reward or on a disk, while the other waits for it."""

import logging
import resource
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import psutil
import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d

from snugfit.errors import RewardError
from snugfit.export import shards
from snugfit.launch.rank import join_ranks
from snugfit.run_dir import tensor_store

from support.groups import Group, on_ranks
from support.jobs import job_options
from support.runs import attempt, exported, metrics, read_lines, saved_steps
from support.tiny import write_rows


def with_limits(ranks, options, log):
    room = psutil.Process().memory_info().vms + (4 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    logging.getLogger("snugfit").addHandler(logging.FileHandler(log))
    return attempt(ranks, "rloo", options)


def test_a_reward_loops_on_one_completion_and_raises_on_another_on_rank_1(tiny, tmp_path):
    victims = {}

    def reward(completion_ids, number, **_):
        for ids, row in zip(completion_ids, number, strict=True):
            if dist.get_rank() == 1 and row not in victims and len(victims) < 2:
                victims[row] = ids
                (tmp_path / f"victim-{len(victims)}").write_text(str(row))
            while victims.get(row) == ids and row == next(iter(victims)):
                pass
            if victims.get(row) == ids:
                raise KeyError("no answer")
        return [float(len(set(ids))) for ids in completion_ids]

    rows = [{"prompt": f"w{n + 5}", "number": n} for n in (1, 2, 3, 4)]
    changes = {"reward": reward, "reward_timeout": 0.5, "steps": 1, "log_samples": -1}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = job_options("rloo", tiny(), tmp_path, data=data, pin=["shards=2"], **changes)
    with Group(2) as group:
        assert group.run(with_limits, options, tmp_path / "log") == [None, None]

    hung, raised = ((tmp_path / f"victim-{n}").read_text() for n in (1, 2))
    log = (tmp_path / "log").read_text()
    assert log.count(f"ran past --reward-timeout on a completion of row {hung}") == 1
    assert log.count(f"raised KeyError: 'no answer' on a completion of row {raised}") == 1
    rewards = [sample["reward"] for sample in read_lines(tmp_path / "run/samples.jsonl")]
    assert (len(rewards), rewards.count(None)) == (16, 2)
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0


def test_a_reward_that_keeps_failing_saves_and_stops_both_ranks(tiny, tmp_path):
    calls = []

    def reward(completion_ids, **_):
        calls.append(None)
        return [float(len(set(ids))) for ids in completion_ids] if len(calls) <= 2 else []

    options = job_options("rloo", tiny(), tmp_path, reward=reward, steps=9, pin=["shards=2"])
    for error in on_ranks(2, attempt, "rloo", options):
        assert isinstance(error, RewardError)
        assert "of row" in str(error)
    assert saved_steps(tmp_path / "run") == [2]


def slowly(function):
    def slow(*args, **kwargs):
        time.sleep(15 if dist.get_rank() == 0 else 0)
        return function(*args, **kwargs)

    return slow


@contextmanager
def slow_disk(_):
    writer = tensor_store._Writer
    with (
        patch.object(writer, "write_data", slowly(writer.write_data)),
        patch.object(shards, "write_safetensors", slowly(shards.write_safetensors)),
    ):
        yield


def with_short_timeouts(ranks, options, store):
    ranks.wait_for_all()
    dist.destroy_process_group()
    short = timedelta(seconds=10)
    with patch.object(distributed_c10d, "_get_default_timeout", lambda _: short):
        ranks = join_ranks(ranks.rank, 2, ranks.rank, 2, dist.FileStore(store, 2))
        distributed_c10d._set_pg_timeout(short)
        return attempt(ranks, "sft", options, slow_disk)


@pytest.mark.slow
def test_a_save_outlasts_the_collective_timeout(tiny, tmp_path):
    """Rank 0 writes for 30 s: half on the checkpoint, half on a model that both ranks gather."""
    options = job_options("sft", tiny(), tmp_path, steps=1, pin=["shards=2"])
    with Group(2) as group:
        assert group.run(with_short_timeouts, options, str(tmp_path / "store")) == [None, None]
    assert saved_steps(tmp_path / "run") == [1]
    assert exported(tmp_path / "run/model").keys() == exported(tiny()).keys()
