"""Calls that are stuck in one operation, which holds the GIL."""

import asyncio
import re
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import suppress
from textwrap import dedent

import pytest

from snugfit.episodes.interrupts import Overdue, allow_processor_limits, processor_limit
from snugfit.episodes.workers import Worker, in_background

from support.jobs import child_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs timers for each thread")

PRELUDE = """
import os, sqlite3, threading, time
from contextlib import suppress
from snugfit.episodes.interrupts import allow_processor_limits, processor_limit
from snugfit.episodes.workers import Worker

def deaf():
    endless = "with recursive c(x) as (select 1 union all select x from c) select count(*) from c"
    sqlite3.connect(":memory:").execute(endless)

allow_processor_limits()
"""


def run_alone(code):
    command = sys.executable, "-c", PRELUDE + dedent(code)
    done = subprocess.run(command, env=child_environment(), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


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


def test_where_no_timer_can_be_had_a_call_still_runs():
    before = resource.getrlimit(resource.RLIMIT_SIGPENDING)
    resource.setrlimit(resource.RLIMIT_SIGPENDING, (0, before[1]))
    try:
        assert Worker().call(lambda: "done", 60) == "done"
    finally:
        resource.setrlimit(resource.RLIMIT_SIGPENDING, before)


def test_a_timer_that_fires_as_its_call_ends_leaves_the_signals_with_the_main_thread():
    """The C library takes a moment to act on a timer, and that moment is stretched here."""
    run_alone("""
        import ctypes, signal
        from snugfit.episodes import timers

        started, libc = [], timers._libc()
        read, libc.aio_read = libc.aio_read, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(started.append)
        (thread := threading.Thread(target=deaf, daemon=True)).start()
        with processor_limit(thread, 0):
            while not started:
                time.sleep(0.01)
        read(store := ctypes.c_void_p(started[0]))
        libc.aio_suspend(ctypes.byref(store), 1, None)
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    """)


def test_a_call_that_is_still_computing_does_not_keep_the_signals_for_good():
    run_alone("""
        import signal

        (thread := threading.Thread(target=deaf, daemon=True)).start()
        with processor_limit(thread, 0):
            while True:
                try:
                    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
                except ValueError:
                    break
            with suppress(ZeroDivisionError):
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                eval("9**9**9")
    """)


def test_a_call_that_is_still_computing_does_not_spoil_the_exit():
    run_alone("""
        class SlowToEnd:
            def __del__(self, sleep=time.sleep):
                sleep(1.5)

        (thread := threading.Thread(target=deaf, daemon=True)).start()
        os.last = SlowToEnd()
        os.last.limit = processor_limit(thread, 0.2)
        os.last.limit.__enter__()
    """)


def test_a_request_to_stop_that_comes_during_a_stuck_call_is_not_lost():
    run_alone("""
        import subprocess
        from snugfit.errors import StoppedError
        from snugfit.run_dir.signals import stop_requests

        def stuck():
            subprocess.Popen(f"sleep 0.1; kill {os.getpid()}", shell=True)
            eval("9**9**9")

        with suppress(StoppedError), stop_requests():
            Worker().call_all([stuck], 0.5)
            time.sleep(5)
            raise AssertionError("it went on")
    """)
