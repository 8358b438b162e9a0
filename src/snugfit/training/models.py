"""Loading a job's models as its plan says, and giving them optimizers and a sampler."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from snugfit.chat.examples import Example, Response
from snugfit.distributed.ranks import Ranks
from snugfit.engine.batch import Batch
from snugfit.engine.critic import Critic, TokenAligner
from snugfit.engine.metrics import Metrics, PhaseProfiler
from snugfit.engine.model import LanguageModel, Model, ScalarModel
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.staging import Staging
from snugfit.engine.reference_cache import CachedReference
from snugfit.engine.residence import Residence
from snugfit.engine.trunk import Trunk
from snugfit.episodes.episode import Setting
from snugfit.episodes.sampler import EpisodeSampler
from snugfit.errors import InputError
from snugfit.job.prepare import Datasets
from snugfit.job.spec import JobSpec
from snugfit.models.identity import identify
from snugfit.models.rows import Tree
from snugfit.models.weights import named_generator
from snugfit.planner.job import Role
from snugfit.planner.plan import Plan
from snugfit.planner.sizes import Sizes
from snugfit.reporting.observer import Observer
from snugfit.rewards.model import RewardModel
from snugfit.rollout.sampler import Sampler
from snugfit.rollout.stops import StopStrings

Models = Mapping[str, Model]
"""By role."""


def load_models(
    spec: JobSpec,
    plan: Plan,
    ranks: Ranks,
    metrics: Metrics | None = None,
    profiler: PhaseProfiler | None = None,
) -> Models:
    """The weights alone. Optimizers come later, after any reference scores."""
    metrics, profiler = metrics or Metrics(), profiler or PhaseProfiler(ranks.device)
    choices, seed = plan.choices, spec.config.run.seed
    ranks, residence = ranks.in_teams_of(choices.shards), Residence(ranks.device)

    def in_role(role: Role, trunk: Trunk) -> Model:
        trunk.use()
        if adapter := spec.adapters.get(role.name):
            adapter.attach(trunk.backbone, role.name, seed, trunk.device)
        whole_groups = spec.job.whole_groups and role.name == "policy"
        adapter_name = role.name if adapter else None
        arguments = (role.name, trunk, adapter_name, metrics, profiler, whole_groups)
        if role.head == "tokens":
            return LanguageModel(*arguments)
        return ScalarModel(*arguments, head=_starting_head(spec, role))

    models: dict[str, Model] = {}
    with profiler.span("load"):
        for base in spec.job.trunks(choices.reference):
            source, kernels = spec.sources[base.name], plan.kernels[base.name]
            trunk = Trunk(base, source, choices, kernels, ranks, residence)
            models |= {role.name: in_role(role, trunk) for role in base.roles}
            if base.language_head and not source.compared:
                _check_causal(trunk)
    return models


@torch.no_grad()
def _check_causal(trunk: Trunk) -> None:
    """A model that sees later tokens would learn to copy them, and its loss would look fine."""
    start = [0, 1, 2, 3]  # any vocabulary has these
    first, second = (
        trunk.run([Tree([*start, *end], [])], None, lambda _, states: states[: len(start)])
        for end in ([3, 2, 3, 2], [1, 0, 1, 1])
    )
    rounding = max(1e-4, 2 * torch.finfo(first.dtype).eps)
    if (first - second).float().norm() > rounding * first.float().norm():
        raise InputError(
            f"{trunk.source.model.name} is not causal: later tokens change a token's logits."
        )


def _starting_head(spec: JobSpec, role: Role) -> Tensor:
    if (stored := spec.stored_head(role)) is not None:
        return stored
    width = role.shape.head_width
    if role in spec.critic_roles:  # values then start at zero, and not as noise in the advantages
        return torch.zeros(1, width)
    generator = named_generator(spec.config.run.seed, "score")
    return torch.randn(1, width, generator=generator) / (width + 1) ** 0.5


def allocate_optimizers(spec: JobSpec, plan: Plan, models: Models) -> None:
    """Give each trained model its optimizer, with all the state that a step needs."""
    sizes, device = Sizes(spec.job, plan.hardware, plan.choices), models["policy"].trunk.device
    staging = Staging(sizes.slot_bytes, device)
    for role, trunk in sizes.trained:
        model, options = models[role.name], spec.config.optimizer
        if declared := spec.declared.get(role.name):
            own = {"lr": declared.lr, "weight_decay": declared.weight_decay}
            options = replace(options, **{k: v for k, v in own.items() if v is not None})  # type: ignore[arg-type]
        decay = spec.config.algorithm.ema_decay if role.name == "policy" else None
        layout = sizes.state_layout(role, trunk)
        model.optimizer = Optimizer(
            model.own_parameters(), options, model.trunk, layout, staging, decay
        )
    for optimizer in optimizers_of(models).values():
        optimizer.take_empty_step()


def optimizers_of(models: Models) -> dict[str, Optimizer]:
    return {role: model.optimizer for role, model in models.items() if model.optimizer}


def has_diverged(model: Model) -> bool:
    """Whether a trained model's weights are not finite, or overflow a loss on a harmless row."""
    assert model.optimizer is not None
    is_finite, ranks = model.optimizer.weights_are_finite(), model.trunk.ranks
    with torch.compiler.set_stance("force_eager"):  # one short row is not worth a compilation
        outputs = model.outputs(Batch([Example([0, 1], (Response([1, 0]),))]))
    return not all(ranks.gather(is_finite and bool(outputs.square().isfinite().all())))


