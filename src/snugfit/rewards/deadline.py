"""Interrupting Python code that runs past a time limit."""

import logging
import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)

# Not SIGALRM: checkers such as math-verify set alarms of their own, which would cancel ours.
_SIGNAL, _PROCESSOR_TIMER = signal.SIGVTALRM, signal.ITIMER_VIRTUAL
_REPEAT_SECONDS = 0.5
_INTERRUPTS_BEFORE_FORCE = 2


class DeadlinePassed(BaseException):
    """Not an Exception, so that a reward's own `except Exception` does not swallow it."""


def interrupted_after(seconds: float, work: Callable[[], None]) -> None:
    """Do the work, raising DeadlinePassed in it from then on. It may catch that and return.

    A watchdog thread ends code that waits. A huge power or a runaway regular expression never lets
    that thread run, so the kernel's timer of processor time sends the same signal.
    """
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        _warn_of_no_limit()
        return work()
    due, done, interrupts = time.monotonic() + seconds, threading.Event(), 0

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal due, interrupts
        # With several busy threads, processor time runs ahead of the clock.
        if time.monotonic() < due or not (frames := _frames_of_work(frame)):
            return
        due, interrupts = time.monotonic() + _REPEAT_SECONDS / 2, interrupts + 1
        if interrupts > _INTERRUPTS_BEFORE_FORCE:
            _raise_from_handlers(frames)
        raise DeadlinePassed

    def watch() -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread.ident or 0, _SIGNAL)
            wait = _REPEAT_SECONDS

    tracer, workers = sys.gettrace(), set(multiprocessing.active_children())
    previous = signal.signal(_SIGNAL, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        signal.setitimer(_PROCESSOR_TIMER, seconds, _REPEAT_SECONDS)
        _do(work)
    finally:
        done.set()
        signal.setitimer(_PROCESSOR_TIMER, 0)
        watchdog.join()
        signal.signal(_SIGNAL, previous)
        if interrupts > 1:  # leaving a `with ProcessPoolExecutor()` waits for its stuck workers
            sys.settrace(tracer)
            for worker in set(multiprocessing.active_children()) - workers:
                worker.kill()


def _do(work: Callable[[], None]) -> None:
    """Only what runs under this frame is interrupted, so setting up and tidying never are."""
    work()


def _frames_of_work(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None and frame.f_code is not _do.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def _raise_from_handlers(frames: list[FrameType]) -> None:
    """Raise again at the next line that runs, which leaves even a loop around a bare `except:`."""

    def trace(_: FrameType, event: str, __: Any) -> Any:
        if event == "line":
            raise DeadlinePassed
        return trace

    sys.settrace(lambda *_: None)
    for frame in frames:
        frame.f_trace = trace


@cache
def _warn_of_no_limit() -> None:
    log.warning("--reward-timeout is not enforced, since training is not in the main thread.")
