"""Interrupting Python code that runs past a time limit."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

log = logging.getLogger(__name__)

# Not SIGALRM: checkers such as math-verify set alarms of their own, which would cancel ours.
_SIGNAL, _PROCESSOR_TIMER = signal.SIGVTALRM, signal.ITIMER_VIRTUAL
_REPEAT_SECONDS = 1.0


class DeadlinePassed(BaseException):
    """Not an Exception, so that a reward's own `except Exception` does not swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises DeadlinePassed in the block. Only the main thread can be interrupted.

    A watchdog thread ends code that waits. A huge power or a runaway regular expression never lets
    that thread run, so the kernel's timer of processor time sends the same signal.
    """
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        _warn_of_no_limit()
        yield
        return
    end, done = time.monotonic() + seconds, threading.Event()

    def interrupt(*_: object) -> None:
        # With several busy threads, processor time runs ahead of the clock.
        if not done.is_set() and time.monotonic() >= end:
            raise DeadlinePassed

    def watch() -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread.ident or 0, _SIGNAL)
            wait = _REPEAT_SECONDS

    previous = signal.signal(_SIGNAL, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    try:
        watchdog.start()
        signal.setitimer(_PROCESSOR_TIMER, seconds, _REPEAT_SECONDS)
        yield
    finally:
        done.set()
        signal.setitimer(_PROCESSOR_TIMER, 0)
        watchdog.join()
        signal.signal(_SIGNAL, previous)


@cache
def _warn_of_no_limit() -> None:
    log.warning("--reward-timeout is not enforced, since training is not in the main thread.")
