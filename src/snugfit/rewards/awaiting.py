"""Running async rewards. One event loop lasts the whole run, so they can keep connections open."""

import asyncio
from collections.abc import Awaitable
from functools import cache
from threading import Thread
from typing import Any


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """In the calling thread if possible, where a deadline can interrupt code that never awaits."""

    async def wait() -> Any:
        return await awaitable

    if _thread_runs_a_loop():
        future = asyncio.run_coroutine_threadsafe(wait(), _background_loop())
        try:
            return future.result()
        finally:
            future.cancel()
    loop = _own_loop()
    task = loop.create_task(wait())
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))


def _thread_runs_a_loop() -> bool:
    """A notebook's does, and loops cannot be nested."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@cache
def _own_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
