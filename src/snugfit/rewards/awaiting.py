"""Running async rewards. One event loop lasts the whole run, so they can keep connections open."""

import asyncio
from collections.abc import Coroutine
from functools import cache
from threading import Thread

_own_loop = cache(asyncio.new_event_loop)


def wait_for(work: Coroutine[None, None, None]) -> None:
    """In the calling thread if possible, where a deadline can interrupt code that never awaits."""
    if asyncio._get_running_loop():  # as in a notebook, and loops cannot be nested
        future = asyncio.run_coroutine_threadsafe(work, _background_loop())
        try:
            return future.result()
        finally:
            future.cancel()
    task = _own_loop().create_task(work)
    try:
        _own_loop().run_until_complete(task)
    finally:
        if task.cancel():
            _own_loop().run_until_complete(asyncio.wait([task]))


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
