"""Making the judge, the critic and the reference that a method is given, from the loaded models."""

import math
from collections.abc import Callable
from functools import cache
from itertools import chain

import numpy as np

from snugfit.data.examples import Example
from snugfit.engine.critic import Critic, TokenAligner
from snugfit.engine.model import LanguageModel, Model, ScalarModel
from snugfit.engine.reference_cache import CachedReference
from snugfit.models.identity import identify
from snugfit.rewards.aggregator import Reward, RewardAggregator
from snugfit.rewards.model import RewardModel
from snugfit.rewards.progress import Progress
from snugfit.run.assembly import Assembly
from snugfit.run.inputs import Inputs
from snugfit.run.observer import Observer


def make_judge(assembly: Assembly, inputs: Inputs) -> RewardAggregator | None:
    spec = assembly.spec
    if spec.config.rewards is None:
        return None
    models: list[Reward] = []
    for role in spec.reward_roles:
        model = assembly.models[role.name]
        assert isinstance(model, ScalarModel)
        name = role.name.replace("reward", "model")
        models.append(RewardModel(name, model, inputs.renderers[role.name], role.shape.positions))
    steps_per_epoch, renderer = inputs.training.order.steps_per_epoch, inputs.renderers["policy"]
    progress = Progress(inputs.steps, steps_per_epoch, inputs.batch_size, assembly.ranks)
    options = spec.config.rewards
    return RewardAggregator(inputs.functions, models, options, renderer, assembly.metrics, progress)


def make_neighbours(inputs: Inputs) -> Callable[[int], list[Example | None]]:
    """See `Tools.neighbours`."""
    examples, order = inputs.training.examples, inputs.training.order

    @cache
    def before() -> np.ndarray:
        indices = np.empty(len(examples), np.int64)
        for step in range(1, order.steps_per_epoch + 1):
            rows = order.rows(step)
            indices[rows] = np.roll(rows, 1)
        return indices

    def neighbours(step: int) -> list[Example | None]:
        pairs = ((row, int(before()[row])) for row in order.rows(step))
        return [None if other == row else examples[other] for row, other in pairs]

    return neighbours


def make_critic(assembly: Assembly, inputs: Inputs) -> Critic | None:
    model, job, renderers = assembly.models.get("critic"), assembly.spec.job, inputs.renderers
    if not isinstance(model, ScalarModel):
        return None
    role = assembly.spec.role("critic")
    if not role.retokenises:
        return Critic(model, None)
    limit = job.longest(role)
    prompt_limit = max(1, limit * job.prompt_tokens // job.longest(job.policy))
    return Critic(
        model, TokenAligner(renderers["policy"], renderers["critic"], prompt_limit, limit)
    )


def make_reference(
    assembly: Assembly, inputs: Inputs, observer: Observer
) -> Model | CachedReference | None:
    """Call while the policy is as the run found it: for cached scores, it is the reference."""
    if assembly.choices.reference != "cached":
        return assembly.models.get("reference")
    policy, batches_of = assembly.models["policy"], assembly.spec.method.reference_batches
    assert isinstance(policy, LanguageModel) and batches_of is not None
    reference = CachedReference(_reference_identity(assembly))
    job, training = assembly.spec.job, inputs.training
    steps = range(1, min(inputs.steps, training.order.steps_per_epoch) + 1)
    total = len(steps) + math.ceil(len(inputs.held_out) / inputs.batch_size)
    every_row = chain(map(training.of_step, steps), inputs.held_out_batches())
    with assembly.profiler.span("reference"):
        for done, examples in enumerate(every_row):
            observer.doing("Scoring the reference", done / total)
            for batch in batches_of(examples):
                reference.fill(batch.within(job.longest(job.policy)), policy)
    return reference


def _reference_identity(assembly: Assembly) -> str:
    spec = assembly.spec
    source = spec.sources["policy"]
    identity = identify(source.model, weights=source.random_seed is None)
    numbers = (assembly.choices.precision, spec.job.quantize, assembly.ranks.device.type)
    return repr((identity.digest, source.random_seed, numbers))
