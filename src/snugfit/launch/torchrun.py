"""Being one of the ranks that torchrun, or a launcher with the same variables, has started."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from threading import Thread

import torch
import torch.distributed as dist

from snugfit.config import Config
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError, OutOfMemoryError, SnugfitError
from snugfit.launch.failures import is_echo
from snugfit.launch.rank import PATIENCE, MakeObserver, join_ranks, release_memory, run_rank
from snugfit.startup import exit_at_once

_SECONDS_TO_SPEAK = 5
"""A launcher ends every rank when one exits, so those with nothing to say wait for the one."""


def launched_ranks() -> int | None:
    """How many ranks a launcher has started, if one has."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    size = int(os.environ["WORLD_SIZE"])
    # Kubeflow sets those two in every pod. A pod that is alone may start its own ranks.
    return size if size > 1 or "LOCAL_RANK" in os.environ else None


def run_launched(config: Config, make_observer: MakeObserver) -> None:
    """The first rank to fail raises its error. The others exit without a word."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Several pods without torchrun have one rank each, which would leave their other GPUs idle.
    if "LOCAL_RANK" not in os.environ and (asked := config.resources.ranks) not in (None, 1, size):
        raise InputError(
            f"RANK and WORLD_SIZE make this process one of {size} ranks, so it cannot start "
            f"--ranks {asked}. Start it with torchrun --nproc-per-node {asked} on each machine."
        )
    index = int(os.environ.get("LOCAL_RANK", 0))
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # The launcher's store outlasts a restart, and a script may train more than once.
    start = _launcher_store().add(f"snugfit/starts/{rank}", 1)
    store = dist.PrefixStore(f"snugfit/{start}", _launcher_store())
    ranks = join_ranks(rank, size, index, per_machine, store)
    lifeline = _Lifeline(ranks, store)
    try:
        if len(set(ranks.gather(per_machine))) > 1 or size % per_machine:
            raise InputError("Every machine must run the same number of ranks.")
        run_rank(config, ranks, make_observer)
    except Exception as error:
        if is_echo(error) or not _is_first_to_fail(store):
            lifeline.exit(error.exit_status if isinstance(error, SnugfitError) else 1)
        lifeline.has_cause = True
        if isinstance(error, OutOfMemoryError):
            hint = "That needs the launcher to start the ranks again, as --max-restarts does."
            raise OutOfMemoryError(f"{error} {hint}") from None
        raise
    lifeline.close()
    release_memory()  # a graph that holds a collective would keep its group from closing
    dist.destroy_process_group()


@cache
def _launcher_store() -> dist.Store:
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    except ValueError as error:
        raise InputError(f"RANK and WORLD_SIZE are set, as by torchrun, but: {error}") from error
    return store


def _is_first_to_fail(store: dist.Store) -> bool:
    with suppress(RuntimeError):  # the store has gone with the machine that failed first
        return store.add("failures", 1) == 1
    return False


class _Lifeline:
    """Ends this rank when another has gone, even while it waits inside a device's collective.

    A launcher watches only its own machine. So the leader waits on a connection to each rank, and
    each on one to the leader: a process that ends closes its own.
    """

    def __init__(self, ranks: Ranks, store: dist.Store) -> None:
        self.has_cause = False
        self._store = store
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
        self._peers = range(1, ranks.size) if ranks.leads else range(1)
        self._threads = [Thread(target=self._watch, args=(p,), daemon=True) for p in self._peers]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        for peer in self._peers:
            dist.send(torch.zeros(1), peer, self._group)
        for thread in self._threads:
            thread.join()

    def exit(self, status: int) -> None:
        time.sleep(_SECONDS_TO_SPEAK)
        exit_at_once(status)  # closing a process group can wait forever for a rank that has gone

    def _watch(self, peer: int) -> None:
        try:
            dist.recv(torch.zeros(1), peer, self._group)
        except RuntimeError:
            if self.has_cause:
                return
            if _is_first_to_fail(self._store):
                print(f"error: Rank {peer} has gone, so the run stops.", file=sys.stderr)
            self.exit(1)
