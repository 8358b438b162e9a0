"""The job's spec: its options, resolved into models and their roles."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.chat.examples import Tools
from snugfit.config import KEPT_CHECKPOINTS, LORA_TARGETS, Config, DataOptions, EpisodeOptions
from snugfit.data.render import Renderer
from snugfit.engine.balance import balance_coefficient
from snugfit.engine.trunk import TrunkSource
from snugfit.episodes.toolkit import Toolkit
from snugfit.errors import InputError
from snugfit.images.processor import Image
from snugfit.kernels.formats import ROWWISE_FP8
from snugfit.methods.base import DeclaredModel, Method
from snugfit.methods.registry import find_method
from snugfit.models.adapter_parts import MERGE_FIRST
from snugfit.models.adapters import Adapter
from snugfit.models.families import ModelPath, choose_path
from snugfit.models.general import is_encoder
from snugfit.models.identity import recorded_quantisation
from snugfit.models.multimodal import TOWER
from snugfit.models.shape import measure_shape
from snugfit.models.source import Location, ModelSource
from snugfit.models.vision import Vision
from snugfit.models.weights import stored_score_head
from snugfit.planner.job import Job, Role
from snugfit.planner.shapes import ModelShape

_REWARD_MODEL = DeclaredModel(head="scalar")


@dataclass(frozen=True)
class JobSpec:
    """What `plan`, `rehearse` and a run all know of a job before any weight is loaded."""

    config: Config
    """With the defaults that depend on the model filled in."""
    method: type[Method[Any]]
    job: Job
    sources: dict[str, TrunkSource]
    """By role, as are the adapters, declarations and renderers."""
    adapters: dict[str, Adapter]
    declared: dict[str, DeclaredModel]
    given: DataOptions
    """The data options with only the limits that the user gave."""
    trained_tokens: tuple[int, ...] = ()
    """Control tokens for which this run gave the policy's adapter rows."""
    toolkit: Toolkit | None = None
    """What answers the model, if it plays episodes."""
    renderers: dict[str, Renderer] = field(default_factory=dict)
    """Empty until `prepare_job` has loaded the tokenizers."""
    largest_images: dict[str, Image] = field(default_factory=dict)
    """For a dry run, by role: the policy, and those that retokenise."""

    @property
    def shortest_model(self) -> ModelSource:
        """The model with the fewest positions, among those that read a row's own ids."""
        models = (self.sources[role.name].model for role in self.job.roles if not role.retokenises)
        return min(models, key=lambda model: model.positions or math.inf)

    @property
    def positions(self) -> int | None:
        return self.shortest_model.positions

    def with_default_limits(self) -> "JobSpec":
        """With the token limits of a plan without data, for those that were not given."""
        data = self.given.with_limits(self.positions)
        prompt, response = data.max_prompt_tokens, data.max_response_tokens
        spec = self.with_job(prompt_tokens=prompt, response_tokens=response)
        # A limit of 1 is what the other one left for it, and no part of the cause.
        limits = {"prompt": prompt, "response": response}.items()
        named = " and ".join(f"--max-{part}-tokens {size}" for part, size in limits if size != 1)
        for role in spec.job.roles:
            if spec.job.longest(role) > (role.shape.positions or math.inf):
                raise InputError(
                    f"With {named}, a row can take more than the {role.shape.positions} "
                    f"positions of {self.sources[role.name].model.name}."
                )
        return replace(spec, config=replace(self.config, data=data))

    @property
    def tools(self) -> Tools:
        """The schemas of all that the model may call."""
        return self.toolkit.all_schemas if self.toolkit else ()

    def with_job(self, **changes: Any) -> "JobSpec":
        return replace(self, job=replace(self.job, **changes))

    def with_adapter(self, adapter: Adapter) -> "JobSpec":
        """With another adapter for the policy."""
        policy = replace(self.job.policy, replaced_weights=adapter.replaced_weights)
        spec = self.with_job(roles=(policy, *self.job.roles[1:]))
        return replace(spec, adapters=self.adapters | {"policy": adapter})

    def with_towers(self) -> "JobSpec":
        """With the shape of each model's vision tower."""
        roles = (
            replace(role, shape=replace(role.shape, tower=vision.tower_shape()))
            if (vision := self.sources[role.name].vision)
            else role
            for role in self.job.roles
        )
        return self.with_job(roles=tuple(roles))

    def vision_of(self, role: str) -> Vision:
        source = self.sources[role]
        if source.vision is None:
            raise InputError(f"{source.model.name} has no vision tower that snugfit can run.")
        return source.vision

    def role(self, name: str) -> Role:
        return next(role for role in self.job.roles if role.name == name)

    @property
    def reward_roles(self) -> list[Role]:
        return [role for role in self.job.roles[1:] if role.name not in self.declared]

    @property
    def critic_roles(self) -> list[Role]:
        return [self.role(name) for name, model in self.declared.items() if model.head == "values"]

    @property
    def foreign(self) -> dict[str, DeclaredModel]:
        """The declared models that do not come from the policy's files."""
        policy = self.sources["policy"].model.location
        return {k: v for k, v in self.declared.items() if self.sources[k].model.location != policy}

    def stored_head(self, role: Role) -> Tensor | None:
        """The scalar head in a model's files, if it has one and its weights are read."""
        source, adapter = self.sources[role.name], self.adapters.get(role.name)
        if is_encoder(source.model.config):  # whose own classifier has given the score already
            return torch.ones(1, 1)
        if source.random_seed is not None:
            return None
        head = adapter.score_head() if adapter else None
        return stored_score_head(source.model.base) if head is None else head

    def with_renderers(self, renderers: dict[str, Renderer]) -> "JobSpec":
        """Configs only hint at whether two models share a tokenizer. The tokenizers settle it."""
        roles = {role.name: role for role in self.job.roles}
        for name, declared in self.foreign.items():
            own, policy = (renderers[each].tokenizer.get_vocab() for each in (name, "policy"))
            if declared.head == "values":
                retokenises = self._lacks_ids(name) or own != policy
                roles[name] = replace(roles[name], retokenises=retokenises)
            elif not own.items() >= policy.items():
                raise self._another_vocabulary(name)
        spec = replace(self.with_job(roles=tuple(roles.values())), renderers=renderers)
        return spec if spec.job == self.job else spec.with_default_limits()

    def check_vocabulary_sizes(self) -> None:
        for name, declared in self.foreign.items():
            if declared.head != "values" and self._lacks_ids(name):
                raise self._another_vocabulary(name)

    def _lacks_ids(self, name: str) -> bool:
        """A policy's embedding may have spare rows, and it can sample ids that another lacks."""
        return self.role(name).shape.vocabulary < self.job.policy.shape.vocabulary

    def _another_vocabulary(self, name: str) -> InputError:
        model = self.sources[name].model.name
        return InputError(
            f"The {name} reads the policy's tokens, but {model} has another vocabulary."
        )


