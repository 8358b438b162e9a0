"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from snugfit.errors import StoppedError
from snugfit.run.forks import undone_in_forks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Python lets only its main thread do this. In another, signals keep their meaning."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in STOP_SIGNALS}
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
    """It waits only while there is something to save, and never after a second Ctrl-C."""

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
