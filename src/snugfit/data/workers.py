"""An ordered map over worker processes, in bounded memory.

The workers are forked, so they start with the tokenizer loaded, and no script is imported again.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8
"""The process that hands out the items keeps no more of them busy."""

_function: Callable[[Any], Any]


def worker_count() -> int:
    """Forking is safe only on Linux, and a daemonic process may have no children."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS) if can_fork else 1


def parallel_map(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    """As `map`. If a worker fails, this process does the rest, and so raises any error itself."""
    workers = worker_count()
    waiting = deque(islice(items, workers + 2 if workers > 1 else 0))
    futures: deque[Future[Result]] = deque()
    with ExitStack() as stack, suppress(BrokenExecutor):
        if len(waiting) > 2:  # fewer are not worth a fork
            with suppress(OSError):  # such as no /dev/shm for the queues
                context = multiprocessing.get_context("fork")
                pool = ProcessPoolExecutor(min(workers, len(waiting)), context, _start, (function,))
                stack.callback(pool.shutdown, cancel_futures=True)
                futures = deque(pool.submit(_call, item) for item in waiting)
        while futures and (done := futures.popleft()).exception() is None:
            waiting.popleft()
            yield done.result()
            for item in islice(items, 1):
                waiting.append(item)
                futures.append(pool.submit(_call, item))
    yield from map(function, chain(waiting, items))


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # or the collector would copy every page that is shared with the parent
    gc.disable()  # one collection for each item costs less
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    gc.collect()
    return _function(item)
