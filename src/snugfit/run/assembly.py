"""Loading a job's models as its plan says."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.engine.host import HostPool
from snugfit.engine.metrics import Metrics, PhaseProfiler
from snugfit.engine.model import LanguageModel, Model, ScalarModel
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.ranks import Ranks
from snugfit.engine.residence import Residence
from snugfit.engine.staging import Staging
from snugfit.engine.trunk import Trunk
from snugfit.models.weights import named_generator
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Role
from snugfit.planner.plan import Choices
from snugfit.planner.sizes import Sizes
from snugfit.rollout.sampler import Sampler
from snugfit.run.spec import JobSpec


class Assembly:
    """The loaded models, by role. Training state comes later, after any reference scores."""

    def __init__(
        self,
        spec: JobSpec,
        hardware: Hardware,
        choices: Choices,
        ranks: Ranks,
        heads: Mapping[str, Tensor],
    ) -> None:
        self.spec, self.choices = spec, choices
        self.sizes = Sizes(spec.job, hardware, choices)
        self.ranks = ranks.in_teams_of(choices.shards)
        self.metrics, self.profiler = Metrics(), PhaseProfiler(ranks.device)
        self.models: dict[str, Model] = {}
        residence = Residence(ranks.device)
        with self.profiler.span("load"):
            for base in spec.job.trunks(choices.reference):
                trunk = Trunk(base, spec.sources[base.name], choices, self.ranks, residence)
                for role in base.roles:
                    self.models[role.name] = self._model(role, trunk, heads.get(role.name))

        self.sampler: Sampler | None = None
        job, policy = spec.job, self.models["policy"]
        if job.online and isinstance(policy, LanguageModel):
            self.sampler = Sampler(policy, job.prompt_tokens, job.response_tokens, self.metrics)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {role: model.optimizer for role, model in self.models.items() if model.optimizer}

    def allocate_training_state(self) -> None:
        config, sizes, device = self.spec.config, self.sizes, self.ranks.device
        staging, pool = Staging(sizes.slot_bytes, device), HostPool(device)
        for role, trunk in sizes.trained:
            model, options = self.models[role.name], config.optimizer
            for name in ("lr", "weight_decay"):
                if (value := getattr(config.algorithm, f"{role.name}_{name}", None)) is not None:
                    options = replace(options, **{name: value})
            decay = getattr(config.algorithm, "ema_decay", None) if role.name == "policy" else None
            layout = sizes.state_layout(role, trunk)
            model.optimizer = Optimizer(
                model.own_parameters(), options, model.trunk, layout, staging, pool, decay
            )
        for optimizer in self.optimizers.values():
            optimizer.take_empty_step()

    def _model(self, role: Role, trunk: Trunk, head: Tensor | None) -> Model:
        spec, seed = self.spec, self.spec.config.run.seed
        trunk.use()
        if adapter := spec.adapters.get(role.name):
            adapter.attach(trunk.backbone, role.name, seed, trunk.device)
        whole_groups = spec.job.whole_groups and role.name == "policy"
        adapter_name = role.name if adapter else None
        prefix = "" if role.name == "policy" else f"{role.name}_"
        arguments = (
            role.name,
            trunk,
            adapter_name,
            self.metrics,
            self.profiler,
            whole_groups,
            prefix,
        )
        if role.head == "tokens":
            return LanguageModel(*arguments)
        if head is None:
            width = role.shape.head_width
            head = (
                torch.randn(1, width, generator=named_generator(seed, "score")) / (width + 1) ** 0.5
            )
            if role.name == "critic":
                head.zero_()  # values then start at zero, and not as noise in the advantages
        return ScalarModel(*arguments, head=head)
