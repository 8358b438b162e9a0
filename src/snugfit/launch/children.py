"""Starting a job's ranks as children of this process, and ending them all when one fails."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from snugfit import errors
from snugfit.errors import OutOfMemoryError, SnugfitError, StoppedError
from snugfit.run_dir.signals import STOP_SIGNALS, StopRequest, handling_stop_signals

log = logging.getLogger(__name__)

Child = subprocess.Popen[bytes]

_POLL_SECONDS = 0.05
_SECONDS_TO_FIND_THE_CAUSE = 20
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_children(job: bytes, count: int) -> None:
    """They meet in a private folder, where one that fails leaves its report."""
    if 0 < torch.cuda.device_count() < count:
        log.warning("%d ranks share %d GPUs, which is slow.", count, torch.cuda.device_count())
    children: list[Child] = []
    stop = StopRequest(can_wait=True)

    def pass_on(number: int) -> None:
        stop(number)
        for child in children:
            child.send_signal(signal.SIGTERM)

    with tempfile.TemporaryDirectory(prefix="snugfit-") as name, handling_stop_signals(pass_on):
        meeting = Path(name)
        (meeting / "job").write_bytes(job)
        try:
            for rank in range(count):
                children.append(_start(meeting, rank, count))
            if stop.made:
                pass_on(signal.SIGTERM)
            failure = _first_failure(children, meeting)
        finally:
            for child in children:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # with whatever its rewards started
            for child in children:
                child.communicate()
    if stop.made and isinstance(failure, OutOfMemoryError):
        raise StoppedError("Stopped. The same command carries on.")
    if failure is not None:
        raise failure


def _start(meeting: Path, rank: int, count: int) -> Child:
    environment = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        **os.environ,
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "snugfit.launch.child",
        *map(str, (meeting, rank, count)),
    ]
    # A child exits when its input closes. In a session of its own, it hears a terminal's Ctrl-C
    # once, from here, and not twice.
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _first_failure(children: list[Child], meeting: Path) -> SnugfitError | None:
    """A killed rank can take longer to be gone than the others take to miss it."""
    give_up = float("inf")
    while True:
        statuses = [child.poll() for child in children]
        if any(statuses):
            if cause := _cause(meeting, statuses):
                return cause
            give_up = min(give_up, time.monotonic() + _SECONDS_TO_FIND_THE_CAUSE)
        if None not in statuses or time.monotonic() > give_up:
            return _earliest_report(meeting, "echo")
        time.sleep(_POLL_SECONDS)


def _cause(meeting: Path, statuses: list[int | None]) -> SnugfitError | None:
    if reported := _earliest_report(meeting, "failure"):
        return reported
    for rank, status in enumerate(statuses):
        if not status or any(meeting.glob(f"echo-*-{rank}")):
            continue
        if status > 0:
            return SnugfitError(f"Rank {rank} exited with status {status}.")
        if -status in STOP_SIGNALS:
            return StoppedError("Stopped before training began. The same command carries on.")
        name = {s.value: s.name for s in signal.Signals}.get(-status, f"signal {-status}")
        hint = " The host may have run out of memory." if name == "SIGKILL" else ""
        return SnugfitError(f"Rank {rank} was killed by {name}.{hint}")
    return None


def _earliest_report(meeting: Path, kind: str) -> SnugfitError | None:
    report = min(meeting.glob(f"{kind}-*"), default=None)
    if report is None:
        return None
    name, _, message = report.read_text("utf-8").partition("\n")
    return getattr(errors, name, SnugfitError)(message)