def make_sampler(spec: JobSpec, models: Models, metrics: Metrics | None = None) -> Sampler | None:
    job, policy = spec.job, models["policy"]
    if spec.config.sampling is None or not isinstance(policy, LanguageModel):
        return None
    limits, metrics = (job.prompt_tokens, job.response_tokens), metrics or Metrics()
    if (renderer := spec.renderers.get("policy")) is None:  # a rehearsal has no text
        return Sampler(policy, *limits, metrics)
    if spec.toolkit is None:
        sampler = Sampler(policy, *limits, metrics)
    else:
        setting = Setting(spec.toolkit, renderer, renderer.turn_parser(), *limits)
        sampler = EpisodeSampler(policy, setting, metrics)
    if stops := spec.config.sampling.stop:
        sampler.stops = StopStrings(stops, renderer.tokenizer)
    return sampler


def make_reward_model(spec: JobSpec, role: Role, model: ScalarModel) -> RewardModel:
    name = role.name.replace("reward", "model")
    return RewardModel(name, model, spec.renderers[role.name], role.shape.positions)


def make_critic(spec: JobSpec, role: Role, model: ScalarModel) -> Critic:
    if not role.retokenises:
        return Critic(model, None)
    job, renderers = spec.job, spec.renderers
    limit = job.longest(role)
    for_images = min(role.image_growth, limit - 1)
    share = (limit - for_images) * job.prompt_tokens // job.longest(job.policy)
    prompt_limit = max(1, for_images + share)
    aligner = TokenAligner(renderers["policy"], renderers[role.name], prompt_limit, limit)
    return Critic(model, aligner)


def cache_reference(
    spec: JobSpec, policy: LanguageModel, data: Datasets, steps: int, observer: Observer
) -> CachedReference:
    """Score every row ahead. Call while the policy is as the run found it, and so the reference."""
    job, source, trunk = spec.job, spec.sources["policy"], policy.trunk
    identity = identify(source.model, weights=source.random_seed is None)
    arithmetic: tuple[str | None, ...] = (
        trunk.choices.precision,
        trunk.spec.quantize,
        trunk.device.type,
    )
    arithmetic += ("fp8",) * trunk.choices.fp8
    reference = CachedReference(repr((identity.digest, source.random_seed, arithmetic)))

    batches_of = spec.method.reference_batches
    assert batches_of is not None
    first_epoch = range(1, min(steps, data.training.steps_per_epoch) + 1)
    total = len(first_epoch) + math.ceil(len(data.held_out) / job.batch_size)
    every_row = chain(map(data.training.of_step, first_epoch), data.held_out_batches())
    for done, examples in enumerate(every_row):
        observer.doing("Scoring the reference", done / total)
        for batch in batches_of(examples):
            reference.fill(batch.within(job.longest(job.policy)), policy)
    return reference
