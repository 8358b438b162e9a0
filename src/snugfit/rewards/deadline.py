"""Interrupting Python code that runs past a time limit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Not SIGALRM: checkers such as math-verify set alarms of their own, which would cancel ours.
_SIGNAL = signal.SIGUSR2
_REPEAT_SECONDS = 1.0


class DeadlinePassed(BaseException):
    """Not an Exception, so that a reward's own `except Exception` does not swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises DeadlinePassed in the block. Only the main thread can be interrupted."""
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        yield
        return
    done = threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise DeadlinePassed

    def watch() -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread.ident or 0, _SIGNAL)
            wait = _REPEAT_SECONDS

    previous = signal.signal(_SIGNAL, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        done.set()
        watchdog.join()
        signal.signal(_SIGNAL, previous)
