"""From options to the models of a job and their roles. Only config files are read."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from snugfit.config import Config, DataOptions
from snugfit.engine.trunk import TrunkSource
from snugfit.errors import InputError
from snugfit.kernels.logits import LogitTransform
from snugfit.methods.base import Method
from snugfit.methods.registry import find_method
from snugfit.models.adapters import Adapter
from snugfit.models.comparison import compare_with_stock
from snugfit.models.identity import recorded_quantisation
from snugfit.models.shape import measure_shape
from snugfit.models.source import Location, ModelSource
from snugfit.planner.job import Job, ModelShape, Role
from snugfit.planner.storage import KEPT_CHECKPOINTS


@dataclass(frozen=True)
class JobSpec:
    config: Config
    """With the defaults that depend on the model filled in."""
    method: type[Method[Any]]
    job: Job
    sources: dict[str, TrunkSource]
    """By role, as are the adapters."""
    adapters: dict[str, Adapter]
    given: DataOptions
    """The data options with only the limits that the user gave."""
    trained_tokens: tuple[int, ...] = ()
    """Control tokens for which this run gave the policy's adapter rows."""

    @property
    def shortest_model(self) -> ModelSource:
        """Of those that read a row's own ids, the one with the fewest positions."""
        roles = (role for role in self.job.roles if not role.retokenises)
        return min(
            (self.sources[role.name].model for role in roles),
            key=lambda model: model.positions or math.inf,
        )

    @property
    def positions(self) -> int | None:
        return self.shortest_model.positions

    def with_default_limits(self) -> "JobSpec":
        """Those that were not given are as for a plan without data."""
        data = self.given.with_limits(self.positions)
        assert data.max_prompt_tokens and data.max_response_tokens
        job = replace(
            self.job, prompt_tokens=data.max_prompt_tokens, response_tokens=data.max_response_tokens
        )
        _check_positions(job, self.sources)
        return replace(self, config=replace(self.config, data=data), job=job)

    def with_adapter(self, adapter: Adapter) -> "JobSpec":
        """Another for the policy."""
        policy = replace(self.job.policy, replaced_weights=adapter.replaced_weights)
        job = replace(self.job, roles=(policy, *self.job.roles[1:]))
        return replace(self, job=job, adapters=self.adapters | {"policy": adapter})

    def role(self, name: str) -> Role:
        return next(role for role in self.job.roles if role.name == name)

    @property
    def reward_roles(self) -> list[Role]:
        return [role for role in self.job.roles if role.name.startswith("reward")]

    def with_retokenising_critic(self, retokenises: bool) -> "JobSpec":
        """Configs only hint at whether two models share a tokenizer. The tokenizers settle it."""
        # A policy's embedding may have spare rows, and it can sample ids that the critic lacks.
        ids = self.job.policy.shape.vocabulary
        roles = [
            replace(role, retokenises=retokenises or role.shape.vocabulary < ids)
            if role.name == "critic"
            else role
            for role in self.job.roles
        ]
        job = replace(self.job, roles=tuple(roles))
        return self if job == self.job else replace(self, job=job).with_default_limits()


def resolve_job(config: Config, *, only_policy: bool = False) -> JobSpec:
    method = find_method(config.method)
    policy = ModelSource.find(config.model.model, config.model.revision)
    models = {"policy": policy} if only_policy else _find_models(config, policy)
    config = config.with_adapter_rate() if policy.adapter else config
    random_seed = config.run.seed if config.model.random_weights else None

    measured: dict[Location, tuple[LogitTransform, ModelShape]] = {}
    roles, sources, adapters = [], {}, {}
    for name, model in models.items():
        if model.frozen not in measured:
            measured[model.frozen] = (
                compare_with_stock(model.config, model.name),
                measure_shape(model.config),
            )
        transform, shape = measured[model.frozen]
        trained = name in ("policy", "critic")
        head: Literal["tokens", "scalar"] = "scalar"
        if name in ("policy", "reference"):
            head = config.algorithm.head
        if adapter := _adapter_of(model, config, head, trained=trained, is_policy=name == "policy"):
            adapters[name] = adapter
        foreign = model.config.vocab_size != models["policy"].config.vocab_size
        stored_rank = adapter.rank if adapter and adapter.location else 0
        retokenises = foreign or name.startswith("reward")
        role = Role(name, str(model.frozen), shape, head, trained, stored_rank, retokenises)
        replaced, quantize = (
            adapter.replaced_weights if adapter else 0,
            recorded_quantisation(model),
        )
        roles.append(replace(role, replaced_weights=replaced, stored_quantize=quantize))
        sources[name] = TrunkSource(model, transform, random_seed)

    job = _describe_job(config, method, tuple(roles))
    spec = JobSpec(config, method, job, sources, adapters, config.data).with_default_limits()
    if job.quantize and not only_policy and not any(trunk.quantize for trunk in job.trunks("live")):
        raise InputError("--quantize is for frozen weights, and all are trained. Add --lora-rank.")
    return spec


