"""Who decodes next, and in which pages of the cache. Bookkeeping only: there is no tensor here."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.planner.storage import PAGE_TOKENS, ceil_div

SCRATCH_PAGE = 0
"""Takes the writes of filler tokens, and belongs to no one."""


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


@dataclass(eq=False)
class Stem:
    """A prompt less its last token. Its pages are shared by all its running completions."""

    tokens: Sequence[int]
    pages: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Completion:
    """The prompt's last token is its first input, so that every token comes from a decode step."""

    stem: Stem
    opener: int
    uniforms: Sequence[float]
    """One random number for each token up to the limit, so no schedule changes what is drawn."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    pages: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return 0 if self.finished else len(self.uniforms) - len(self.tokens)

    @property
    def next_input(self) -> int:
        return self.tokens[-1] if self.tokens else self.opener

    @property
    def past_inputs(self) -> list[int]:
        return [self.opener, *self.tokens][:-1]


class Round(NamedTuple):
    """Fill the cache for the stems and the pre-empted completions, then decode `steps` times."""

    new_stems: list[Stem]
    resumed: list[Completion]
    running: list[Completion]
    steps: int


class Scheduler:
    """First come, first served. When pages run out, the youngest completion waits again."""

    def __init__(
        self, completions: Sequence[Completion], pages: int, most_rows: int, most_steps: int
    ) -> None:
        self._waiting = deque(completions)
        self._running: list[Completion] = []
        self._free = [page for page in reversed(range(pages)) if page != SCRATCH_PAGE]
        self._most_rows, self._most_steps = most_rows, most_steps
        self.preemptions = 0

    def next_round(self) -> Round | None:
        """Reserve the pages for some steps ahead. None once every completion has ended."""
        new_stems: list[Stem] = []
        resumed = []
        if self._grow_running():
            while self._waiting and self._has_room_for(self._waiting[0]):
                completion = self._waiting.popleft()
                if not completion.stem.users:
                    completion.stem.pages = self._take(pages_for(len(completion.stem.tokens)))
                    new_stems.append(completion.stem)
                completion.stem.users += 1
                completion.pages = self._take(self._pages_wanted(completion))
                self._running.append(completion)
                if completion.tokens:
                    resumed.append(completion)
        if not self._running:
            if self._waiting:
                raise RuntimeError("The cache cannot hold even one completion.")
            return None
        steps = min(self._most_steps, *(completion.remaining for completion in self._running))
        return Round(new_stems, resumed, list(self._running), steps)

    def record(
        self,
        tokens: Sequence[Sequence[int]],
        logprobs: Sequence[Sequence[float]],
        stop_ids: Collection[int],
    ) -> None:
        """Take each running completion's new tokens, up to its first stop token."""
        for completion, drawn, scores in zip(self._running, tokens, logprobs, strict=True):
            stop = next((index for index, token in enumerate(drawn) if token in stop_ids), None)
            end = None if stop is None else stop + 1
            completion.tokens += drawn[:end]
            completion.logprobs += scores[:end]
            completion.finished = stop is not None
            if not completion.remaining:
                self._release(completion)
        self._running = [completion for completion in self._running if completion.remaining]

    def _grow_running(self) -> bool:
        """Returns whether all could grow without a pre-emption."""
        before = self.preemptions
        while sum(map(self._pages_wanted, self._running)) > len(self._free):
            youngest = self._running.pop()
            self._release(youngest)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
        for completion in self._running:
            completion.pages += self._take(self._pages_wanted(completion))
        return self.preemptions == before

    def _has_room_for(self, completion: Completion) -> bool:
        wanted = self._pages_wanted(completion)
        if not completion.stem.users:
            wanted += pages_for(len(completion.stem.tokens))
        # A spare page for each that may still grow, or the newcomer would be pushed out at once.
        spare = sum(len(c.pages) < pages_for(len(c.uniforms)) for c in self._running)
        return len(self._running) < self._most_rows and wanted + spare <= len(self._free)

    def _pages_wanted(self, completion: Completion) -> int:
        ahead = min(self._most_steps, completion.remaining)
        return pages_for(len(completion.tokens) + ahead) - len(completion.pages)

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _release(self, completion: Completion) -> None:
        self._free += completion.pages
        completion.pages = []
        completion.stem.users -= 1
        if not completion.stem.users:
            self._free += completion.stem.pages
            completion.stem.pages = []
