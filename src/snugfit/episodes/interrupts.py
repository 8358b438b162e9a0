"""Interrupting a thread other than the main one, even within one long operation.

A huge power or a runaway regular expression holds the GIL, so no other thread can end it. Both
look for signals as they go, but only in the thread that the interpreter has on record as its main
one. Calls cannot simply run there: one that waits would hold up the rest, and one that ignores
signals, as an SQLite query does, could never be left behind. Nor can they run in other processes,
since they share state with rewards. So a stuck thread is put on that record for a moment:

    its processor time runs out -> a signal is sent -> the C library writes its id there
    -> the operation runs the handler -> that puts the record right, and raises `Overdue`

None of this needs the GIL. For a call that keeps to its time, timers are only set and deleted.
"""

import atexit
import ctypes
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_ulong
from threading import Lock, Thread

from snugfit.episodes.timers import Stores, Timer

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.25
"""After the time limit, so that `interrupt` comes first wherever it can."""
_SIGNAL_LEAD_SECONDS = 0.02
"""A signal that came after the id could break into the handler of one that waits, as Ctrl-C's."""
_NEWEST_PYTHON = (3, 14)
"""The record is CPython's private affair, so it is left alone where this has not been tried."""


class Overdue(BaseException):
    """Not an Exception, so that a tool's own `except Exception` does not swallow it."""


def interrupt(thread: Thread) -> None:
    """At its next line of Python. An endless loop would otherwise slow the rest of the run."""
    identity = c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))


def allow_processor_limits() -> None:
    """Until this is called in the main thread, on Linux, `processor_limit` does nothing."""
    global _limiter
    is_main = threading.current_thread() is threading.main_thread()
    is_ready = _limiter is not None and _limiter.process == os.getpid()  # a fork needs its own
    if is_main and not is_ready and sys.platform == "linux":
        try:
            _limiter = _Limiter()
        except (OSError, ValueError) as error:
            _warn_of_no_limit(error)


@contextmanager
def processor_limit(thread: Thread, seconds: float | None) -> Iterator[None]:
    """Within this, `Overdue` is raised in the thread each time it has computed for that long."""
    limiter = _limiter
    is_watched = limiter and seconds is not None and limiter.watch(thread, seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        if limiter and is_watched:
            limiter.release(thread)


class _Watch:
    """The timers on one thread's processor time.

    Calls on an event loop share them. With a set each, a second `Overdue` would land in the
    handling of the first.
    """

    def __init__(self, thread: Thread, record: Stores, number: int, main: int) -> None:
        self.users, self._due, self._record = 0, math.inf, record
        self._timers: list[Timer] = []
        identity = thread.ident or 0
        self._stores = record.of(identity), record.of(main)
        try:
            for action in (number, *self._stores):
                self._timers.append(Timer(identity, action))
        except OSError:
            self.close()
            raise

    def restart(self, seconds: float) -> None:
        """One sends the signal, and one puts the thread on record. The third takes it off again,
        in case it is deaf to signals while another thread holds the GIL."""
        self._due = min(self._due, time.monotonic() + seconds)
        for timer, delay in zip(self._timers, (0, _SIGNAL_LEAD_SECONDS, seconds / 2), strict=True):
            timer.set(seconds + delay, seconds)

    def close(self) -> None:
        for timer in self._timers:
            timer.delete()
        if time.monotonic() > self._due - _GRACE_SECONDS:  # One may have fired.
            for store in self._stores:
                self._record.withdraw(store)


class _Limiter:
    def __init__(self) -> None:
        if sys.version_info[:2] > _NEWEST_PYTHON:
            raise ValueError("this version of Python is too new")
        self.process, self._main = os.getpid(), threading.get_ident()
        # Its place differs between versions of Python, so the record is found by what it holds.
        runtime = (c_ulong * 512).in_dll(ctypes.pythonapi, "_PyRuntime")
        place = [*runtime].index(self._main) * ctypes.sizeof(c_ulong)
        self._record = c_ulong.from_buffer(runtime, place)
        self._stores, self._signal, self._lock = Stores(self._record), signal.SIGRTMAX - 1, Lock()
        self._watches: dict[Thread, _Watch] = {}
        self._is_open = True
        signal.signal(self._signal, self._raise_overdue)
        atexit.register(self._close)

    def watch(self, thread: Thread, seconds: float) -> bool:
        """Start its time afresh. If that can be done, `release` must follow."""
        with self._lock:
            if not (self._is_open and thread.is_alive()):
                return False
            if thread not in self._watches:
                try:
                    self._watches[thread] = _Watch(thread, self._stores, self._signal, self._main)
                except OSError as error:
                    _warn_of_no_limit(error)
                    return False
            self._watches[thread].users += 1
            self._watches[thread].restart(seconds)
            return True

    def release(self, thread: Thread) -> None:
        with self._lock:
            if watch := self._watches.get(thread):
                watch.users -= 1
                if not watch.users:
                    self._watches.pop(thread).close()
            if self._record.value == thread.ident:  # It computes without the GIL, deaf to signals.
                self._record.value = self._main

    def _close(self) -> None:
        """Python drops the handler as it ends, and the signal would then kill the process."""
        if self.process == os.getpid():
            with self._lock:
                self._is_open = False
                while self._watches:
                    self._watches.popitem()[1].close()
                self._record.value = self._main

    def _raise_overdue(self, *_: object) -> None:
        if threading.get_ident() != self._main:
            self._record.value = self._main
            raise Overdue


_limiter: _Limiter | None = None
_has_warned = False


def _warn_of_no_limit(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        log.warning("--tool-timeout cannot end a call that holds the GIL: %s.", error)
