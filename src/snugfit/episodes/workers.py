"""Running a user's code beside the decoding loop, under a time limit.

Every thread here is a daemon, so one that hangs does not keep the process from ending.
"""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

from snugfit.episodes.interrupts import Overdue, interrupt, processor_limit

_Job = tuple[Callable[[], Any], Future[Any]]
_SECONDS_TO_ANSWER = 1.0
_SLICES = 20


class Worker:
    """One thread for plain functions, so that what one opens, such as a database, the next can use.

    Async functions all run on one event loop, which lasts the whole run.
    """

    def __init__(self) -> None:
        self.has_hung = False
        self._start()

    def call(self, function: Callable[[], Any], timeout: float | None) -> Any:
        return self.call_all([function], timeout)[0].result()

    def call_all(
        self, functions: Sequence[Callable[[], Any]], timeout: float | None
    ) -> list[Future[Any]]:
        """Plain functions in turn, and then async ones together. Each future is done."""
        futures = [self._in_turn(function, timeout) for function in functions]
        awaitables = {
            index: future.result()
            for index, future in enumerate(futures)
            if not future.exception() and inspect.isawaitable(future.result())
        }
        if awaitables:
            outcomes = _EVENT_LOOP.run_all([*awaitables.values()], timeout)
            for index, outcome in zip(awaitables, outcomes, strict=True):
                futures[index] = outcome
        return futures

    def _start(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = Thread(target=_serve, args=(self._jobs,), daemon=True)
        self._thread.start()
        self._dismiss = weakref.finalize(self, self._jobs.put, None)

    def _in_turn(self, function: Callable[[], Any], timeout: float | None) -> Future[Any]:
        future: Future[Any] = Future()
        with processor_limit(self._thread, timeout):
            self._jobs.put((function, future))
            try:
                _wait([future], timeout)
            finally:
                is_stuck = not future.done()
                is_late = is_stuck or isinstance(future.exception(), Overdue)
                self.has_hung |= is_late
                if is_stuck:
                    interrupt(self._thread)
                    self._dismiss()
                    self._start()
        return _late(timeout) if is_late else future


def in_background(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    Thread(target=_settle, args=(work, future), daemon=True).start()
    return future


class _EventLoop:
    def __init__(self) -> None:
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def run_all(
        self, awaitables: Sequence[Awaitable[Any]], timeout: float | None
    ) -> list[Future[Any]]:
        loop, thread = self._running()
        with processor_limit(thread, timeout):
            begun = [asyncio.run_coroutine_threadsafe(_outcome(one), loop) for one in awaitables]
            try:
                _wait(begun, timeout)
            finally:
                is_cancelled = [future.cancel() for future in begun]
            if any(is_cancelled):
                self._unblock(loop, thread, timeout)
        return [
            _late(timeout)
            if future.cancelled() or isinstance(future.result().exception(), Overdue)
            else future.result()
            for future in begun
        ]

    def _running(self) -> tuple[asyncio.AbstractEventLoop, Thread]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = Thread(target=self._loop.run_forever, daemon=True)
                self._thread.start()
            return self._loop, self._thread

    def _unblock(
        self, loop: asyncio.AbstractEventLoop, thread: Thread, timeout: float | None
    ) -> None:
        """A coroutine that never awaits cannot be cancelled, so later ones need another loop."""
        answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
        if not _wait([answer], _SECONDS_TO_ANSWER):
            with self._lock:
                if loop is self._loop:
                    self._loop = None
                    limit = ExitStack()  # entered here, so that the loop is never without one
                    limit.enter_context(processor_limit(thread, timeout))
                    in_background(partial(_drain, thread, answer, limit, timeout))


_EVENT_LOOP = _EventLoop()


def _drain(thread: Thread, last: Future[Any], limit: ExitStack, timeout: float | None) -> None:
    """Interrupt a loop until its last coroutine has run. Each one before that may hang too."""
    with limit:
        while thread.is_alive() and not last.done():
            with processor_limit(thread, timeout):  # afresh, as the GIL is free
                interrupt(thread)
                wait([last], _SECONDS_TO_ANSWER)


def _wait(futures: Collection[Future[Any]], timeout: float | None) -> bool:
    """In slices, so that a call loses only one of them while another call holds the GIL."""
    seconds = timeout and timeout / _SLICES
    return any(not wait(futures, seconds).not_done for _ in range(_SLICES))


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _settle(*job)
        del job  # It may lead back to the worker, which then would never be dismissed.


def _settle(work: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # Generated code may call exit().
        if not future.done():
            future.set_exception(error)


async def _outcome(awaitable: Awaitable[Any]) -> Future[Any]:
    """Raised inside the loop, SystemExit would end it."""
    future: Future[Any] = Future()
    try:
        future.set_result(await awaitable)
    except BaseException as error:
        future.set_exception(error)
    return future


def _late(timeout: float | None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(TimeoutError(f"The call timed out after {timeout:g} s."))
    return future