def _find_models(config: Config, policy: ModelSource) -> dict[str, ModelSource]:
    models = {"policy": policy}
    if config.algorithm.uses_reference:
        models["reference"] = policy
    names = config.rewards.reward_model if config.rewards else ()
    revisions = (config.rewards and config.rewards.reward_model_revision) or [None] * len(names)
    for index, (name, revision) in enumerate(zip(names, revisions, strict=True)):
        models[f"reward{index + 1 if index else ''}"] = ModelSource.find(name, revision)
    if config.algorithm.uses_critic:
        named = getattr(config.algorithm, "critic", None)
        models["critic"] = ModelSource.find(named) if named else models.get("reward", policy)
    return models


def _adapter_of(
    model: ModelSource, config: Config, head: str, *, trained: bool, is_policy: bool
) -> Adapter | None:
    rank, alpha = config.model.lora_rank, config.model.lora_alpha
    if model.adapter is None:
        if is_policy and alpha is not None and not rank:
            raise InputError("--lora-alpha needs a --lora-rank.")
        return Adapter.new(model, rank, alpha or 2 * rank) if trained and rank else None
    adapter = Adapter.stored(model, language_head=head == "tokens")
    stored_alpha = adapter.settings.get("lora_alpha")
    if is_policy and (rank not in (0, adapter.rank) or alpha not in (None, stored_alpha)):
        raise InputError(
            f"{model.name} is an adapter of rank {adapter.rank} and alpha {stored_alpha}, and "
            "training continues it. Leave out --lora-rank and --lora-alpha, or merge it first."
        )
    return adapter


def _describe_job(config: Config, method: type[Method[Any]], roles: tuple[Role, ...]) -> Job:
    algorithm, sampling, data = config.algorithm, config.sampling, config.data.with_limits(None)
    assert data.max_prompt_tokens and data.max_response_tokens
    return Job(
        roles,
        batch_size=config.run.batch_size,
        responses=sampling.samples_per_prompt if sampling else 1 + (algorithm.rows == "pairs"),
        prompt_tokens=data.max_prompt_tokens,
        response_tokens=data.max_response_tokens,
        online=sampling is not None,
        whole_groups=algorithm.whole_groups,
        lora_rank=config.model.lora_rank,
        quantize=config.model.quantize,
        precision=config.model.precision,
        optimizer=config.optimizer.optimizer,
        update_epochs=getattr(algorithm, "update_epochs", 1),
        updates=getattr(algorithm, "updates_per_rollout", 1),
        scores_policy=algorithm.scores_policy,
        reference_is_cacheable=algorithm.uses_reference and method.reference_batches is not None,
        repeats_rows=(config.run.epochs or 1) > 1,
        truncates_sampling=sampling is not None and (sampling.top_k > 0 or sampling.top_p < 1),
        averages_weights=getattr(algorithm, "ema_decay", None) is not None,
        evaluates=data.holds_out,
        checkpoints=0 if config.run.save_every == 0 else KEPT_CHECKPOINTS + 1,
    )


def _check_positions(job: Job, sources: dict[str, TrunkSource]) -> None:
    for role in job.roles:
        if job.longest(role) > (role.shape.positions or job.longest(role)):
            limits = {"prompt": job.prompt_tokens, "response": job.response_tokens}
            # A limit of 1 is what the other one left for it, and no part of the cause.
            named = [f"--max-{part}-tokens {size}" for part, size in limits.items() if size > 1]
            raise InputError(
                f"With {' and '.join(named)}, a row can take more than the {role.shape.positions} "
                f"positions of {sources[role.name].model.name}."
            )
