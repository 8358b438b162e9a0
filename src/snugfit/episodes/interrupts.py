"""Interrupting a thread other than the main one, even within one long operation.

A huge power or a runaway regular expression holds the GIL, so no other thread can end it. Both
look for signals as they go, but only in the thread that the interpreter has on record as its main
one. Calls cannot simply run there: one that waits would hold up the rest, and one that ignores
signals, as an SQLite query does, could never be left behind. Nor can they run in other processes,
since they share state with rewards. So a stuck thread is put on that record for a moment:

    its processor time runs out -> the C library writes its id there, and sends a signal
    -> the operation runs the handler -> that puts the record right, and raises `Overdue`

None of this needs the GIL, and none of it happens to a call that keeps to its time.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, byref, c_char, c_int, c_int64, c_long, c_size_t, c_ulong, c_void_p
from tempfile import TemporaryFile
from threading import Lock, Thread

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.25
"""After the time limit, so that `interrupt` comes first wherever it can."""
_SIGEV_SIGNAL, _SIGEV_THREAD = 0, 2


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
        except ValueError:  # The record is CPython's private affair, and may move.
            log.warning("In this Python, --tool-timeout cannot end a call that holds the GIL.")


@contextmanager
def processor_limit(thread: Thread, seconds: float | None) -> Iterator[None]:
    """Within this, `Overdue` is raised in the thread each time it has computed for that long."""
    if _limiter is None or seconds is None or not thread.is_alive():
        yield
    else:
        with _limiter.timer(thread, seconds + _GRACE_SECONDS):
            yield


class _Event(Structure):
    """struct sigevent"""

    _fields_ = (
        ("argument", c_void_p),
        ("signal", c_int),
        ("kind", c_int),
        ("function", c_void_p),
        ("unused", c_char * 40),
    )


class _Read(Structure):
    """struct aiocb: a read in the background, and the event that follows it."""

    _fields_ = (
        ("file", c_int),
        ("unused", c_int * 2),
        ("target", c_void_p),
        ("size", c_size_t),
        ("then", _Event),
        ("private", c_char * 32),
        ("offset", c_int64),
        ("reserved", c_char * 32),
    )


class _Limiter:
    def __init__(self) -> None:
        self.process = os.getpid()
        self._libc, self._signal = ctypes.CDLL("librt.so.1"), signal.SIGRTMAX - 1
        # Its place differs between versions of Python, so the record is found by what it holds.
        runtime = (c_ulong * 512).in_dll(ctypes.pythonapi, "_PyRuntime")
        self._main = threading.get_ident()
        place = [*runtime].index(self._main) * ctypes.sizeof(c_ulong)
        self._record = c_ulong.from_buffer(runtime, place)
        self._file, self._lock = TemporaryFile(), Lock()  # noqa: SIM115
        self._users: Counter[Thread] = Counter()
        self._timers: dict[Thread, c_void_p] = {}
        self._reads: dict[int, _Read] = {}
        """By a thread's id, which later threads reuse. Never freed, as one may be under way."""
        signal.signal(self._signal, self._raise_overdue)

    @contextmanager
    def timer(self, thread: Thread, seconds: float) -> Iterator[None]:
        """Calls on one event loop share it, and each sets it going afresh.

        With one each, a second `Overdue` would land in the handling of the first.
        """
        period = divmod(int(seconds * 1e9), 10**9)
        with self._lock:
            if not self._users[thread]:
                self._timers[thread] = self._new_timer(thread.ident or 0)
            self._users[thread] += 1
            self._libc.timer_settime(self._timers[thread], 0, (c_long * 4)(*period * 2), None)
        try:
            yield
        finally:
            with self._lock:
                self._users[thread] -= 1
                if not self._users[thread]:
                    del self._users[thread]
                    self._libc.timer_delete(self._timers.pop(thread))
            if self._record.value == thread.ident:  # It computes without the GIL, deaf to signals.
                self._record.value = self._main

    def _new_timer(self, identity: int) -> c_void_p:
        """On the thread's processor time. It starts the read that puts the thread on record."""
        if identity not in self._reads:
            offset = len(self._reads) * ctypes.sizeof(c_ulong)
            self._reads[identity] = _Read(
                file=self._file.fileno(),
                offset=offset,
                size=os.pwrite(self._file.fileno(), c_ulong(identity), offset),
                target=ctypes.addressof(self._record),
                then=_Event(None, self._signal, _SIGEV_SIGNAL),
            )
        start_read = ctypes.cast(self._libc.aio_read, c_void_p)
        event = _Event(ctypes.addressof(self._reads[identity]), 0, _SIGEV_THREAD, start_read)
        clock, timer = time.pthread_getcpuclockid(identity), c_void_p()
        if self._libc.timer_create(clock, byref(event), byref(timer)):
            raise OSError("No timer could be made for --tool-timeout. See `ulimit -i`.")
        return timer

    def _raise_overdue(self, *_: object) -> None:
        if threading.get_ident() != self._main:
            self._record.value = self._main
            raise Overdue


_limiter: _Limiter | None = None
