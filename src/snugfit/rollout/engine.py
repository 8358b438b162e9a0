"""The rollout engine, which serves requests: add some, step, and collect the turns that end."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from snugfit.models.backbone import Backbone
from snugfit.rollout.runner import ModelRunner
from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Request, Scheduler
from snugfit.rollout.stock_runner import StockRunner
from snugfit.rollout.stops import StopStrings


class RolloutEngine:
    """One rollout's requests, on an opened runner. A round is at most `steps` decode steps.

    With LongRoPE, requests that outgrow the short frequencies pause until all others are done,
    and then fill their cache anew.
    """

    def __init__(
        self,
        runner: ModelRunner | StockRunner,
        backbone: Backbone,
        params: SamplingParams,
        stops: StopStrings | None,
        rows: int,
        steps: int,
    ) -> None:
        self._runner, self._backbone, self._params, self._stops = runner, backbone, params, stops
        self._scheduler = Scheduler(runner.page_pool(), rows, steps, runner.seats)
        self._short_positions = backbone.short_positions
        self._paused: list[Request] = []
        self._waiting = self.preemptions = 0
        self.sampled_tokens, self.total_entropy = 0, 0.0
        self.on_tokens: Callable[[Sequence[Request]], None] = lambda requests: None
        if self._short_positions is not None:
            backbone.context.long_rope = False

    def add(self, requests: Iterable[Request]) -> None:
        self._scheduler.add(self._able_to_run(requests))

    def step(self) -> list[Request] | None:
        """Run a round. Returns the requests whose turn it ended, or None if none could run.

        Each of them then waits, until it is either resumed or released.
        """
        runner, scheduler = self._runner, self._scheduler
        work = scheduler.next_round()
        if work is None:
            return self._go_long() if self._paused and not self._waiting else None
        self.preemptions += len(work.resumed)
        runner.prefill(work.new_prefixes, work.resumed)
        runner.extend(work.extended)
        drawn = runner.decode(work.running, work.steps, self._params)
        for request, tokens, logprobs, entropies in zip(work.running, *drawn, strict=True):
            self._record(request, tokens, logprobs, entropies)
        self.on_tokens(work.running)

        ended = []
        for request in scheduler.end_round():
            if request.has_ended:
                ended.append(request)
            else:
                self._pause(request)
        self._waiting += len(ended)
        return ended

    def resume(self, request: Request, given: Sequence[int]) -> None:
        """Sample another turn after the `given` tokens, which must leave room for one."""
        self._waiting -= 1
        request.give(given)
        if request.remaining:
            self._scheduler.resume(request)
        else:
            self._pause(request)

    def release(self, request: Request) -> None:
        self._waiting -= 1
        self._scheduler.release(request)

    def _record(
        self, request: Request, tokens: list[int], logprobs: list[float], entropies: list[float]
    ) -> None:
        """Keep the new tokens up to the first that is a stop token, or completes a stop string."""
        stop_ids = self._params.stop_ids
        end = next((count for count, token in enumerate(tokens, 1) if token in stop_ids), None)
        if self._stops is not None:
            end = self._stops.find(request, tokens[:end]) or end
        request.tokens.extend(tokens[:end])
        request.logprobs.extend(logprobs[:end])
        request.finished = end is not None
        self.sampled_tokens += len(tokens[:end])
        self.total_entropy += sum(entropies[:end])

    def _able_to_run(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            short = self._short_positions
            request.pause_at = sys.maxsize if short is None else short - len(request.prefix.tokens)
            if request.remaining:
                yield request
            else:
                self._paused.append(request)

    def _pause(self, request: Request) -> None:
        self._scheduler.release(request)
        self._paused.append(request)

    def _go_long(self) -> list[Request] | None:
        self._backbone.context.long_rope, self._short_positions = True, None
        paused, self._paused = self._paused, []
        self.add(sorted(paused, key=lambda request: request.row))
        return self.step()
