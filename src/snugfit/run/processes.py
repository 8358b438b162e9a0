"""Running a job in this process, as one of torchrun's, or in children that it starts."""

import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from snugfit import errors
from snugfit.config import Config
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError, OutOfMemoryError, SnugfitError, StoppedError
from snugfit.run.loop import Run
from snugfit.run.observer import Observer
from snugfit.run.planning import default_ranks, local_device, use_expandable_segments
from snugfit.run.signals import STOP_SIGNALS, handling_stop_signals

log = logging.getLogger(__name__)

MakeObserver = Callable[[], Observer]

# A rank may wait long for another that saves or scores. A dead one is its launcher's to notice.
PATIENCE = timedelta(hours=12)
_POLL_SECONDS = 0.05
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_job(config: Config, make_observer: MakeObserver) -> None:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        _run_under_torchrun(config, make_observer)
        return
    count = config.resources.ranks or default_ranks()
    while True:
        try:
            if count == 1:
                use_expandable_segments()
                run_rank(config, Ranks(local_device()), make_observer)
            else:
                _run_children(config, count, make_observer)
            return
        except OutOfMemoryError as error:
            log.warning("%s", error)
        finally:
            _release_memory()


def run_rank(config: Config, ranks: Ranks, make_observer: MakeObserver) -> None:
    """Only the first rank speaks: the others would say the same."""
    observer = make_observer() if ranks.leads else Observer()
    if not ranks.leads:
        logging.getLogger("snugfit").setLevel(logging.ERROR)
    try:
        Run(config, ranks, observer).execute()
    finally:
        observer.close()


def join_ranks(
    rank: int, size: int, index: int, per_machine: int, store: dist.Store | None
) -> Ranks:
    """`index` is the rank's number on its machine. Without a store, torchrun's is used."""
    use_expandable_segments()
    device = local_device(index)
    if device.type == "cuda" and per_machine > torch.cuda.device_count():
        # NCCL refuses two ranks on one card unless it takes them for two machines.
        os.environ.setdefault("NCCL_HOSTID", f"snugfit-rank-{rank}")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=PATIENCE)
    control = dist.new_group(backend="gloo", timeout=PATIENCE)
    return Ranks(device, rank, size, per_machine, control)


def _run_under_torchrun(config: Config, make_observer: MakeObserver) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    index = int(os.environ.get("LOCAL_RANK", 0))
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if size % per_machine:
        raise InputError("Every machine must run the same number of ranks.")
    ranks = join_ranks(rank, size, index, per_machine, None)
    run_rank(config, ranks, make_observer)
    _release_memory()  # a graph that holds a collective would keep its group from closing
    dist.destroy_process_group()


def _release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)


def _run_children(config: Config, count: int, make_observer: MakeObserver) -> None:
    if 0 < torch.cuda.device_count() < count:
        log.warning("%d ranks share %d GPUs, which is slow.", count, torch.cuda.device_count())
    threads = str(max(1, torch.get_num_threads() // count))
    environment = {"OMP_NUM_THREADS": threads, **os.environ}
    environment |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    environment["PYTHONPATH"] = os.pathsep.join(path or "." for path in sys.path)
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int) -> None:
        for child in children:
            child.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="snugfit-") as meeting, handling_stop_signals(pass_on):
        Path(meeting, "job").write_bytes(cloudpickle.dumps((config, make_observer)))
        try:
            for rank in range(count):
                command = [
                    sys.executable,
                    "-m",
                    "snugfit.run.child",
                    meeting,
                    str(rank),
                    str(count),
                ]
                # A child exits when its input closes. In a session of its own, it hears a
                # terminal's Ctrl-C once, from here, and not twice.
                children.append(
                    subprocess.Popen(
                        command, env=environment, stdin=subprocess.PIPE, start_new_session=True
                    )
                )
            statuses = _wait_for_all_or_a_failure(children)
        finally:
            for child in children:
                child.kill()
                child.communicate()
        if any(statuses):
            raise _first_cause(Path(meeting), statuses)


def _wait_for_all_or_a_failure(children: list[subprocess.Popen[bytes]]) -> list[int | None]:
    while True:
        statuses = [child.poll() for child in children]
        if any(statuses) or None not in statuses:
            return [child.poll() for child in children]
        time.sleep(_POLL_SECONDS)


def _first_cause(meeting: Path, statuses: list[int | None]) -> SnugfitError:
    """A rank that was killed leaves no report, and the others' reports only echo its death."""
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            name = signal.Signals(-status).name
            if -status in STOP_SIGNALS:
                return StoppedError(f"Stopped by {name}. The same command carries on.")
            hint = " The host may have run out of memory." if name == "SIGKILL" else ""
            return SnugfitError(f"Rank {rank} was killed by {name}.{hint}")
    for rank, status in enumerate(statuses):
        if status and not any(meeting.glob(f"failure-*-{rank}")):
            return SnugfitError(f"Rank {rank} exited with status {status}.")
    kind, _, message = min(meeting.glob("failure-*")).read_text("utf-8").partition("\n")
    return getattr(errors, kind)(message)
