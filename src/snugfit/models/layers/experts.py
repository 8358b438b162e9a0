"""A mixture of experts: a router, the experts that it chooses among, and perhaps a shared one."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.models.experts import is_experts, keeps_stacks
from snugfit.models.layers import FeedForward, TensorParallel
from snugfit.models.layers.mlp import GATED_LAYERS, gate_activation

_ACTIVE = ("top_k", "num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class Experts(FeedForward):
    """Any that follow transformers' common interface. `module` is the routed experts alone."""

    precedence = 2
    count: int
    active: int
    """How many each token is routed to."""
    router: str

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> Self | None:
        modules: dict[str, Any] = dict(block.named_modules())
        name = next((name for name, module in modules.items() if is_experts(module)), None)
        if name is None or keeps_stacks(modules[name]):
            return None
        beside = name.removesuffix(name.rpartition(".")[2])
        router = next((beside + own for own in ("gate", "router") if beside + own in modules), "")
        settings = (*vars(modules[router]).items(), *vars(config).items())
        active = next((value for key, value in settings if key in _ACTIVE), None)
        if not router or not isinstance(active, int):
            return None
        shared = next((name for name, module in modules.items() if gate_activation(module)), None)
        layers = [f"{shared}.{layer}" for layer in GATED_LAYERS] if shared else None
        count, parallel = modules[name].down_proj.experts, TensorParallel.find(block, layers)
        if active > count:
            raise InputError(
                f"A {config.model_type} config gives each token {active} experts, and has {count}."
            )
        if active < 1 or not modules[name].down_proj.in_features:
            raise InputError(
                f"A {config.model_type} config gives a token no experts, or its experts no width."
            )
        return cls(count, active, router, module=name, parallel=parallel)

    def inputs(self, hidden: Tensor) -> tuple[Tensor, ...]:
        weights = hidden.new_empty(hidden.shape[-2], self.active)
        weights.requires_grad_(torch.is_grad_enabled())
        return hidden.new_empty(hidden.shape[-2:]), weights.detach().long(), weights


@dataclass(frozen=True)
class StockExperts(FeedForward):
    """Stacks outside that interface, which run as transformers wrote them."""

    static = False

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> Self | None:
        own = (p for name, p in block.named_parameters() if "conv" not in name)
        return cls() if any(parameter.ndim > 2 for parameter in own) else None
