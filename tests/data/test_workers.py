"""Tokenising on several processes gives what one gives, and leaves no process behind."""

import json
import os
import random
import signal
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest

from snugfit.data import caching, workers
from snugfit.errors import InputError
from snugfit.layouts.records import RefusedKeyError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 2)


def mixed_rows(count):
    rng = random.Random(0)
    for number in range(count):
        asked, chosen, rejected = (
            "".join(rng.choices(["sun", " flower", "é", "<|im_end|>"], k=rng.choice([0, 1, 3, 40])))
            for _ in range(3)
        )
        sides = {"chosen": chosen, "rejected": rejected}
        yield rng.choice(
            [
                {"prompt": asked, **sides},
                {"prompt": [{"role": "user", "content": asked}], **sides, f"id{number // 99}": 1},
                {"instruction": asked, **sides},
            ]
        )


@pytest.mark.parametrize("kind", ["responses", "pairs", "labelled", "prompts"])
def test_workers_give_the_examples_and_the_report_of_one_pass(
    examples_of, monkeypatch, tmp_path, kind
):
    rows = list(mixed_rows(300))
    options = {"limit": 60, "overlong": "keep_end", "stage_shares": [4, 4, 4]}
    alone = examples_of(rows, kind, **options)
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(caching, "CHUNK_ROWS", 17)
    monkeypatch.setattr(caching, "RowTokeniser", here := Mock(wraps=caching.RowTokeniser))
    shared = examples_of(rows, kind, **options)
    assert not here.called
    assert list(shared) == list(alone) and shared.fingerprint() == alone.fingerprint()
    assert repr(shared.reports) == repr(alone.reports) and "cut" in alone.reports[0][1].rows


def test_the_first_faulty_row_is_named_with_its_cause(examples_of, monkeypatch, tmp_path):
    monkeypatch.setattr(caching, "CHUNK_ROWS", 2)
    lines = [json.dumps({"text": "fine"})] * 20
    lines[12:15] = ['{"text": "a", "weight": 2}', '{"text": 1}', "{broken"]
    causes = []
    for number in (13, 14, 15):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
        with pytest.raises(InputError, match=f"row {number}: ") as refusal:
            examples_of(path)
        causes.append(refusal.value.__cause__)
        lines[number - 1] = lines[0]
    assert isinstance(causes[0], RefusedKeyError)


def test_only_a_few_items_are_taken_ahead():
    items = iter(range(1000))
    results = workers.parallel_map(lambda item: (item, os.getpid()), items)
    numbers, processes = zip(*(next(results) for _ in range(10)), strict=True)
    results.close()
    assert numbers == tuple(range(10)) and os.getpid() not in processes
    assert next(items) < 15 and not any(map(psutil.pid_exists, processes))


def test_a_killed_worker_loses_no_item():
    parent = os.getpid()

    def double(item):
        if item == 7 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * item

    assert list(workers.parallel_map(double, iter(range(20)))) == list(range(0, 40, 2))


def test_items_are_mapped_where_no_pool_can_start(monkeypatch):
    monkeypatch.setattr(workers, "ProcessPoolExecutor", Mock(side_effect=OSError))
    assert list(workers.parallel_map(abs, iter(range(9)))) == list(range(9))


def test_workers_end_when_their_parent_is_killed():
    program = """
import itertools, os, signal
from snugfit.data import workers
workers.worker_count = lambda: 2
for done in workers.parallel_map(abs, itertools.count()):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # The output ends only once the workers, which share it, have ended too.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.returncode == -signal.SIGKILL
