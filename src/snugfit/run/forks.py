"""Keeping what belongs to a run out of the workers that a reward forks."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

_undoings: list[Callable[[], None]] = []
_forking = threading.local()


@contextmanager
def undone_in_forks(undo: Callable[[], None]) -> Iterator[None]:
    """A process that is forked within this calls `undo` first, and ends when its parent does."""
    _undoings.append(undo)
    try:
        yield
    finally:
        if undo in _undoings:
            _undoings.remove(undo)


@contextmanager
def kept_from_forks(file: IO[Any]) -> Iterator[None]:
    """A lock on a file lasts until every process has closed it."""
    with undone_in_forks(file.close):
        yield


def _before() -> None:
    # A pool may end a worker at once, and a signal that met our handler there would be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if _undoings else ())
    _forking.is_main = threading.current_thread() is threading.main_thread()


def _in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    # An orphan would keep the GPU's memory. The kernel goes by the thread that forked, and only
    # the main one lasts as long as the process.
    if _undoings and _prctl and _forking.is_main:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while _undoings:
        _undoings.pop()()
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
