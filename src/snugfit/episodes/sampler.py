"""The sampler of episodes: from prompts to a batch of trajectories with several turns."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from snugfit.chat.conversation import shared_length
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch, Sampled
from snugfit.engine.metrics import Metrics
from snugfit.engine.model import LanguageModel
from snugfit.engine.trajectories import Trajectories
from snugfit.engine.transcripts import Transcripts
from snugfit.episodes.episode import Episode, Setting
from snugfit.episodes.interrupts import allow_processor_limits
from snugfit.errors import RewardError, SnugfitError
from snugfit.rollout.sampler import Sampler
from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Prefix, Request

_GRACE_SECONDS = 0.005
"""A reply that is this quick joins the next round, and so keeps its row in step with the others."""
_IDLE_SECONDS = 0.05
"""With nothing to decode, a rank waits this long before it asks the rest of its team."""

_Given = tuple[int, list[int]]
"""A row, and the tokens that lead to its next turn. With none, it is over."""


class EpisodeSampler(Sampler):
    """Prompts are dealt out to ranks as rewards deal them, so an environment stays on one rank.

    That rank reads the turns and makes the calls. Where a team decodes together, it tells the
    others what each row is given, and all admit it in the same round.
    """

    def __init__(self, policy: LanguageModel, setting: Setting, metrics: Metrics) -> None:
        super().__init__(policy, setting.prompt_limit, setting.limit, metrics)
        self._setting, self._ranks = setting, policy.trunk.ranks
        self.in_fixed_order = self._ranks.device.type == "cpu"
        """Whether replies wait until no row can decode, so that no result depends on the clock."""
        allow_processor_limits()

    def sample(
        self,
        prompts: Sequence[Example],
        per_prompt: int,
        params: SamplingParams,
        rng: np.random.Generator,
    ) -> Batch:
        owners = np.arange(len(prompts) * per_prompt) // per_prompt
        hosts, team_size = owners % self._ranks.size, self.view.team_size
        hosted = np.flatnonzero(hosts == self._ranks.rank).tolist()
        examples = [example for example in prompts for _ in range(per_prompt)]
        episodes, prompt_ids = self._begin(examples, hosted)
        is_decoded = hosts // team_size == self._ranks.rank // team_size
        turn_tokens = self._setting.toolkit.options.max_turn_tokens or self._limit

        def requests() -> Iterator[Request]:
            prefix = Prefix([-1])
            for row, ids in enumerate(prompt_ids):
                uniforms = rng.random(self._limit, np.float32)  # on every rank, to stay in step
                if is_decoded[row]:
                    own = ids[:-1], examples[row].images
                    prefix = prefix if (prefix.tokens, prefix.images) == own else Prefix(*own)
                    yield Request(prefix, ids[-1], uniforms, row, turn_tokens)

        preemptions = self._play(requests(), int(is_decoded.sum()), episodes, params)
        self._metrics.count("preemptions", sum(self._ranks.gather(preemptions)) // team_size)
        groups = [prompt_ids[a:b] for a, b in pairwise(range(0, len(owners) + 1, per_prompt))]
        shared = [
            replace(example, prompt=group[0][: shared_length(*group)])
            for example, group in zip(prompts, groups, strict=True)
        ]
        openings = [
            ids[len(shared[owner].prompt) :] for ids, owner in zip(prompt_ids, owners, strict=True)
        ]
        return Batch(shared, *self._gathered(episodes, openings, owners, params))

    def _begin(
        self, examples: Sequence[Example], hosted: list[int]
    ) -> tuple[dict[int, Episode], list[list[int]]]:
        """This rank's episodes by row, and every row's prompt. A failure is raised on all ranks."""
        toolkit, episodes, failure = self._setting.toolkit, {}, None
        try:
            lent = toolkit.lend([toolkit.name_in(examples[row].columns) for row in hosted])
            for row, environment in zip(hosted, lent, strict=True):
                episodes[row] = Episode(self._setting, examples[row], environment)
        except SnugfitError as error:
            failure = str(error)
        prompts = [list(example.prompt) for example in examples]
        own = {
            row: one.prompt_ids for row, one in episodes.items() if one.prompt_ids != prompts[row]
        }
        for their_failure, changed in self._ranks.gather((failure, own)):
            if their_failure is not None:
                raise RewardError(their_failure)
            for row, ids in changed.items():
                prompts[row] = ids
        return episodes, prompts

    def _play(
        self,
        requests: Iterator[Request],
        count: int,
        episodes: Mapping[int, Episode],
        params: SamplingParams,
    ) -> int:
        """Run the `count` requests to their ends. Returns how many had to fill the cache again."""
        waiting: dict[int, Request] = {}
        done = 0
        with self.engine(params, resumes=True) as engine:
            engine.add(requests)
            while (ended := engine.step()) is not None or waiting:
                for request in ended or ():
                    waiting[request.row] = request
                    if request.row in episodes:
                        episodes[request.row].take_turn(request)
                if not waiting or (self.in_fixed_order and ended == []):
                    continue
                own = {row: episodes[row] for row in waiting if row in episodes}
                for row, given in self._agreed(self._arrived(own, ended)):
                    if given:
                        engine.resume(waiting.pop(row), given)
                    else:
                        if row in episodes:
                            episodes[row].experts = waiting[row].all_experts
                        engine.release(waiting.pop(row))
                        done += 1
                self.on_progress(done / count)
        return engine.preemptions

    def _arrived(self, waiting: Mapping[int, Episode], ended: list[Request] | None) -> list[_Given]:
        """What has come for these episodes. `ended` is None if no row can decode."""
        pending = [one.replies for one in waiting.values() if one.replies is not None]
        if self.in_fixed_order:
            rows = [row for row, one in waiting.items() if ended is None or one.replies is None]
        else:
            if ended is None:
                wait(pending, _IDLE_SECONDS, FIRST_COMPLETED)
            fresh = (waiting[r.row].replies for r in ended or () if r.row in waiting)
            wait(filter(None, fresh), _GRACE_SECONDS)
            rows = [row for row, one in waiting.items() if not one.replies or one.replies.done()]
        return [(row, waiting[row].given()) for row in rows]

    def _agreed(self, own: list[_Given]) -> list[_Given]:
        """Those of the whole team, in the order of the rows."""
        shares: list[Any] = [own] * self.view.team_size
        if len(shares) > 1:
            assert self._ranks.mesh is not None
            dist.all_gather_object(shares, own, self._ranks.mesh.get_group("shards"))
        return sorted(chain(*shares))

    def _gathered(
        self,
        episodes: Mapping[int, Episode],
        openings: list[list[int]],
        owners: np.ndarray,
        params: SamplingParams,
    ) -> tuple[Trajectories, np.ndarray, Sampled]:
        """All ranks' episodes, as the arguments of a `Batch`. No token leaves its rank."""
        responses, logprobs = [], []
        for row, one in episodes.items():
            size = len(openings[row])
            responses.append(Response(openings[row] + [*one.tokens], [False] * size + one.trained))
            logprobs += [np.zeros(size), one.logprobs]
        own = Trajectories.of(responses)
        own.tokens.values["logprob"] = np.concatenate([[], *logprobs])

        figures = [(row, one.finished, one.turns, one.failures) for row, one in episodes.items()]
        table = np.array([*chain(*self._ranks.gather(figures))])
        order = table[:, 0].argsort()
        _, finished, turns, failures = table[order].T
        self._metrics.mean("turns", float(turns.mean()), len(turns))
        self._metrics.count("tool_failures", int(failures.sum()))

        own = self.with_experts(own, (one.experts for one in episodes.values()))
        trajectories = own.pooled(self._ranks).take(order)
        held = [episodes[row].transcript if row in episodes else None for row in range(len(owners))]
        sampled = Sampled(
            torch.from_numpy(finished > 0),
            int(trajectories.tokens.sizes.max()),
            params.temperature,
            self._policy.updates,
            Transcripts(held, np.array([*map(len, openings)])),
        )
        return trajectories, owners, sampled
