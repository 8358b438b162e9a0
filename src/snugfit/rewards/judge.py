"""Combining a job's rewards into one score for each completion, and reporting on them."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from snugfit.config import RewardOptions
from snugfit.data.render import Renderer
from snugfit.engine.batch import Batch
from snugfit.engine.tally import Tally
from snugfit.rewards.completions import Group, decode_groups

log = logging.getLogger(__name__)

_STEPS_BEFORE_WARNING = 3


class Reward(Protocol):
    name: str

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """For each completion: None if this reward does not apply, NaN if it failed."""


class Judge:
    def __init__(
        self, rewards: Sequence[Reward], options: RewardOptions, renderer: Renderer, tally: Tally
    ) -> None:
        self._rewards, self._options = rewards, options
        self._renderer, self._tally = renderer, tally
        self._weights = options.reward_weights or (1.0,) * len(rewards)
        self._names = _distinct([reward.name for reward in rewards])
        self._scored: list[tuple[Batch, list[Group], Tensor]] = []
        self._streaks: Counter[str] = Counter()

    def score(self, batch: Batch) -> Tensor:
        """[responses]: the weighted sum, clipped and then penalised. NaN where there is none."""
        assert batch.sampled is not None, "only a rollout can be scored"
        groups = decode_groups(batch, self._renderer)
        total, given = torch.zeros(len(batch)), torch.zeros(len(batch), dtype=torch.bool)
        for name, reward, weight in zip(self._names, self._rewards, self._weights, strict=True):
            values = reward.score(groups)
            applies = torch.tensor([value is not None for value in values])
            scores = torch.tensor([value or 0.0 for value in values])
            self._report(f"reward/{name}", scores[applies])
            total += weight * scores
            given |= applies
        total[~given | total.isinf()] = torch.nan

        finished = batch.sampled.finished
        self._report("reward", total)
        self._report("response_tokens", batch.lengths.float())
        self._report("finished", finished.float())
        self._scored.append((batch, groups, total))
        return self._shaped(total, finished)

    def end_step(self, keep: int) -> list[dict[str, Any]]:
        """Warn if there is nothing to learn from. Returns `keep` samples of the step, or all."""
        samples = []
        for batch, groups, rewards in self._scored:
            assert batch.sampled is not None
            self._watch(batch, rewards)
            completions = [completion for group in groups for completion in group]
            for row, completion in enumerate(completions[: None if keep < 0 else keep]):
                reward = float(rewards[row])
                samples.append(
                    {
                        "prompt": completion.prompt,
                        "completion": completion.text,
                        "prompt_ids": list(completion.example.prompt),
                        "completion_ids": list(completion.ids),
                        "logprobs": batch.sampled.logprobs[row, : len(completion.ids)].tolist(),
                        "finished": bool(batch.sampled.finished[row]),
                        "reward": None if math.isnan(reward) else reward,
                    }
                )
        self.forget()
        return samples[: None if keep < 0 else keep]

    def forget(self) -> None:
        self._scored.clear()

    def _shaped(self, rewards: Tensor, finished: Tensor) -> Tensor:
        clip, penalty = self._options.score_clip, self._options.missing_stop_penalty
        if clip is not None:
            rewards = rewards.clamp(-clip, clip)
        if penalty is None:
            return rewards
        kept = rewards if self._options.missing_stop_mode == "subtract" else rewards * 0
        return torch.where(finished, rewards, kept - penalty)

    def _report(self, name: str, values: Tensor) -> None:
        values = values[values.isfinite()]
        self._tally.mean(name, float(values.mean()), len(values))

    def _watch(self, batch: Batch, rewards: Tensor) -> None:
        assert batch.sampled is not None
        shaped = self._shaped(rewards, batch.sampled.finished)
        given = shaped[shaped.isfinite()]
        constant = len(given) > 1 and len(given.unique()) == 1
        # A few may stop by chance, which is no comfort if none earns anything.
        unfinished = float((~batch.sampled.finished).float().mean())
        cut_off = unfinished == 1 or (constant and unfinished > 0.5)
        symptoms = {
            "all or most completions were cut off at the limit. If they need more room to earn a "
            "reward, raise --max-response-tokens": cut_off,
            "every completion got the same reward, so there is no learning signal": constant,
            "no completion got a reward, so there is no learning signal": not len(given),
        }
        for symptom, present in symptoms.items():
            self._streaks[symptom] = self._streaks[symptom] + 1 if present else 0
            if self._streaks[symptom] == _STEPS_BEFORE_WARNING:
                log.warning("For %d steps in a row, %s.", _STEPS_BEFORE_WARNING, symptom)


def _distinct(names: list[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name}{names[: index + 1].count(name)}"
        for index, name in enumerate(names)
    ]
