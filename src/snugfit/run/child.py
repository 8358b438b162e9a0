"""A rank that `processes` starts, as `python -m snugfit.run.child DIR RANK SIZE`."""

import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from snugfit.errors import SnugfitError, StoppedError
from snugfit.run.files import write_whole


def main(meeting: Path, rank: int, size: int) -> NoReturn:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _run(meeting, rank, size)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            error = StoppedError("Interrupted. The same command carries on.")
        elif not isinstance(error, SnugfitError):
            error = SnugfitError(f"Rank {rank} failed.\n{traceback.format_exc().rstrip()}")
        report = meeting / f"failure-{time.monotonic_ns():020d}-{rank}"
        write_whole(report, f"{type(error).__name__}\n{error}")
        _exit(1)
    _exit(0)


def _run(meeting: Path, rank: int, size: int) -> None:
    # Imported late, so that the parent's death is noticed during these seconds too.
    import torch.distributed as dist

    from snugfit.run.processes import PATIENCE, join_ranks, run_rank

    config, make_observer = pickle.loads((meeting / "job").read_bytes())  # from our own parent
    store = dist.FileStore(str(meeting / "store"), size)
    store.set_timeout(PATIENCE)
    run_rank(config, join_ranks(rank, size, rank, size, store), make_observer)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _exit(status: int) -> NoReturn:
    """At once: closing a process group can wait forever for a rank that has gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
