"""Starting and ending one of snugfit's own processes quickly."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keep the garbage collector away from the objects that torch and transformers make.

    They live as long as the process. Searching them takes a third of the time of the imports, and
    would pause a step now and then.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports them as leaks


def exit_at_once(status: int) -> NoReturn:
    """Without the interpreter's teardown, and with nothing printed lost."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
