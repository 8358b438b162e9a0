"""Calls that are stuck in one operation, which holds the GIL."""

import asyncio
import re
import signal
import sqlite3
import sys
import threading
from contextlib import suppress

import pytest

from snugfit.episodes.interrupts import Overdue, allow_processor_limits, processor_limit
from snugfit.episodes.workers import Worker, in_background

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs timers for each thread")


@pytest.fixture(autouse=True)
def limits():
    allow_processor_limits()
    yield
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)  # only the main thread on record may do this


def power():
    with suppress(Exception):
        eval("9**9**9")


async def async_power():
    power()


def backtrack():
    re.match("(a+)+$", "a" * 99 + "b")


@pytest.mark.parametrize("stuck", [power, async_power, backtrack])
def test_it_times_out_and_later_calls_work(stuck):
    worker = Worker()
    with pytest.raises(TimeoutError, match=r"after 0\.1 s"):
        worker.call(stuck, 0.1)
    assert worker.call(lambda: asyncio.sleep(0, "awake"), 60) == "awake"


def test_each_of_a_turns_async_calls_is_interrupted():
    outcomes = Worker().call_all([async_power] * 3, 0.1)
    assert [type(outcome.exception()) for outcome in outcomes] == [TimeoutError] * 3


def test_a_call_is_not_charged_for_the_time_that_another_held_the_gil():
    begun, freed = threading.Event(), threading.Event()

    def patient():
        begun.set()
        return freed.wait(60)

    answer = in_background(lambda: Worker().call(patient, 1))
    begun.wait(60)
    with pytest.raises(TimeoutError):
        Worker().call(power, 1)
    freed.set()
    assert answer.result() is True


def test_signals_return_to_the_main_thread_from_one_that_computes_without_the_gil():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    endless = "with recursive c(x) as (select 1 union all select x from c) select count(*) from c"

    def query():
        with suppress(sqlite3.OperationalError, Overdue):
            database.execute(endless)

    (thread := threading.Thread(target=query, daemon=True)).start()
    with processor_limit(thread, 0), pytest.raises(ValueError, match="main thread"):
        for _ in range(3000):
            thread.join(0.01)
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    database.interrupt()
    thread.join()