def resolve_job(config: Config, *, only_policy: bool = False, is_legacy: bool = False) -> JobSpec:
    """Find the job's models and measure their shapes. Only their config files are read.

    In a run that `is_legacy`, experts have no adapter, quantisation, balance loss or replay.
    """
    method = find_method(config.method)
    policy = ModelSource.find(config.model.model, config.model.revision)
    declared = {} if only_policy else _declared_models(config, method)
    models = {"policy": policy} if only_policy else _find_models(config, policy, declared)
    config = config.with_adapter_rate() if policy.adapter else config
    random_seed = config.run.seed if config.model.random_weights else None

    measured: dict[Location, tuple[ModelPath, ModelShape]] = {}
    roles, sources, adapters = [], {}, {}
    known = {"policy": DeclaredModel(head=config.algorithm.head, trained=config.trains)} | declared
    for name, model in models.items():
        use = known.get(name, _REWARD_MODEL)
        if is_encoder(model.config):
            _check_encoder(model, name, use)
        if model.frozen not in measured:
            if is_legacy and not (config.model.lora_rank or model.adapter):
                model.config.keeps_stacks = True
            measured[model.frozen] = measure_model(model)
        path, shape = measured[model.frozen]
        model = replace(model, config=path.config)
        if adapter := _adapter_of(model, config, use, is_policy=name == "policy"):
            if is_legacy and adapter.location is None:
                adapter = replace(adapter, targets=("attention", "mlp"))
            adapters[name] = adapter
        is_foreign = model.config.vocab_size != policy.config.vocab_size
        trains_experts = use.trained and shape.routed_layers > 0 and not is_legacy
        sees_anew = (
            TOWER in adapter.targets if adapter else config.model.train_vision and name == "policy"
        )
        role = Role(
            name,
            str(model.frozen),
            shape,
            head="tokens" if use.head == "tokens" else "scalar",
            trained=use.trained,
            stored_rank=adapter.rank if adapter and adapter.location else 0,
            lora_targets=adapter.targets if adapter else LORA_TARGETS,
            balance=balance_coefficient(model.config) if trains_experts else 0.0,
            replays=trains_experts and name == "policy" and config.sampling is not None,
            quantises_experts=not (is_legacy and shape.routed_layers),
            retokenises=use is _REWARD_MODEL or (use.head == "values" and is_foreign),
            replaced_weights=adapter.replaced_weights if adapter else 0,
            stored_quantize=recorded_quantisation(model),
            is_reference=name in declared and use == DeclaredModel(head=config.algorithm.head),
            trains_tower=use.trained and sees_anew,
        )
        if adapter and not adapter.location and not shape.adapter_weights(1, adapter.targets):
            targets = " or ".join(adapter.targets)
            raise InputError(f"--lora-targets: {model.name} has no {targets} that can be adapted.")
        roles.append(role)
        sources[name] = TrunkSource(model, path.transform, random_seed, path.compared)

    job = _describe_job(config, method, tuple(roles))
    toolkit = Toolkit(config.episodes) if config.episodes and job.episodes else None
    spec = JobSpec(config, method, job, sources, adapters, declared, config.data, toolkit=toolkit)
    spec.check_vocabulary_sizes()
    if job.quantize and not only_policy:
        _check_quantize(job, sources)
    if config.model.train_vision:
        spec.vision_of("policy")
    if any(role.trains_tower or TOWER in role.lora_targets for role in roles):
        spec = spec.with_towers()
    return spec.with_default_limits()


