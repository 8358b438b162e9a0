"""The trainer: a job's method and models on one rank, which take a step or an evaluation."""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from snugfit.chat.examples import Example
from snugfit.config import Config, SamplingOptions
from snugfit.distributed.ranks import Ranks
from snugfit.engine.batch import Batch
from snugfit.engine.metrics import STEP, Metrics, PhaseProfiler
from snugfit.engine.model import LanguageModel, ScalarModel
from snugfit.engine.optim.loss_scale import LossScale
from snugfit.engine.optim.optimizer import Entry, Optimizer
from snugfit.engine.optim.schedule import scheduled_rate
from snugfit.errors import InputError
from snugfit.job.prepare import prepare_job
from snugfit.methods.context import MethodContext
from snugfit.planner.plan import Plan
from snugfit.reporting.observer import Observer
from snugfit.resume.resuming import ResumeState
from snugfit.rewards.aggregator import Progress, RewardAggregator
from snugfit.run_dir.folder import RunFolder
from snugfit.training.dry_run import WorstCase
from snugfit.training.models import (
    allocate_optimizers,
    cache_reference,
    load_models,
    make_critic,
    make_reward_model,
    make_sampler,
    optimizers_of,
)

Line = dict[str, Any]
"""Of `metrics.jsonl` or `samples.jsonl`."""

_TRAINING, _EVALUATION = 0, 1


