"""The scheduler: which requests decode next, and in which pages of the cache. It has no tensor."""

import sys
from array import array
from collections import deque
from collections.abc import Collection, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from snugfit.kernels import ceil_div
from snugfit.kernels.attention import PAGE_TOKENS

SCRATCH_PAGE = 0
"""Takes the writes of filler tokens, and belongs to no one."""


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class Prefix:
    """The tokens that a prompt's requests share. So do its pages, while any of them runs."""

    tokens: Sequence[int]
    pages: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False, slots=True)
class Request:
    """One completion while it is generated."""

    prefix: Prefix
    last_prompt_token: int
    uniforms: Sequence[float] | np.ndarray
    """One random number for each token up to the limit, so no schedule changes what is drawn."""
    row: int = 0
    """Where it stands in the step's batch."""
    pause_at: int = sys.maxsize
    """With this many tokens it leaves the scheduler, though it has not ended."""
    tokens: MutableSequence[int] = field(default_factory=lambda: array("i"))
    logprobs: MutableSequence[float] = field(default_factory=lambda: array("f"))
    finished: bool = False
    pages: list[int] = field(default_factory=list)

    @property
    def limit(self) -> int:
        return min(len(self.uniforms), self.pause_at)

    @property
    def remaining(self) -> int:
        return 0 if self.finished else self.limit - len(self.tokens)

    @property
    def next_input(self) -> int:
        return self.tokens[-1] if self.tokens else self.last_prompt_token

    @property
    def past_inputs(self) -> list[int]:
        return [self.last_prompt_token, *self.tokens][:-1]


class Round(NamedTuple):
    """Fill the cache for the prefixes and the pre-empted requests, then decode `steps` times."""

    new_prefixes: list[Prefix]
    resumed: list[Request]
    running: list[Request]
    steps: int


class Scheduler:
    """First come, first served. When pages run out, the youngest request waits again.

    It takes a request from `requests` only when that is next, and keeps none that has ended.
    """

    def __init__(
        self, requests: Iterable[Request], pages: int, most_rows: int, most_steps: int
    ) -> None:
        self._arriving = iter(requests)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._free = [page for page in reversed(range(pages)) if page != SCRATCH_PAGE]
        self._most_rows, self._most_steps = most_rows, most_steps

    def next_round(self) -> Round | None:
        """Reserve the pages for some steps ahead. None once every request has ended."""
        new_prefixes, resumed = self._admit() if self._grow_running() else ([], [])
        if not self._running:
            if self._waiting:
                raise RuntimeError("The cache cannot hold even one completion.")
            return None
        steps = min(self._most_steps, *(request.remaining for request in self._running))
        return Round(new_prefixes, resumed, list(self._running), steps)

    def record(
        self,
        tokens: Sequence[Sequence[int]],
        logprobs: Sequence[Sequence[float]],
        stop_ids: Collection[int],
    ) -> None:
        """Take each running request's new tokens, up to its first stop token."""
        for request, drawn, scores in zip(self._running, tokens, logprobs, strict=True):
            stop = next((index for index, token in enumerate(drawn) if token in stop_ids), None)
            end = None if stop is None else stop + 1
            request.tokens.extend(drawn[:end])
            request.logprobs.extend(scores[:end])
            request.finished = stop is not None
            if not request.remaining:
                self._release(request)
        self._running = [request for request in self._running if request.remaining]

    def _grow_running(self) -> bool:
        """Returns whether all could grow without a pre-emption."""
        before, wanted = len(self._running), sum(map(self._pages_wanted, self._running))
        while wanted > len(self._free):
            youngest = self._running.pop()
            wanted -= self._pages_wanted(youngest)
            self._release(youngest)
            self._waiting.appendleft(youngest)
        for request in self._running:
            request.pages += self._take(self._pages_wanted(request))
        return len(self._running) == before

    def _admit(self) -> tuple[list[Prefix], list[Request]]:
        new_prefixes, resumed = [], []
        # A spare page for each that may still grow, or the newcomer would be pushed out at once.
        spare = sum(map(_may_grow, self._running))
        while request := self._waiting.popleft() if self._waiting else next(self._arriving, None):
            prefix, wanted = request.prefix, self._pages_wanted(request)
            shared = 0 if prefix.users else pages_for(len(prefix.tokens))
            if len(self._running) >= self._most_rows or wanted + shared + spare > len(self._free):
                self._waiting.appendleft(request)
                break
            if not prefix.users:
                prefix.pages = self._take(shared)
                new_prefixes.append(prefix)
            prefix.users += 1
            request.pages = self._take(wanted)
            spare += _may_grow(request)
            self._running.append(request)
            if request.tokens:
                resumed.append(request)
        return new_prefixes, resumed

    def _pages_wanted(self, request: Request) -> int:
        ahead = min(self._most_steps, request.remaining)
        return pages_for(len(request.tokens) + ahead) - len(request.pages)

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _release(self, request: Request) -> None:
        self._free += request.pages
        request.pages = []
        request.prefix.users -= 1
        if not request.prefix.users:
            self._free += request.prefix.pages
            request.prefix.pages = []


def _may_grow(request: Request) -> bool:
    return len(request.pages) < pages_for(request.limit)