def measure_model(model: ModelSource, general: str = "") -> tuple[ModelPath, ModelShape]:
    """`general` is a reason for the general path that the text model does not show."""
    path = choose_path(model.config, model.name, model.multimodal, general)
    shape = replace(measure_shape(path.config), general=path.general, caches=path.caches)
    stored_format = model.stored.name if model.stored else None
    towers = model.multimodal.tower_weights if model.multimodal else 0
    return path, replace(shape, stored_format=stored_format, tower_weights=towers)


def _check_quantize(job: Job, sources: dict[str, TrunkSource]) -> None:
    """Refuse a --quantize that no model would take."""
    quantised = [trunk for trunk in job.trunks("live") if trunk.quantize not in (None, ROWWISE_FP8)]
    if not quantised:
        raise InputError("--quantize is for frozen weights, and all are trained. Add --lora-rank.")
    if all(trunk.shape.stored_format for trunk in quantised):
        model, stored = sources[quantised[0].name].model.base.name, quantised[0].quantize
        raise InputError(f"{model} is already stored in {stored}. Leave out --quantize.")


def _declared_models(config: Config, method: type[Method[Any]]) -> dict[str, DeclaredModel]:
    """An evaluation alone trains none of them, and has no use for a critic."""
    declared = method.declare_models(config.algorithm)
    if config.trains:
        return declared
    if config.reference:
        declared["reference"] = replace(declared["reference"], source=config.reference)
    return {k: replace(v, trained=False) for k, v in declared.items() if v.head != "values"}


def _find_models(
    config: Config, policy: ModelSource, declared: dict[str, DeclaredModel]
) -> dict[str, ModelSource]:
    """Frozen roles come before trained ones, since a shared base takes its first role's name."""
    names = config.rewards.reward_model if config.rewards else ()
    revisions = (config.rewards and config.rewards.reward_model_revision) or [None] * len(names)
    rewards = {
        f"reward{index + 1 if index else ''}": ModelSource.find(name, revision)
        for index, (name, revision) in enumerate(zip(names, revisions, strict=True))
    }
    found = {}
    for role, model in declared.items():
        if not re.fullmatch(r"(?!(policy|reward\d*)$)[a-z]\w*", role):
            raise InputError(
                f"{config.method} cannot declare a model as {role!r}. "
                "A role is a lower-case word other than policy and reward."
            )
        default = rewards.get("reward", policy) if model.head == "values" else policy
        default = policy if is_encoder(default.config) else default
        found[role] = ModelSource.find(model.source) if model.source else default
    frozen = {role: model for role, model in found.items() if not declared[role].trained}
    return {"policy": policy} | frozen | rewards | found


