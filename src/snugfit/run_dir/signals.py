"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to stop, and keeping that out of forks."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from snugfit.errors import StoppedError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_RESEND_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

_undoings: list[Callable[[], None]] = []
_forking = threading.local()


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Python lets only its main thread do this. In another, signals keep their meaning."""
    main = threading.main_thread()
    if threading.current_thread() is not main:
        yield
        return

    def handle(number: int, _: object) -> None:
        if threading.get_ident() == main.ident:
            handler(number)
        else:  # A stuck tool's thread is lent the signals for a moment, and would swallow a raise.
            threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (main.ident, number)).start()

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        with undone_in_forks(_as_a_worker):
            yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


def _as_a_worker() -> None:
    """A pool ends its workers with SIGTERM. The other two reach a whole process group, and the
    step that they ask to finish needs its workers."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else lambda *_: None)


class _StopNow(BaseException):
    """Not an Exception, which whatever is loading would catch and report as its own failure."""


class StopRequest:
    """A request to stop. It waits while there is something to save, until a second Ctrl-C."""

    def __init__(self, *, can_wait: bool = False) -> None:
        self.made = False
        self.can_wait = can_wait
        self._interrupted = False

    def __call__(self, number: int) -> None:
        if self._interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.made = True
        if not self.can_wait:
            raise _StopNow


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    try:
        with handling_stop_signals(request):
            yield request
    except _StopNow:
        raise StoppedError("Stopped before training began. The same command carries on.") from None


@contextmanager
def undone_in_forks(undo: Callable[[], None]) -> Iterator[None]:
    """A process that is forked within this calls `undo` first, and ends when its parent does."""
    _undoings.append(undo)
    try:
        yield
    finally:
        if undo in _undoings:
            _undoings.remove(undo)


def _before() -> None:
    # A pool may end a worker at once, and a signal that met our handler there would be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if _undoings else ())
    _forking.is_main = threading.current_thread() is threading.main_thread()


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    # An orphan would keep the GPU's memory. The kernel goes by the thread that forked, and only
    # the main one lasts as long as the process.
    if _undoings and _prctl and _forking.is_main:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while _undoings:
        _undoings.pop()()
    _unblock()


os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
