"""Making torch's CPU threads sleep, and not spin, while they wait for each other."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def sharing_the_cores() -> Iterator[None]:
    """A thread that spins holds its core while the one that it waits for has none. One other busy
    process can thus make a step many times slower.

    OpenMP reads its variables when torch is imported, which may be long past. But GNU's spins
    only briefly while it has more threads than there are processors, so an idle team is kept.
    Its manual says so under GOMP_SPINCOUNT.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if parallel is None or chosen or torch.cuda.is_available() or torch.get_num_threads() == 1:
        yield
        return
    ready, done = threading.Event(), threading.Event()

    def keep_a_team() -> None:
        # Its members each call a harmless function, and then last as long as this thread.
        parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        ready.set()
        done.wait()

    keeper = threading.Thread(target=keep_a_team, daemon=True)
    keeper.start()
    try:
        ready.wait()
        yield
    finally:
        done.set()
        keeper.join()
