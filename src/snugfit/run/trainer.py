"""A method with its models, data and rewards, one step at a time."""

import json
import math
import random
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from snugfit.data.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.loss_scale import LossScale
from snugfit.engine.metrics import STEP, Metrics
from snugfit.engine.optimizer import Entry
from snugfit.engine.ranks import Ranks
from snugfit.engine.schedule import scheduled_rate
from snugfit.errors import InputError
from snugfit.methods.base import Tools
from snugfit.planner.plan import Plan
from snugfit.rollout.sampling import SamplingParams
from snugfit.run.assembly import Assembly
from snugfit.run.dry_run import WorstCase
from snugfit.run.inputs import Inputs
from snugfit.run.observer import Observer
from snugfit.run.spec import JobSpec
from snugfit.run.tools import make_critic, make_judge, make_neighbours, make_reference

Figures = dict[str, Any]

_TRAINING, _EVALUATION = 0, 1


class Trainer:
    def __init__(
        self, spec: JobSpec, inputs: Inputs, plan: Plan, ranks: Ranks, observer: Observer
    ) -> None:
        self.spec, self.inputs, self.plan = spec, inputs, plan
        self._observer = observer
        observer.doing("Loading the weights")
        self.assembly = assembly = Assembly(spec, plan.hardware, plan.choices, ranks, inputs.heads)
        self.ranks = assembly.ranks
        ranks.wait_for_all()  # on the host, where a slow disk trips no collective's timeout
        self.judge = make_judge(assembly, inputs)
        texts = inputs.texts
        tools = Tools(
            policy=assembly.models["policy"],
            reference=make_reference(assembly, inputs, observer),
            critic=make_critic(assembly, inputs),
            sample=self.sample,
            score=self.score,
            texts=(lambda step: Batch(texts.of_step(step))) if texts else None,
            response_limit=spec.job.response_tokens,
            row_limit=spec.job.longest(spec.job.policy),
            neighbours=make_neighbours(inputs),
            metrics=assembly.metrics,
        )
        self.method = spec.method(spec.config.algorithm, tools)
        self.settle()

        if plan.hardware.is_gpu:
            self.prove()
        else:  # a host that runs out kills the process, so it proves nothing
            assembly.allocate_training_state()

    def prove(self) -> None:
        """Run the worst case of each phase. It builds the optimizers, so it comes before step 1."""
        for phase, run in WorstCase(self.assembly).phases():
            self._observer.doing(f"Proving the plan: {phase}")
            run()

    def step(self, number: int) -> tuple[Figures, list[Figures]]:
        """Train on one step's rows. Returns its line of metrics, and its samples."""
        profiler, sampling = self.assembly.profiler, self.spec.config.sampling
        with profiler.span(STEP):
            for optimizer in self.assembly.optimizers.values():
                optimizer.rate = scheduled_rate(optimizer.options, number, self.inputs.steps)
            examples = self.inputs.training.of_step(number)
            self._seed(_TRAINING, number)
            self.method.step_number = number
            self.advance(number - 1)
            if self.judge is None:
                self._count_tokens(examples)
            self.method.step(examples)
            samples = self.judge.end_step(sampling.log_samples) if self.judge and sampling else []

        figures: Figures = {"step": number, "loss": None, "grad_norm": None}
        if self.judge is not None:
            figures |= dict.fromkeys(("reward", "kl", "logprob_gap"))
        figures |= _finite(self.assembly.metrics.take())
        figures |= {
            "lr": self.assembly.optimizers["policy"].rate,
            "step_seconds": sum(profiler.seconds.values()),
            "peak_bytes": max(self.ranks.gather(profiler.peak_bytes)),
            "planned_bytes": self.plan.peak_bytes,
        }
        other = profiler.seconds.pop(STEP)
        figures |= {f"seconds/{k}": v for k, v in (profiler.seconds | {"other": other}).items()}
        return figures, [{"step": number} | sample for sample in samples]

    def advance(self, done: int, logged: Sequence[Figures] = ()) -> None:
        """Tell the reward functions how far the run has come, and its new lines of metrics."""
        if self.judge is not None:
            self.judge.progress.advance(done, logged)

    def evaluate(self) -> Figures:
        """A batch at a time, so memory does not grow with the rows. Each time draws alike."""
        totals, done = Metrics(), 0
        self._seed(_EVALUATION, 0)
        with self.assembly.profiler.span("evaluate"):
            for examples in self.inputs.held_out_batches():
                self._observer.doing("Evaluating", done / len(self.inputs.held_out))
                weight = self.method.evaluate(examples)
                for name, value in self.assembly.metrics.take().items():
                    if name != "tokens":
                        totals.mean(f"eval_{name}", value, weight)
                if self.judge is not None:
                    self.judge.forget()
                done += len(examples)
        return _finite(totals.take())

    def sample(self, prompts: Sequence[Example], rng: np.random.Generator) -> Batch:
        sampler, options = self.assembly.sampler, self.spec.config.sampling
        assert sampler is not None and options is not None, "only an online method can sample"
        stop_ids = self.inputs.renderers["policy"].stop_ids
        params = SamplingParams(options.temperature, options.top_k, options.top_p, stop_ids)
        sampler.on_progress = lambda share: self._observer.doing("Generating", share)
        with self.assembly.profiler.phase("generate"):
            batch = sampler.sample(prompts, options.samples_per_prompt, params, rng)
        self._observer.doing("Learning")
        self._count_tokens(batch.examples)
        return batch

    def score(self, batch: Batch) -> torch.Tensor:
        assert self.judge is not None, "only an online method can score"
        with self.assembly.profiler.phase("reward"):
            return self.judge.score(batch)

    def phase_peaks(self) -> dict[str, int]:
        """The most bytes that each of the plan's phases has taken so far, on any rank."""
        found = self.ranks.gather(dict(self.assembly.profiler.phase_bytes))
        peaks = {phase: max(own.get(phase, 0) for own in found) for phase in self.plan.phases}
        return {phase: peak for phase, peak in peaks.items() if peak}

    def has_diverged(self, role: str) -> bool:
        """Whether a model's weights are not finite, or overflow a loss even on a harmless row."""
        is_finite = self.assembly.optimizers[role].weights_are_finite()
        row = Example([0, 1], (Response([1, 0]),))
        with torch.compiler.set_stance("force_eager"):  # one short row is not worth a compilation
            outputs = self.assembly.models[role].outputs(Batch([row]))
        return not all(self.ranks.gather(is_finite and bool(outputs.square().isfinite().all())))

    def settle(self) -> None:
        """Mark the point that `abandon_step` goes back to."""
        try:  # now, and not at the first save, half an hour in
            json.dumps(self.method.state)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The state of {self.spec.config.method} cannot be saved: {error}. "
                "Keep only numbers, strings, lists and dictionaries in it."
            ) from error
        self._settled = (self._updates, deepcopy(self.method.state))

    def abandon_step(self) -> bool:
        """Undo a step that failed. Returns False if it had already changed a weight."""
        updates, self.method.state = self._settled
        for model in self.assembly.models.values():
            model.abandon_update()
        return updates == self._updates

    def tensors(self) -> dict[str, Entry]:
        """What a checkpoint holds, as "role/kind/name". Loading writes into these."""
        optimizers = self.assembly.optimizers.items()
        return {
            f"{role}/{k}": v
            for role, optimizer in optimizers
            for k, v in optimizer.entries().items()
        }

    def numbers(self) -> dict[str, Any]:
        """The rest of a checkpoint. Data order, rates and random draws follow from the step."""
        scales = {role: asdict(o.loss_scale) for role, o in self.assembly.optimizers.items()}
        sound = [function.last_step_was_sound for function in self.inputs.functions]
        return {"method": self.method.state, "loss_scales": scales, "sound_rewards": sound}

    def restore(self, numbers: dict[str, Any]) -> None:
        """Call once `tensors` have been loaded."""
        self.method.state = numbers["method"]
        for function, sound in zip(
            self.inputs.functions, numbers.get("sound_rewards", ()), strict=False
        ):
            function.last_step_was_sound = sound
        for role, optimizer in self.assembly.optimizers.items():
            stored = LossScale(**numbers["loss_scales"][role])
            if stored.dynamic == optimizer.loss_scale.dynamic:
                optimizer.loss_scale = stored
        self.settle()

    @property
    def _updates(self) -> int:
        return sum(model.updates for model in self.assembly.models.values())

    def _seed(self, purpose: int, step: int) -> None:
        """The global generators too, which a user's reward may draw from."""
        seed = self.spec.config.run.seed
        self.method.rng = np.random.default_rng([seed, purpose, step])
        own = int(
            np.random.default_rng([seed, purpose, step, self.ranks.rank + 1]).integers(1 << 32)
        )
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(own)

    def _count_tokens(self, examples: Sequence[Example]) -> None:
        tokens = sum(len(e.prompt) + sum(len(r.ids) for r in e.responses) for e in examples)
        self.assembly.metrics.count("tokens", tokens)


def _finite(figures: Figures) -> Figures:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
