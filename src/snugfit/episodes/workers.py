"""Running a user's code beside the decoding loop, under a time limit.

Every thread here is a daemon, so one that hangs does not keep the process from ending.
"""

import asyncio
import ctypes
import inspect
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

_Job = tuple[Callable[[], Any], Future[Any]]
_SECONDS_TO_ANSWER = 1.0


class Worker:
    """One thread for plain functions, so that what one opens, such as a database, the next can use.

    Async functions all run on one event loop, which lasts the whole run.
    """

    def __init__(self) -> None:
        self.has_hung = False
        self._start()

    def call(self, function: Callable[[], Any]) -> Any:
        """With no time limit of its own."""
        return self.call_all([function], None)[0].result()

    def call_all(
        self, functions: Sequence[Callable[[], Any]], timeout: float | None
    ) -> list[Future[Any]]:
        """Plain functions in turn, and then async ones together. Each future is done."""
        futures = [self._in_turn(function, timeout) for function in functions]
        begun = {
            index: _EVENT_LOOP.begin(future.result())
            for index, future in enumerate(futures)
            if not future.exception() and inspect.isawaitable(future.result())
        }
        try:
            wait(begun.values(), timeout)
        finally:
            is_late = [future.cancel() for future in begun.values()]
        if any(is_late):
            _EVENT_LOOP.unblock()
        for index, future in begun.items():
            futures[index] = _late(timeout) if future.cancelled() else future.result()
        return futures

    def _start(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = Thread(target=_serve, args=(self._jobs,), daemon=True)
        self._thread.start()
        self._dismiss = weakref.finalize(self, self._jobs.put, None)

    def _in_turn(self, function: Callable[[], Any], timeout: float | None) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        try:
            return future if wait([future], timeout).done else _late(timeout)
        finally:
            if not future.done():
                self.has_hung = True
                _interrupt(self._thread)
                self._dismiss()
                self._start()


def in_background(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    Thread(target=_settle, args=(work, future), daemon=True).start()
    return future


class _EventLoop:
    def __init__(self) -> None:
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def begin(self, awaitable: Awaitable[Any]) -> Future[Future[Any]]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = Thread(target=self._loop.run_forever, daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(_outcome(awaitable), self._loop)

    def unblock(self) -> None:
        """A coroutine that never awaits cannot be cancelled, so later ones need another loop."""
        answer, thread = self.begin(asyncio.sleep(0)), self._thread
        if not wait([answer], _SECONDS_TO_ANSWER).done:
            with self._lock:
                if self._loop is not None and thread is self._thread:
                    self._loop = None
                    Thread(target=_drain, args=(thread, answer), daemon=True).start()


_EVENT_LOOP = _EventLoop()


def _drain(thread: Thread, last: Future[Any]) -> None:
    """Interrupt a loop until its last coroutine has run. Each one before that may hang too."""
    while thread.is_alive() and not last.done():
        _interrupt(thread)
        wait([last], _SECONDS_TO_ANSWER)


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


def _interrupt(thread: Thread) -> None:
    """At its next line of Python. An endless loop would otherwise slow the rest of the run."""
    identity = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
