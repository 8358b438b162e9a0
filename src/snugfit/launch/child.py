"""A rank that `children` starts, as `python -m snugfit.launch.child DIR RANK SIZE`."""

import fcntl
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from snugfit.launch.failures import as_reported, is_echo
from snugfit.run_dir.files import write_whole
from snugfit.startup import exit_at_once, importing_torch


def main(meeting: Path, rank: int, size: int) -> NoReturn:
    _die_with_parent()
    try:
        _run(meeting, rank, size)
    except BaseException as error:
        kind, reported = "echo" if is_echo(error) else "failure", as_reported(error, rank)
        report = meeting / f"{kind}-{time.monotonic_ns():020d}-{rank}"
        write_whole(report, f"{type(reported).__name__}\n{reported}")
        exit_at_once(1)
    exit_at_once(0)  # closing a process group can wait forever for a rank that has gone


def _run(meeting: Path, rank: int, size: int) -> None:
    # Imported late, so that the parent's death is noticed during these seconds too.
    with importing_torch():
        import torch.distributed as dist

        from snugfit.launch.rank import PATIENCE, join_ranks, run_rank
        from snugfit.launch.serialize import deserialize_job

    config, make_observer = deserialize_job((meeting / "job").read_bytes())
    store = dist.FileStore(str(meeting / "store"), size)
    store.set_timeout(PATIENCE)
    run_rank(config, join_ranks(rank, size, rank, size, store), make_observer)


def _die_with_parent() -> None:
    """Its death closes our input. That ends this process group, with all that rewards started."""
    pipe = os.dup(0)
    with Path(os.devnull).open() as nothing:  # or a reward that reads input would wait forever
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # the kernel does it too, since a reward may starve that thread
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
