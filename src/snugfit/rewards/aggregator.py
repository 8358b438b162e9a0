"""The reward aggregator: one score for each completion from all rewards, and their metrics."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.chat.images import image_files, with_image_parts
from snugfit.config import RewardOptions
from snugfit.data.render import Renderer
from snugfit.distributed.ranks import Ranks
from snugfit.engine.batch import Batch
from snugfit.engine.metrics import Metrics
from snugfit.engine.trajectories import Indices
from snugfit.images.files import ImageFile
from snugfit.images.thumbnails import MOST_THUMBNAILS, thumbnail
from snugfit.rewards.calls import finish
from snugfit.rewards.completions import decode_groups
from snugfit.rewards.functions import RewardFunction
from snugfit.rewards.groups import best_of_groups, equal_groups
from snugfit.rewards.model import RewardModel

log = logging.getLogger(__name__)

_STEPS_BEFORE_WARNING = 3
_ROUNDING = 1e-6  # weights that add up to a threshold may fall just short of it
_OWN_METRICS = re.compile(
    r"step|(critic_|pretrain_)?(loss|grad_norm)|lr|reward|reward_failures|kl|beta|logprob_gap|clipped|accuracy"
    r"|margin|finished|(response_)?tokens|step_seconds|(peak|planned)_bytes|(reward|seconds)/.*"
    r"|(initial_)?eval_.*|entropy|reward_std|equal_groups|turns|tool_failures|preemptions"
)
_OWN_COLUMNS = re.compile(
    r"step|(prompt|completion)(_ids)?|logprobs|trained|messages|thumbnails|finished|reward"
)


class Progress:
    """How far a run has come, as the `trainer_state` that TRL gives to reward functions."""

    def __init__(self, steps: int, steps_per_epoch: int, batch_size: int, ranks: Ranks) -> None:
        from transformers import TrainerState  # a slow import, which only online methods need

        self._steps_per_epoch = steps_per_epoch
        self.state = TrainerState(
            max_steps=steps,
            num_train_epochs=math.ceil(steps / steps_per_epoch),
            train_batch_size=batch_size,
            logging_steps=1,
            is_world_process_zero=ranks.leads,
            is_local_process_zero=ranks.rank % ranks.per_machine == 0,
        )

    def advance(self, done: int, logged: Sequence[Mapping[str, Any]] = ()) -> None:
        """`done` steps have been learnt from, and `logged` are new lines of metrics."""
        state = self.state
        state.global_step, state.epoch = done, done / self._steps_per_epoch
        # A resumed run's file may have lines of steps that will run again.
        for line in (line for line in logged if line["step"] <= done):
            state.log_history.append({k: v for k, v in line.items() if v is not None})
            state.num_input_tokens_seen += line.get("tokens") or 0


class RewardAggregator:
    def __init__(
        self,
        functions: Sequence[RewardFunction],
        models: Sequence[RewardModel],
        options: RewardOptions,
        renderer: Renderer,
        metrics: Metrics,
        progress: Progress,
        response_limit: int,
    ) -> None:
        self._functions, self._models, self._options = functions, models, options
        self._renderer, self._metrics, self.progress = renderer, metrics, progress
        self._limit = response_limit
        self._names = _distinct([f.name for f in functions] + [model.name for model in models])
        self._weights = [*options.reward_weights] or [1.0] * (len(options.reward) + len(models))
        given = len(options.reward)  # the other functions are environments' own rewards
        self._weights[given:given] = [1.0] * (len(functions) - given)
        self._scored: list[tuple[Batch, Tensor, Tensor, dict[str, list[Any]]]] = []
        """The step's batches, each with `finished`, its rewards and what `log_extra` was given."""
        self._totals: list[Tensor] = []
        self._bests: list[Tensor] = []
        """Since the last `summarise`: each completion's reward, and each prompt's best."""
        self._streaks: Counter[str] = Counter()
        for function in functions:
            function.trainer_state = progress.state

    def score(self, batch: Batch) -> Tensor:
        """[responses]: the weighted sum, clipped and then penalised. NaN where there is none."""
        assert batch.sampled is not None, "only a rollout can be scored"
        finished = batch.sampled.finished
        penalised = ~finished & bool(self._options.missing_stop_penalty)
        total, counts = torch.zeros(len(batch)), torch.zeros(len(batch), dtype=torch.bool)
        each = zip(self._names, self._values(batch), self._weights, strict=True)
        for name, values, weight in each:
            applies = torch.tensor([value is not None for value in values])
            scores = torch.tensor([value or 0.0 for value in values])
            failed = ~scores.isfinite()
            self._report(f"reward/{name}", scores[applies])
            self._metrics.count("reward_failures", int(failed.sum()))
            total += weight * _filled(scores, applies, batch.owners)
            counts |= applies & (~failed | penalised)
        total[~counts | total.isinf()] = torch.nan

        self._report("reward", total)
        self._report("response_tokens", batch.lengths.float())
        self._report("finished", finished.float())
        self._scored.append((batch, finished, total, self._take_logged()))
        self._totals.append(total)
        self._bests.append(best_of_groups(total, batch.owners))
        shaped = self._shaped(total, batch.sizes - batch.openings, finished)
        if self._names and len(batch) > len(batch.prompts):
            self._report("equal_groups", equal_groups(shaped, batch.owners).float())
        return shaped

    def end_step(self, keep: int) -> list[dict[str, Any]]:
        """Warn if there is nothing to learn. The leader gets `keep` samples, or all."""
        for batch, finished, rewards, _ in self._scored[:1] if self._names else ():
            self._watch(self._shaped(rewards, batch.sizes - batch.openings, finished), finished)
        self.summarise()
        return self.take_samples(keep)

    def summarise(self, pass_at: int | None = None, threshold: float = 1.0) -> None:
        """Report what takes all of a step's or an evaluation's rewards at once."""
        rewards, bests = (torch.cat([torch.zeros(0), *own]) for own in (self._totals, self._bests))
        self._totals, self._bests = [], []
        if len(given := rewards[rewards.isfinite()]):
            self._metrics.mean("reward_std", float(given.std()) if len(given) > 1 else 0.0)
        if pass_at:
            passes = bests[bests.isfinite()] >= threshold - _ROUNDING
            self._report(f"pass@{pass_at}", passes.float())

    def take_samples(self, keep: int) -> list[dict[str, Any]]:
        """Of the batches scored since the last call."""
        samples: list[dict[str, Any]] = []
        for batch, finished, rewards, columns in self._scored:
            count = (len(batch) if keep < 0 else keep) * self.progress.state.is_world_process_zero
            kept = batch.select(np.arange(len(batch))[:count], fetch=True)
            for row, completion in enumerate(chain(*decode_groups(kept, self._renderer))):
                own = row, slice(kept.openings[row], kept.sizes[row])
                prompt = with_image_parts(completion.prompt, _image_part)
                sample = {
                    "prompt": prompt,
                    "completion": completion.text,
                    "prompt_ids": list(completion.example.prompt),
                    "completion_ids": completion.ids,
                    "logprobs": kept.sampler_logprobs[own].tolist(),
                    "trained": kept.mask[own].tolist(),
                    "finished": bool(finished[row]),
                    "reward": None if rewards[row].isnan() else float(rewards[row]),
                }
                if transcript := completion.transcript:
                    sample["messages"] = [*prompt, *transcript.messages]
                if files := image_files(completion.prompt):
                    sample["thumbnails"] = [*map(thumbnail, files[:MOST_THUMBNAILS])]
                samples.append(sample | {name: values[row] for name, values in columns.items()})
        self._scored.clear()
        return samples[: None if keep < 0 else keep]

    def _values(self, batch: Batch) -> list[list[float | None]]:
        """Those of each reward. Async functions run at the same time."""
        groups = decode_groups(batch, self._renderer)
        own = [*chain(*groups)]
        calls = [function.start(own) if own else None for function in self._functions]
        finish(calls)
        values = [f.score(groups, call) for f, call in zip(self._functions, calls, strict=True)]
        return values + [model.score(batch, groups) for model in self._models]

    def _take_logged(self) -> dict[str, list[Any]]:
        """Report the functions' own metrics, and return their columns for the samples."""
        columns: dict[str, list[Any]] = {}
        for owner, function in zip(self._names, self._functions, strict=False):
            for name, value in function.logged.metrics:
                taken = _OWN_METRICS.fullmatch(name)
                self._metrics.mean(f"{owner}/{name}" if taken else name, value)
            for name, values in function.logged.columns.items():
                clashes = _OWN_COLUMNS.fullmatch(name) or columns.get(name, values) != values
                columns[f"{owner}/{name}" if clashes else name] = values
        return columns

    def _shaped(self, rewards: Tensor, sizes: Indices, finished: Tensor) -> Tensor:
        clip, penalty = self._options.score_clip, self._options.missing_stop_penalty
        if clip is not None:
            rewards = rewards.clamp(-clip, clip)
        if buffer := self._options.overlong_buffer:
            rewards = rewards - (torch.from_numpy(sizes) - self._limit + buffer).relu() / buffer
        if penalty is None:
            return rewards
        kept = rewards if self._options.missing_stop_mode == "subtract" else rewards * 0
        return torch.where(finished, rewards, kept - penalty)

    def _report(self, name: str, values: Tensor) -> None:
        values = values[values.isfinite()]
        self._metrics.mean(name, float(values.mean()), len(values))

    def _watch(self, shaped: Tensor, finished: Tensor) -> None:
        given = shaped[shaped.isfinite()]
        constant = len(given) > 1 and len(given.unique()) == 1
        # A few may stop by chance, which is no comfort if none earns anything.
        unfinished = float((~finished).float().mean())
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


def _image_part(file: ImageFile) -> dict[str, str]:
    return {"type": "image", "digest": file.digest.hex()}


def _filled(scores: Tensor, applies: Tensor, owners: Indices) -> Tensor:
    """One reward's scores, with the mean of a prompt's others in place of each that failed.

    Where the reward gave a prompt nothing but failures, it is the mean of the whole step.
    """
    failed, filled = ~scores.isfinite(), scores.clone()
    sound = applies & ~failed
    overall = scores[sound].mean()
    for owner in np.unique(owners[failed.numpy()]):
        group = slice(*owners.searchsorted((owner, owner + 1)))
        mean = overall if failed[group].all() else scores[group][sound[group]].mean()
        filled[group][failed[group]] = mean.nan_to_num()
    return filled


def _distinct(names: list[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name}{names[: index + 1].count(name)}"
        for index, name in enumerate(names)
    ]