def _check_encoder(model: ModelSource, role: str, use: DeclaredModel) -> None:
    encoder = f"{model.name} is a {model.config.model_type} encoder"
    if use is not _REWARD_MODEL:
        raise InputError(
            f"{encoder}, whose tokens see those after them. It can be a --reward-model, but not "
            f"the {role}."
        )
    if model.adapter is not None:
        raise InputError(f"{encoder}, for which adapters are not implemented. {MERGE_FIRST}")
    if model.config.num_labels != 1:
        raise InputError(f"{encoder} with {model.config.num_labels} labels, not one score.")


def _adapter_of(
    model: ModelSource, config: Config, use: DeclaredModel, *, is_policy: bool
) -> Adapter | None:
    rank, alpha = config.model.lora_rank, config.model.lora_alpha
    targets = tuple(target for target in LORA_TARGETS if target in config.model.lora_targets)
    tower = (TOWER,) if is_policy and config.model.train_vision else ()
    if model.adapter is None:
        if is_policy and alpha is not None and not rank:
            raise InputError("--lora-alpha needs a --lora-rank.")
        if is_policy and targets != LORA_TARGETS and not rank:
            raise InputError("--lora-targets needs a --lora-rank.")
        is_adapted = use.trained and rank
        return Adapter.new(model, rank, alpha or 2 * rank, targets + tower) if is_adapted else None
    adapter = Adapter.stored(model, language_head=use.head == "tokens")
    stored_alpha = adapter.settings.get("lora_alpha")
    if is_policy and (rank not in (0, adapter.rank) or alpha not in (None, stored_alpha)):
        raise InputError(
            f"{model.name} is an adapter of rank {adapter.rank} and alpha {stored_alpha}, and "
            "training continues it. Leave out --lora-rank and --lora-alpha, or merge it first."
        )
    if tower and TOWER not in adapter.targets:
        raise InputError(
            f"{model.name} does not adapt its vision tower, and training continues it. "
            "Leave out --train-vision, or merge it first."
        )
    if is_policy and targets != LORA_TARGETS and {*targets} != {*adapter.targets} - {TOWER}:
        raise InputError(
            f"{model.name} adapts {' and '.join(adapter.targets)}, and training continues it. "
            "Leave out --lora-targets, or merge it first."
        )
    return adapter


def _describe_job(config: Config, method: type[Method[Any]], roles: tuple[Role, ...]) -> Job:
    algorithm, sampling = config.algorithm, config.sampling
    episodes = config.episodes or EpisodeOptions()
    has_reference = config.trains and any(role.is_reference for role in roles)
    kept = config.run.keep_checkpoints or KEPT_CHECKPOINTS
    return Job(
        roles,
        batch_size=config.run.batch_size,
        responses=sampling.samples_per_prompt if sampling else 1 + (algorithm.rows == "pairs"),
        prompt_tokens=0,  # until `with_default_limits`
        response_tokens=0,
        online=sampling is not None,
        episodes=episodes.are_played,
        sampled_tokens=(episodes.max_turns or 0) * (episodes.max_turn_tokens or 0) or None,
        own_prompts=bool(episodes.environment),
        whole_groups=algorithm.whole_groups,
        lora_rank=config.model.lora_rank,
        quantize=config.model.quantize,
        precision=config.model.precision,
        rollout_precision=sampling.rollout_precision if sampling else None,
        optimizer=config.optimizer.optimizer,
        update_epochs=algorithm.update_epochs,
        updates=algorithm.update_epochs * algorithm.mini_batches,
        scores_policy=algorithm.scores_policy,
        reference_is_cacheable=has_reference and method.reference_batches is not None,
        repeats_rows=(config.run.epochs or 1) > 1,
        truncates_sampling=sampling is not None and (sampling.top_k > 0 or sampling.top_p < 1),
        averages_weights=algorithm.ema_decay is not None,
        evaluates=config.data.holds_out or not config.trains,
        checkpoints=0 if config.run.save_every == 0 else kept + 1,
        keeps_best=config.run.keep_best is not None,
        expected_response_tokens=sampling.expected_response_tokens if sampling else None,
    )
