"""A method with its models, data and rewards, one step at a time."""

import math
import random
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data.examples import Example
from snugfit.engine.batch import Batch
from snugfit.engine.critic import Critic, Translation
from snugfit.engine.loss_scale import LossScale
from snugfit.engine.model import LanguageModel, ScalarModel
from snugfit.engine.ranks import Ranks
from snugfit.engine.reference_cache import CachedReference
from snugfit.engine.schedule import scheduled_rate
from snugfit.engine.tally import Tally
from snugfit.methods.base import Tools
from snugfit.models.weights import weight_paths
from snugfit.planner.plan import Plan
from snugfit.planner.sizes import Sizes
from snugfit.rewards.judge import Judge, Reward
from snugfit.rewards.model import RewardModel
from snugfit.rollout.truncation import Drawing
from snugfit.run import meter
from snugfit.run.assembly import Assembly
from snugfit.run.casting import Casting
from snugfit.run.inputs import Inputs
from snugfit.run.observer import Observer
from snugfit.run.proof import WorstCase

Figures = dict[str, Any]

_TRAINING, _EVALUATION = 0, 1


class Trainer:
    def __init__(
        self, casting: Casting, inputs: Inputs, plan: Plan, ranks: Ranks, observer: Observer
    ) -> None:
        self.casting, self.inputs, self.plan = casting, inputs, plan
        self._observer = observer
        observer.doing("Loading the weights")
        self.assembly = assembly = Assembly(casting, plan.choices, ranks, inputs.heads)
        self.ranks = assembly.ranks
        self.judge = self._judge()
        cached = plan.choices.reference == "cached"
        tools = Tools(
            policy=assembly.models["policy"],
            reference=self._score_reference() if cached else assembly.models.get("reference"),
            critic=self._critic(),
            sample=self.sample,
            score=self.judge.score if self.judge else None,
            texts=inputs.texts and (lambda step: Batch(inputs.texts.of_step(step))),  # type: ignore[union-attr, arg-type]
            response_limit=casting.job.response_tokens,
            tally=assembly.tally,
        )
        self.method = casting.method(casting.config.algorithm, tools)
        self.settle()

        if not plan.hardware.is_gpu:  # a host that runs out kills the process, so it proves nothing
            assembly.allocate_training_state()
            return
        worst_case = WorstCase(assembly, Sizes(casting.job, plan.hardware, plan.choices))
        for phase, run in worst_case.phases():
            observer.doing(f"Proving the plan: {phase}")
            run()

    def step(self, number: int) -> tuple[Figures, list[Figures]]:
        """Train on one step's rows. Returns its line of metrics, and its samples."""
        config, device = self.casting.config, self.ranks.device
        meter.reset_peak(device)
        start = time.perf_counter()
        for optimizer in self.assembly.optimizers.values():
            optimizer.rate = scheduled_rate(optimizer.options, number, self.inputs.steps)
        examples = self.inputs.training.of_step(number)
        self._seed(_TRAINING, number)
        self.method.step_number = number
        if self.judge is None:
            self._count_tokens(examples)
        self.method.step(examples)
        samples = (
            self.judge.end_step(config.sampling.log_samples)
            if self.judge and config.sampling
            else []
        )
        meter.synchronise(device)

        figures: Figures = {"step": number, "loss": None, "grad_norm": None}
        if self.judge is not None:
            figures |= dict.fromkeys(("reward", "kl", "logprob_gap"))
        figures |= _finite(self.assembly.tally.take())
        figures |= {
            "lr": self.assembly.optimizers["policy"].rate,
            "step_seconds": time.perf_counter() - start,
            "peak_bytes": max(self.ranks.gather(meter.peak_bytes(device))),
            "planned_bytes": self.plan.peak_bytes,
        }
        return figures, [{"step": number} | sample for sample in samples]

    def evaluate(self) -> Figures:
        """A batch at a time, so memory does not grow with the rows. Each time draws alike."""
        totals, done = Tally(), 0
        self._seed(_EVALUATION, 0)
        for examples in self.inputs.held_out_batches():
            self._observer.doing("Evaluating", done / len(self.inputs.held_out))
            weight = self.method.evaluate(examples)
            for name, value in self.assembly.tally.take().items():
                if name != "tokens":
                    totals.mean(f"eval_{name}", value, weight)
            if self.judge is not None:
                self.judge.forget()
            done += len(examples)
        return _finite(totals.take())

    def sample(self, prompts: Sequence[Example], rng: np.random.Generator) -> Batch:
        sampler, options = self.assembly.sampler, self.casting.config.sampling
        assert sampler is not None and options is not None, "only an online method can sample"
        stop_ids = self.inputs.renderers["policy"].stop_ids
        drawing = Drawing(options.temperature, options.top_k, options.top_p, stop_ids)
        sampler.on_progress = lambda share: self._observer.doing("Generating", share)
        batch = sampler.sample(prompts, options.samples_per_prompt, drawing, rng)
        self._observer.doing("Learning")
        self._count_tokens(batch.examples)
        return batch

    def settle(self) -> None:
        """Mark the point that `abandon_step` goes back to."""
        self._settled = (self._updates, deepcopy(self.method.state))

    def abandon_step(self) -> bool:
        """Undo a step that failed. Returns False if it had already changed a weight."""
        updates, self.method.state = self._settled
        for model in self.assembly.models.values():
            model.abandon_update()
        return updates == self._updates

    def tensors(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds, as "role/kind/name". Loading writes into these."""
        optimizers = self.assembly.optimizers.items()
        return {
            f"{role}/{k}": v for role, optimizer in optimizers for k, v in optimizer.state().items()
        }

    def numbers(self) -> dict[str, Any]:
        """The rest of a checkpoint. Data order, rates and random draws follow from the step."""
        scales = {role: asdict(o.loss_scale) for role, o in self.assembly.optimizers.items()}
        return {"method": self.method.state, "loss_scales": scales}

    def restore(self, numbers: dict[str, Any]) -> None:
        """Call once `tensors` have been loaded."""
        self.method.state = numbers["method"]
        for role, optimizer in self.assembly.optimizers.items():
            stored = LossScale(**numbers["loss_scales"][role])
            if stored.dynamic == optimizer.loss_scale.dynamic:
                optimizer.loss_scale = stored
            optimizer.write_weights()
        self.settle()

    @property
    def _updates(self) -> int:
        return sum(model.updates for model in self.assembly.models.values())

    def _seed(self, purpose: int, step: int) -> None:
        """The global generators too, which a user's reward may draw from."""
        seed = self.casting.config.run.seed
        self.method.rng = np.random.default_rng([seed, purpose, step])
        own = int(
            np.random.default_rng([seed, purpose, step, self.ranks.rank + 1]).integers(1 << 32)
        )
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(own)

    def _count_tokens(self, examples: Sequence[Example]) -> None:
        tokens = sum(len(e.prompt) + sum(len(r.ids) for r in e.responses) for e in examples)
        self.assembly.tally.count("tokens", tokens)

    def _judge(self) -> Judge | None:
        casting, inputs = self.casting, self.inputs
        if casting.config.rewards is None:
            return None
        rewards: list[Reward] = [*inputs.functions]
        for role in casting.reward_roles:
            model = self.assembly.models[role.name]
            assert isinstance(model, ScalarModel)
            name = role.name.replace("reward", "model")
            rewards.append(
                RewardModel(name, model, inputs.renderers[role.name], casting.job.longest(role))
            )
        return Judge(
            rewards, casting.config.rewards, inputs.renderers["policy"], self.assembly.tally
        )

    def _critic(self) -> Critic | None:
        model, job, renderers = (
            self.assembly.models.get("critic"),
            self.casting.job,
            self.inputs.renderers,
        )
        if not isinstance(model, ScalarModel):
            return None
        role = self.casting.role("critic")
        if not role.retokenises:
            return Critic(model, None)
        limit = job.longest(role)
        prompt_limit = max(1, limit * job.prompt_tokens // job.longest(job.policy))
        return Critic(
            model, Translation(renderers["policy"], renderers["critic"], prompt_limit, limit)
        )

    def _score_reference(self) -> CachedReference:
        """The policy is still as the run found it, so it stands in for its reference."""
        inputs, policy = self.inputs, self.assembly.models["policy"]
        batches_of = self.casting.method.reference_batches
        assert isinstance(policy, LanguageModel) and batches_of is not None
        reference = CachedReference(self._reference_identity())
        for step in range(1, inputs.steps + 1):
            self._observer.doing("Scoring the reference", (step - 1) / inputs.steps)
            for batch in batches_of(inputs.training.of_step(step)):
                reference.fill(batch, policy)
        for examples in inputs.held_out_batches():
            for batch in batches_of(examples):
                reference.fill(batch, policy)
        return reference

    def _reference_identity(self) -> str:
        source, job = self.casting.sources["policy"], self.casting.job
        files: list[Path] = (
            [] if source.random_seed is not None else weight_paths(source.model.base)
        )
        if adapter := self.casting.adapters.get("policy"):
            files += adapter.files()
        stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        numbers = (self.plan.choices.precision, job.quantize, self.ranks.device.type)
        return repr((source.model.config.to_json_string(), source.random_seed, stamps, numbers))


def _finite(figures: Figures) -> Figures:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