class Trainer:
    """Making one checks all that can be checked without weights. `load` then brings those."""

    def __init__(self, config: Config, ranks: Ranks, observer: Observer) -> None:
        if config.run.output is None:
            raise InputError("--output is required.")
        self.ranks, self.observer, self.folder = ranks, observer, RunFolder(config.run.output)
        observer.doing("Reading the models and the data")
        self.resume = resume = ResumeState(config, self.folder, ranks)
        self.spec, self.data, self._functions = prepare_job(
            resume.config, ranks, resume.day, resume.trained_tokens, is_legacy=bool(resume.legacy)
        )
        self.config, self.job = self.spec.config, self.spec.job
        self.steps = resume.total_steps(self.data)
        self.spec.method.check_run(self.config.algorithm, self.steps)
        self.metrics, self.profiler = Metrics(), PhaseProfiler(ranks.device)

    def load(self, plan: Plan) -> None:
        """Load the models as the plan says, and make the method."""
        self.plan = plan
        self.observer.doing("Loading the weights")
        self.models = load_models(self.spec, plan, self.ranks, self.metrics, self.profiler)
        self.sampler = make_sampler(self.spec, self.models, self.metrics)
        self.ranks.wait_for_all()  # on the host, where a slow disk trips no collective's timeout
        self.context = self._make_context()
        self.method = self.spec.method(self.config.algorithm, self.context)
        self.rewards = self.context.rewards
        self.commit()
        if plan.hardware.is_gpu:
            self.warm_up()
        else:  # a host that runs out kills the process, so a warm-up proves nothing there
            allocate_optimizers(self.spec, plan, self.models)

    def warm_up(self) -> None:
        """Prove the plan on the worst case of each phase. This also builds the optimizers."""
        for phase, run in WorstCase(self.spec, self.plan, self.models, self.sampler).phases():
            self.observer.doing(f"Proving the plan: {phase}")
            run()
        self.metrics.take()  # of made-up tokens

    def _make_context(self) -> MethodContext:
        spec, job, data, renderer = self.spec, self.job, self.data, self.spec.renderers["policy"]
        language = {k: v for k, v in self.models.items() if isinstance(v, LanguageModel)}
        scalar = {k: v for k, v in self.models.items() if isinstance(v, ScalarModel)}
        rewards = None
        if (options := self.config.rewards) is not None:
            models = [make_reward_model(spec, r, scalar[r.name]) for r in spec.reward_roles]
            per_epoch = data.training.steps_per_epoch
            progress = Progress(self.steps, per_epoch, job.batch_size, self.ranks)
            limit = job.response_tokens
            rewards = RewardAggregator(
                self._functions, models, options, renderer, self.metrics, progress, limit
            )
        if self.plan.choices.reference == "cached":
            with self.profiler.span("reference"):
                cached = cache_reference(spec, language["policy"], data, self.steps, self.observer)
            stand_in = cast(LanguageModel, cached)
            language |= {role.name: stand_in for role in job.roles if role.is_reference}
        return MethodContext(
            language_models=language,
            scalar_models=scalar,
            critics={r.name: make_critic(spec, r, scalar[r.name]) for r in spec.critic_roles},
            sampler=self.sampler,
            sampling=self.config.sampling,
            stop_ids=renderer.stop_ids,
            rewards=rewards,
            training=data.training,
            pretraining=data.pretraining,
            response_limit=job.response_tokens,
            row_limit=job.longest(job.policy),
            metrics=self.metrics,
            profiler=self.profiler,
            show_progress=self.observer.doing,
        )

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return optimizers_of(self.models)

    def step(self, number: int) -> tuple[Line, list[Line]]:
        """Train on one step's rows. Returns its line of metrics, and its samples."""
        profiler, sampling = self.profiler, self.config.sampling
        with profiler.span(STEP):
            for optimizer in self.optimizers.values():
                optimizer.rate = scheduled_rate(optimizer.options, number, self.steps)
            examples = self.data.training.of_step(number)
            self._seed(_TRAINING, number)
            self.method.step_number = number
            self.advance(number - 1)
            if self.rewards is None:
                self.metrics.count("tokens", Batch(examples).token_count)
            self.method.step(examples)
            kept = sampling.log_samples if sampling else 0
            samples = self.rewards.end_step(kept) if self.rewards else []

        line: Line = {"step": number, "loss": None, "grad_norm": None}
        if self.rewards is not None:
            line |= dict.fromkeys(("reward", "reward_std", "equal_groups", "kl", "logprob_gap"))
        line |= _finite(self.metrics.take())
        line |= {
            "lr": self.optimizers["policy"].rate,
            "step_seconds": sum(profiler.seconds.values()),
            "peak_bytes": max(self.ranks.gather(profiler.peak_bytes)),
            "planned_bytes": self.plan.peak_bytes,
        }
        other = profiler.seconds.pop(STEP)
        line |= {f"seconds/{k}": v for k, v in (profiler.seconds | {"other": other}).items()}
        return line, [{"step": number} | sample for sample in samples]

    def evaluate(self, step: int = 0, keep: Callable[[list[Line]], None] | None = None) -> Line:
        """The held-out rows' metrics, a batch at a time. Each evaluation draws alike.

        The leader gives each batch's samples to `keep`, as those of this `step`.
        """
        self._seed(_EVALUATION, 0)
        self.method.step_number = max(step, 1)
        with self.profiler.span("evaluate"):
            if self.config.sampling is None:
                figures = self._evaluate_rows()
            else:
                figures = self._evaluate_prompts(self.config.sampling, step, keep)
        figures.pop("tokens", None)
        return _finite({f"eval_{name}": value for name, value in figures.items()})

    def _evaluate_rows(self) -> Line:
        totals = Metrics()
        for examples in self._held_out(self.job.batch_size):
            weight = self.method.evaluate(examples)
            for name, value in self.metrics.take().items():
                totals.mean(name, value, weight)
        return totals.take()

    def _evaluate_prompts(
        self, sampling: SamplingOptions, step: int, keep: Callable[[list[Line]], None] | None
    ) -> Line:
        assert self.rewards is not None
        own, job = sampling.for_evaluation(), self.job
        # No more prompts and no more completions at a time than the plan is for.
        size = job.batch_size * job.responses // max(job.responses, own.samples_per_prompt)

        def show_progress(activity: str, share: float | None) -> None:
            if share is not None:  # what follows generation is no learning here
                self.observer.doing(activity, share)

        self.method.context = replace(self.context, sampling=own, show_progress=show_progress)
        try:
            for examples in self._held_out(max(size, 1)):
                self.method.evaluate(examples)
                kept = self.rewards.take_samples(-1 if keep and sampling.log_samples else 0)
                if keep is not None:
                    self.ranks.on_leader(partial(keep, [{"step": step} | one for one in kept]))
        finally:
            self.method.context = self.context
        self.rewards.summarise(sampling.eval_samples, sampling.pass_reward)
        return self.metrics.take()

    def _held_out(self, size: int) -> Iterator[list[Example]]:
        rows = self.data.held_out
        for start in range(0, len(rows), size):
            self.observer.doing("Evaluating", start / len(rows))
            yield rows[start : start + size]

    def advance(self, done: int, logged: Sequence[Line] = ()) -> None:
        """Tell the reward functions how far the run has come, and its new lines of metrics."""
        if self.rewards is not None:
            self.rewards.progress.advance(done, logged)

    def _seed(self, purpose: int, step: int) -> None:
        """The method's generator, and the global ones, which a user's reward may draw from."""
        key = [self.config.run.seed, purpose, step]
        self.method.rng = np.random.default_rng(key)
        own = int(np.random.default_rng([*key, self.ranks.rank + 1]).integers(1 << 32))
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(own)

    def commit(self) -> None:
        """Mark the point that a failed step rolls back to."""
        try:  # now, and not at the first save, half an hour in
            json.dumps(self.method.state)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The state of {self.config.method} cannot be saved: {error}. "
                "Keep only numbers, strings, lists and dictionaries in it."
            ) from error
        self._committed = deepcopy(self.method.state), [m.updates for m in self.models.values()]

    def roll_back(self) -> bool:
        """Undo a step that failed. Returns False if it had already changed a weight."""
        self.method.state, updates = self._committed
        for model in self.models.values():
            model.abandon_update()
        return updates == [model.updates for model in self.models.values()]

    def state_tensors(self) -> dict[str, Entry]:
        """A checkpoint's tensors, as "role/kind/name". Loading writes into these."""
        optimizers = self.optimizers.items()
        return {f"{role}/{k}": v for role, each in optimizers for k, v in each.entries().items()}

    def state_dict(self) -> dict[str, Any]:
        """The rest of a checkpoint. Data order, rates and random draws follow from the step."""
        return {
            "method": self.method.state,
            "loss_scales": {role: asdict(o.loss_scale) for role, o in self.optimizers.items()},
            "sound_rewards": [function.last_step_was_sound for function in self._functions],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call once `state_tensors` have been loaded."""
        self.method.state = state["method"]
        for function, sound in zip(self._functions, state["sound_rewards"], strict=False):
            function.last_step_was_sound = sound
        for role, optimizer in self.optimizers.items():
            stored = LossScale(**state["loss_scales"][role])
            if stored.dynamic == optimizer.loss_scale.dynamic:
                optimizer.loss_scale = stored
        self.commit()


def _finite(line: Line) -> Line:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()}
